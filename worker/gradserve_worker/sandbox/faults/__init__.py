"""Recognising what went wrong with the machine, and making any answer fit to be sent."""
