"""Tensors and trees of them, with what torch needs to compute them repeatably. Nothing here knows of a loss."""
