"""What a job was asked, for a reader: its request with the defaults filled in, and with no tensors and no secrets."""

import json
from typing import Any

from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.files import File, Strict, Tensors

MOST_FILES, MOST_CHARACTERS = 16, 8192  # of a list; of a field


def described(request: Request) -> dict[str, Any]:
    """What is too long to keep gives way to `{"omitted": …}`."""
    fields = {name: _plain(value) for name, value in request if value is not None and name != "unsent_env"}
    if "env" in fields:
        fields["env"] = sorted(fields["env"])
    return {name: _shortened(value) for name, value in fields.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensors) and value.inline is not None:
        return {"omitted": "inline tensors"}
    if isinstance(value, Strict):
        return {name: _plain(field) for name, field in value if field is not None}
    if not isinstance(value, list):
        return value
    if len(value) > MOST_FILES and isinstance(value[0], File):
        return [*map(_plain, value[:MOST_FILES]), {"omitted": f"{len(value) - MOST_FILES} more"}]
    return [_plain(item) for item in value]


def _shortened(value: Any, depth: int = 0) -> Any:
    if (length := len(json.dumps(value))) <= MOST_CHARACTERS:
        return value
    if isinstance(value, dict) and not depth:  # a model keeps its format and its files
        return {name: _shortened(part, depth + 1) for name, part in value.items()}
    return {"omitted": f"{length} characters"}
