"""The HTTP front end. It validates, stores and answers; it never imports torch or parses a model."""
