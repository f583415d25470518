"""What is said of saved weights that do not fit their model, whoever loads them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.protocol.text import listed


def refuse_missing(missing: Sequence[str], unused: Sequence[str], *, among: str, hint: str) -> None:
    if missing:
        found = f" It has {listed(unused)} instead." if unused else ""
        message = f"The checkpoint lacks {len(missing)} of {among}: {listed(missing)}.{found}"
        raise JobFailure("invalid_model", message, hint, missing=missing[:100])


def refuse_misshapen(wrong: Sequence[tuple[str, torch.Size, torch.Size]], *, where: str, hint: str) -> None:
    """Each is a weight's name, its shape as saved, and its shape as built."""
    if wrong:
        shapes = {name: (list(saved), list(built)) for name, saved, built in wrong[:100]}
        problems = [f"{name} is {pair[0]} in the checkpoint and {pair[1]} {where}" for name, pair in shapes.items()]
        raise JobFailure("invalid_model", f"Shapes differ: {listed(problems)}.", hint, shapes=shapes)


def refuse_meta(name: str, saved: Tensor) -> None:
    if saved.is_meta:
        message = f"The checkpoint has no values for {name}: it was saved from the meta device."
        raise JobFailure("invalid_model", message, "Save the model after its weights are loaded.", key=name)


def refuse_quantized(name: str, saved: Tensor, *, built: str) -> None:
    """For a weight that the model holds in floating point. A cast would take its integers for its values."""
    if saved.is_quantized or saved.dtype in (torch.int8, torch.uint8, torch.float4_e2m1fn_x2):
        message = f"The checkpoint is quantized: {name} is {saved.dtype} there, and {built} in the model."
        raise JobFailure("invalid_model", message, "Send the weights in floating point.", key=name)


def warn_of_unused(unused: Sequence[str], *, model: str) -> None:
    if unused:
        warn("unused_weights", f"The checkpoint has keys that {model} does not use: {listed(unused)}.")


def warn_of_rounding(dtypes: Iterable[tuple[str, torch.dtype, torch.dtype]], *, whose: str) -> None:
    """Each is a weight's name, its dtype as saved, and its dtype as built. Neither half precision holds the other."""
    for name, saved, built in dtypes:
        if saved.is_floating_point and built.is_floating_point and saved != built and saved.itemsize >= built.itemsize:
            wide, narrow = (str(dtype).removeprefix("torch.") for dtype in (saved, built))
            enough = "float64" if saved is torch.float64 else "float32"
            warn(
                "rounded_weights",
                f"The checkpoint's {wide} weights, such as {name}, were rounded to {whose} {narrow}. "
                f'Pass dtype="{enough}" to keep their precision.',
            )
            return
