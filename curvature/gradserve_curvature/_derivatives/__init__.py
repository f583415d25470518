"""The public functions that take one pass over the data."""
