"""One module per job kind, named after it, each with `run(job) -> Outcome`."""
