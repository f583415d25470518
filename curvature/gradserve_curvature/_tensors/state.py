"""Work in progress as a value, which can be saved and gone on from."""

from dataclasses import dataclass, fields
from typing import Any, Self

from torch import Tensor

_KIND = "__state__"


@dataclass(eq=False)
class State:
    """A dataclass of tensors, plain values, containers and other states. It refers to no model, matrix or function."""

    def state_dict(self) -> dict[str, Any]:
        """A copy that `torch.load` reads with `weights_only=True`."""
        return {_KIND: type(self).__name__} | {field.name: _copied(getattr(self, field.name)) for field in fields(self)}

    @staticmethod
    def named(name: str) -> "type[State]":
        return {kind.__name__: kind for kind in State.__subclasses__()}[name]

    @classmethod
    def from_state_dict(cls, saved: dict[str, Any]) -> Self:
        if saved.get(_KIND) != cls.__name__:
            raise ValueError(f"This is the state of {saved.get(_KIND)}, and not of {cls.__name__}.")
        return cls(**{name: _copied(value, restore=True) for name, value in saved.items() if name != _KIND})


def _copied(value: Any, *, restore: bool = False) -> Any:
    if isinstance(value, State):
        return value.state_dict()
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        if restore and _KIND in value:
            return State.named(value[_KIND]).from_state_dict(value)
        return {key: _copied(item, restore=restore) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(_copied(item, restore=restore) for item in value)
    return value
