"""From the arguments of a call to a job's request and its files."""
