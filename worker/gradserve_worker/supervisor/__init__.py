"""Starts sandboxes, watches them, and turns however they end into records. Never imports torch."""
