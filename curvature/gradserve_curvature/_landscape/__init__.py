"""The loss along a line or over a plane of weights."""
