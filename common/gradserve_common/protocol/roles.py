"""What a field is to a caller, read from its annotation. It decides how the SDK and the command line take the field."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from gradserve_common.protocol.files import File, Shards, Stored
from gradserve_common.protocol.models import Function


class Role(Enum):
    """The roles in `_BY_TYPE` are told by a field's type. Others are marks: `Annotated[…, Role.BATCH]`."""

    MODEL = auto()
    BATCH = auto()
    VARIABLES = auto()
    SET_BY_SDK = auto()
    DIRECTIONS = auto()
    CHECKPOINTS = auto()
    SHARDS = auto()
    TENSORS = auto()
    STORED = auto()
    FUNCTION = auto()
    PLAIN = auto()


@dataclass(frozen=True)
class FieldForm:
    role: Role
    is_list: bool
    is_flag: bool
    is_text: bool
    choices: tuple[str, ...]  # the names that it takes, if any


# A subclass stands before its base.
_BY_TYPE = {Function: Role.FUNCTION, Stored: Role.STORED, Shards: Role.SHARDS, File: Role.TENSORS}


def form_of(field: FieldInfo) -> FieldForm:
    parts = [*field.metadata, *_parts(field.annotation)]
    classes = [part for part in parts if isinstance(part, type)]
    marked = [part for part in parts if isinstance(part, Role)]
    typed = [role for base, role in _BY_TYPE.items() if any(issubclass(cls, base) for cls in classes)]
    choices = tuple(part for part in parts if isinstance(part, str))
    return FieldForm(
        role=[*marked, *typed, Role.PLAIN][0],
        is_list=next((cls for cls in classes if cls in (list, dict)), None) is list,
        is_flag=set(classes) - {NoneType, Annotated, Union, UnionType} == {bool},
        is_text=(str in classes or bool(choices)) and dict not in classes,
        choices=choices,
    )


def _parts(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _parts(argument)
