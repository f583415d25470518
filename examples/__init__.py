"""A package, so that these are found before the `examples` that some libraries install, as kronfluence does."""
