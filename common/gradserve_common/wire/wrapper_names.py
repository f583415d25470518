"""The names that torch.compile, activation checkpointing and data parallelism add to those of a model's weights."""

PRIVATE_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
ALL_WRAPPERS = PRIVATE_WRAPPERS | {"module"}  # which may be a model's own


def unwrapped(name: str, wrappers: frozenset[str] = ALL_WRAPPERS) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in wrappers), last])
