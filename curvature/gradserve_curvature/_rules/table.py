"""Which rule is on for which type of device. `python -m benchmarks --device TYPE rules` measures each one."""

# A rule only buys speed: right answers are the business of `_exact`. Measure one before turning it on for a device.
FOR_SPEED: dict[str, tuple[str, ...]] = {
    "convolution": ("cpu",),
    "winograd": ("cpu",),
    "batch_norm": ("cpu", "cuda"),
    "folding": ("cpu",),
    "layer_norm": ("cpu", "cuda"),
    "group_norm": ("cpu", "cuda"),
    "linear": ("cpu",),
    "relu": ("cpu",),
    "activation": ("cpu",),
    "softmax": ("cpu",),
    "attention": ("cpu",),
    "max_pool": ("cpu",),
}


def is_on(rule: str, device_type: str) -> bool:
    return device_type in FOR_SPEED[rule]
