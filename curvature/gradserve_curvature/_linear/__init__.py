"""The linear maps of one batch, and their products with vectors."""
