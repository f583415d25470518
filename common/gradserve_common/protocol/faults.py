"""Says what is wrong with a request, field by field."""

import difflib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from pydantic import ValidationError

from gradserve_common.protocol.counts import NEW_JOB
from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.models import Model
from gradserve_common.protocol.registry import JOB_REQUEST, KINDS

MAX_FAULTS = 10


FORMATS = [get_args(model.model_fields["format"].annotation)[0] for model in get_args(get_args(Model)[0])]


def parse_request(text: str | bytes) -> Request:
    try:
        request = JOB_REQUEST.validate_json(text, context=NEW_JOB)
    except ValidationError as error:
        raise invalid_request(error.errors(include_url=False)) from None
    if ignored := request.ignored_fields():
        faults = [
            {"loc": [field], "type": "ignored", "msg": f"it would be ignored, since {why}"}
            for field, why in ignored.items()
        ]
        raise invalid_request(faults)
    return request


def refuse_repeated_keys(text: str) -> None:
    """A parser keeps the last value of a key and drops the others in silence. `text` is valid JSON."""
    _KEY_CHECKER.decode(text)


def _check_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0][:100]
        text = "it is given more than once in the same object. Keep one"
        raise Refusal("invalid_request", f"{key}: {text}.", fields=[{"field": key, "message": text}])


_KEY_CHECKER = json.JSONDecoder(object_pairs_hook=_check_keys, parse_float=bool, parse_int=bool)  # numbers are skipped


def invalid_request(faults: Sequence[Mapping[str, Any]]) -> Refusal:
    described = [_describe(fault) for fault in faults[:MAX_FAULTS]]
    message = " ".join(f"{field}: {text}." if field else f"{text}." for field, text in described)
    fields = [{"field": field, "message": text} for field, text in described]
    return Refusal("invalid_request", message, fields=fields)


def _describe(fault: Mapping[str, Any]) -> tuple[str, str]:
    path, kind = list(fault["loc"]), None
    if len(path) > 0 and path[0] in KINDS:
        kind = path.pop(0)
    # pydantic names each union's member in the path; the user wrote no such field.
    if len(path) > 1 and (path[1] in FORMATS if path[0] == "model" else str(path[1]).startswith("<")):
        del path[1]
    text = fault["msg"].removeprefix("Value error, ")
    if fault["type"] in ("union_tag_invalid", "union_tag_not_found"):
        field, choices = ("format", FORMATS) if path else ("kind", KINDS)
        path.append(field)
        text = f"must be one of {', '.join(choices)}"
    elif fault["type"] == "extra_forbidden":
        text = "there is no such field"
        if kind and len(path) == 1:
            close = difflib.get_close_matches(str(path[0]), KINDS[kind].request.model_fields, n=1)
            text += f" in a {kind} job" + "".join(f" (perhaps {name})" for name in close)
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return field.removeprefix("."), text
