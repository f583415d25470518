"""The modules that a probe's patterns choose."""

from collections.abc import Iterator

from torch import nn

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_curvature import NameIndex
from gradserve_layers import Reversible

IN_FIXED_POINT = "An exact Reversible carries its state from block to block in fixed point, which cannot be tapped."
TAP_AROUND = "Name the blocks' `f` and `g` in `taps`, or the Reversible itself."


def matching(model: nn.Module, patterns: list[str]) -> dict[str, nn.Module]:
    """Not the model itself, which has no name, nor containers, which are never called."""
    modules = {
        name: module for name, module in model.named_modules() if name and type(module).forward is not nn.Module.forward
    }
    exact = {
        block for layer in model.modules() if isinstance(layer, Reversible) and layer.exact for block in _blocks(layer)
    }
    chosen: set[str] = set()
    index = NameIndex(modules)
    for pattern in dict.fromkeys(patterns):
        names = index.matching(pattern)
        if not names:
            message = (
                f"The pattern {pattern!r} in taps matches no module. The model has {', '.join(list(modules)[:20])}."
            )
            hint = "A pattern matches a whole name from named_modules(): write 'blocks.*' for all inside blocks."
            raise JobFailure("invalid_model", message, hint, pattern=pattern)
        if all(modules[name] in exact for name in names):
            message = f"No gradient can be read at {', '.join(names[:20])}. {IN_FIXED_POINT}"
            raise JobFailure("invalid_model", message, TAP_AROUND, pattern=pattern)
        chosen.update(names)
    if left_out := [name for name, module in modules.items() if name in chosen and module in exact]:
        warn("unreached", f"The taps leave out {', '.join(left_out[:20])}. {IN_FIXED_POINT}")
    return {name: module for name, module in modules.items() if name in chosen and module not in exact}


def _blocks(network: Reversible) -> Iterator[nn.Module]:
    for block in network.blocks:
        yield block
        if isinstance(block, Reversible):
            yield from _blocks(block)
