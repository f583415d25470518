"""Requests, records and errors, as they travel between the parts. Never imports torch."""
