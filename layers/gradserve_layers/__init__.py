"""Layers whose derivatives are safe."""
