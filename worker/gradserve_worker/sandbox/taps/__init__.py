"""Taps on a model's modules: `probe` gathers them, and `outputs` gives each output a place of its own in the graph."""
