"""A sandbox's life: forked from the zygote, made ready, and given jobs."""
