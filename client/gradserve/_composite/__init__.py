"""Calls that are made of several ordinary jobs."""
