"""What a library takes from torch as it is imported: functions, which it binds by name, and the default dtype."""

import builtins

import torch
from torch import nn

NAMESPACES = (
    *(builtins, torch, torch.autograd, torch.linalg, torch.Tensor, nn, nn.functional, nn.init, nn.Parameter),
    *{base for layer in vars(nn).values() if isinstance(layer, type) for base in layer.__mro__},
)


class Surroundings:
    def __init__(self) -> None:
        self._default_dtype = torch.get_default_dtype()
        self._functions = [(vars(owner), _public_functions(owner)) for owner in NAMESPACES]

    def are_as_they_were(self) -> bool:
        return torch.get_default_dtype() == self._default_dtype and all(
            now.get(name) is function for now, before in self._functions for name, function in before.items()
        )


def _public_functions(owner: object) -> dict[str, object]:
    """Not the private ones, some of which we wrap ourselves for the length of a pass."""
    return {
        name: value
        for name, value in vars(owner).items()
        if callable(value) and (name.endswith("__") or not name.startswith("_"))
    }
