"""Plain functions of a symmetric operator that is known only by its products."""
