"""What the kinds share: the ways of going over a job's data."""
