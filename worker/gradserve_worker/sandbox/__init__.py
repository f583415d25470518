"""The only process that runs user code."""
