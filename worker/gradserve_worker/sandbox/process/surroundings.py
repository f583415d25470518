"""What a library takes from others as it is imported: functions, which it binds by name, and torch's default dtype."""

import builtins
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType

import torch
from torch import nn

from gradserve_worker.locating import OUR_CODE

MOST_PATCHED = (
    *(builtins, torch, torch.autograd, torch.linalg, torch.Tensor, nn, nn.functional, nn.init, nn.Parameter),
    *{base for layer in vars(nn).values() if isinstance(layer, type) for base in layer.__mro__},
)


def every_namespace() -> Iterator[object]:
    """The modules and classes of the libraries that are imported. Not Python's own, which a sandbox adapts."""
    yield builtins
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name.partition(".")[0] not in sys.stdlib_module_names:
            yield module
            classes = [value for value in vars(module).values() if issubclass(type(value), type)]
            yield from (cls for cls in classes if vars(cls).get("__module__") == name)


class Surroundings:
    def __init__(self, namespaces: Iterable[object]) -> None:
        self._default_dtype = torch.get_default_dtype()
        self._functions = [(vars(owner), _public_functions(owner)) for owner in namespaces]

    def are_as_they_were(self) -> bool:
        return torch.get_default_dtype() == self._default_dtype and all(
            now.get(name) is function or _is_ours(now.get(name))
            for now, before in self._functions
            for name, function in before.items()
        )


def _is_ours(function: object) -> bool:
    """We wrap some of torch's for the length of a pass."""
    return type(function) is FunctionType and OUR_CODE.search(function.__code__.co_filename) is not None


def _public_functions(owner: object) -> dict[str, object]:
    """Not the private ones, which libraries rebind as they work."""
    return {
        name: value
        for name, value in vars(owner).items()
        if callable(value) and (str(name).endswith("__") or not str(name).startswith("_"))
    }
