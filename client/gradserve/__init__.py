"""Derivatives of PyTorch models from a service: a right answer, or an error that says what, where and what to do."""

import lazy_loader

# The names are in `__init__.pyi`. Each is imported when first used, so that the command line starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
