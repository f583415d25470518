"""Batches: their parts, their samples, and how they reach the model."""
