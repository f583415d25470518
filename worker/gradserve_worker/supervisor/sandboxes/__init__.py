"""A slot's processes, seen from outside."""
