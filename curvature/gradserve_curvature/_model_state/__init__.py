"""What a forward pass can read and write of a model, and how that is put back."""
