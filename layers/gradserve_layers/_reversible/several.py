"""Several tensors as the input or the output of a block."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gradserve_layers._torch_internals import pytree

Nesting = Any
"""How tensors are arranged in tuples, lists and dicts. None stands for one bare tensor."""


def flatten(value: Any) -> tuple[tuple[Any, ...], Nesting]:
    if isinstance(value, Tensor):
        return (value,), None
    leaves, nesting = pytree.tree_flatten(value)
    return tuple(leaves), nesting


def nest(tensors: Sequence[Tensor], nesting: Nesting) -> Any:
    return tensors[0] if nesting is None else pytree.tree_unflatten(list(tensors), nesting)


def misfit(value: Any, leaves: Sequence[Any]) -> str | None:
    """What `value` is, unless it is tensors and nothing else."""
    if not leaves:
        return f"an empty {type(value).__name__}"
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            return f"a {type(leaf).__name__}" + ("" if leaf is value else f" in a {type(value).__name__}")
    return None


def call_block(block: nn.Module, inverse: bool, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A tuple is one argument, as in nn.Sequential, unless the method asks for its parts one by one."""
    direction: Any = block.inverse if inverse else block
    if isinstance(value, tuple | list) and _takes_parts(direction if inverse else block.forward, len(args), kwargs):
        return direction(*value, *args, **kwargs)
    return direction(value, *args, **kwargs)


def _takes_parts(method: Any, extra: int, kwargs: dict[str, Any]) -> bool:
    try:
        parameters = list(inspect.signature(method).parameters.values())
    except ValueError:  # a builtin
        return False
    if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return True
    required = [
        parameter
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and parameter.default is parameter.empty
        and parameter.name not in kwargs
    ]
    return len(required) > 1 + extra
