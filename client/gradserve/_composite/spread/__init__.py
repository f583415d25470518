"""One `grad` or `hvp` job as several, each with a run of the batches."""
