"""The arguments that travel as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from gradserve.errors import RequestError


def as_json(value: Any, field: str) -> Any:
    """A copy that has only JSON's own types."""
    if type(value) in (str, int, bool):
        return value
    try:
        return json.loads(_ENCODER.encode(value))
    except (TypeError, ValueError) as error:
        raise RequestError(f"{field}: {error}.") from None


def _converted(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    raise TypeError(f"a {type(value).__name__} cannot be sent here; use numbers, strings, lists and dicts")


_ENCODER = json.JSONEncoder(default=_converted, allow_nan=False)
