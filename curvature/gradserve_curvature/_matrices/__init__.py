"""The curvature matrices, known by their products."""
