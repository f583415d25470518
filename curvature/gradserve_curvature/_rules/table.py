"""Which rule is on for which type of device. `python -m benchmarks --device TYPE rules` measures each one."""

# These are on for every device: torch's own third derivatives of the normalisations are wrong.
FOR_CORRECTNESS = frozenset({"batch_norm", "layer_norm", "group_norm"})

# These only buy speed, so each stays off on a device until it has been measured there.
FOR_SPEED: dict[str, tuple[str, ...]] = {
    "convolution": ("cpu",),
    "winograd": ("cpu",),
    "linear": ("cpu",),
    "relu": ("cpu",),
    "activation": ("cpu",),
    "softmax": ("cpu",),
    "attention": ("cpu",),
    "max_pool": ("cpu",),
}


def is_on(rule: str, device_type: str) -> bool:
    return rule in FOR_CORRECTNESS or device_type in FOR_SPEED[rule]
