"""The worker: a supervisor without torch, and the sandbox in which jobs run."""
