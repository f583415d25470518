"""Turns the files of a job into a model, batches and vectors."""
