"""What a structure calls to make a class. These names and arguments are part of the format."""

import collections
import dataclasses
import enum
import types
import typing
from typing import Any

from gradserve_common.wire.modules.rebuild import Arrival

_FIELD_TYPES = {"_FIELD": Any, "_FIELD_INITVAR": dataclasses.InitVar, "_FIELD_CLASSVAR": typing.ClassVar}


def plain(
    metaclass: type, builder: Any, name: str, bases: tuple[type, ...], header: dict[str, Any], variables: list[str]
) -> Any:
    if variables:
        generic: Any = typing.Generic
        header = {**header, "__orig_bases__": (generic[tuple(map(typing.TypeVar, variables))],)}
    cls = builder.__new__(metaclass, name, bases, header)
    builder.__init__(cls, name, bases, header)
    return cls


def enumeration(name: str, bases: tuple[type, ...], header: dict[str, Any], values: dict[str, Any]) -> type:
    def fill(body: dict[str, Any]) -> None:
        for key, value in (header | values).items():
            body[key] = value

    return types.new_class(name, bases, {"metaclass": enum.EnumMeta}, fill)


def named_tuple(name: str, header: dict[str, Any], fields: tuple[str, ...], defaults: dict[str, Any]) -> type:
    cls = collections.namedtuple(name, fields, rename=True, defaults=defaults.values())  # type: ignore[misc]
    cls.__module__, cls.__qualname__ = header["__module__"], header["__qualname__"]
    return cls


def as_dataclass(cls: type, options: dict[str, bool], fields: list[tuple[str, str, dict[str, Any]]]) -> None:
    if "__dataclass_fields__" in vars(cls):  # a class in a cycle of references is finished twice
        return
    slots_and_methods = {name: vars(cls)[name] for name, _, _ in fields if name in vars(cls)}
    cls.__annotations__ = {name: _FIELD_TYPES[kind] for name, kind, _ in fields}
    cls.__doc__ = cls.__name__  # or `dataclass` spends half of its time on writing one
    for name, _, field in fields:
        setattr(cls, name, dataclasses.field(**field))
    dataclasses.dataclass(**options)(cls)
    for name, member in slots_and_methods.items():
        setattr(cls, name, member)


def set_members(arrival: Arrival, owner: object, members: dict[str, Any]) -> None:
    for name, member in members.items():
        if name == "__init_subclass__":  # it has already run for the subclasses that are still to arrive
            arrival.postponed.append((owner, name, member))
        else:
            setattr(owner, name, member)
