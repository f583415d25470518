"""One job over several runs and processes: what is saved, who has which batches, and how their work joins."""
