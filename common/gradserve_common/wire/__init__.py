"""Modules and tensors as files."""
