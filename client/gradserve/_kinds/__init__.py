"""A method for each kind, on both clients. `generate.py` writes them from the kinds' definitions."""
