"""Writes the reference of the kinds from their definitions."""

import inspect
import json

from gradserve._results import RESULT_TYPES
from gradserve._results.base import Result
from gradserve_common.protocol.fields import LossRequest, ModelRequest, Request
from gradserve_common.protocol.registry import JOB_REQUEST, KINDS

# Fields that many kinds share are listed once, under these headings.
SHARED = {Request: "Every job", ModelRequest: "With a model", LossRequest: "With a loss"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}


def markdown():
    requests = [kind.request for kind in KINDS.values()]
    schemas = JOB_REQUEST.json_schema()["$defs"]
    parts = sorted(schemas.keys() - {request.__name__ for request in requests})
    sections = [
        "## Shared fields",
        *(f"### {heading}\n\n{_own_fields(base)}" for base, heading in SHARED.items()),
        "## Kinds",
        *(_kind(kind) for kind in KINDS.values()),
        "## Parts of a request",
        *(f"### {name}\n\n{schemas[name].get('description', '')}\n\n{_table(schemas[name])}" for name in parts),
    ]
    return "\n\n".join(sections)


def _kind(kind):
    shared = ", ".join(
        f"[{heading.lower()}](#{heading.lower().replace(' ', '-')})"
        for base, heading in SHARED.items()
        if issubclass(kind.request, base)
    )
    result = RESULT_TYPES.get(kind.name, Result).__name__
    paragraphs = [
        f"### {kind.name}",
        f"`client.{kind.name}({', '.join(kind.positional)}, …)`",
        inspect.getdoc(kind.request),
        f"Shared fields: {shared}.",
        _own_fields(kind.request),
        f"It returns a [`{result}`][gradserve.{result}]:",
        _returned(kind),
        f"A request that runs as it is:\n\n```json\n{kind.example_json}\n```",
    ]
    return "\n\n".join(paragraphs)


def _returned(kind):
    rows = ["| Name | Is in | Meaning |", "|---|---|---|"]
    for name, is_array, description in kind.returned:
        rows.append(f"| `{name}` | {'the result file' if is_array else 'the record'} | {description} |")
    return "\n".join(rows)


def _own_fields(request):
    """Those that no shared table above it has, or has in another form."""
    schema = request.model_json_schema()
    base = next((cls for cls in request.__mro__[1:] if cls in SHARED), None)
    inherited = base.model_json_schema()["properties"] if base else {}
    own = {
        name: field for name, field in schema["properties"].items() if name != "kind" and field != inherited.get(name)
    }
    return _table(schema | {"properties": own})


def _table(schema):
    rows = [
        f"| `{name}` | {_type(field)} | {'required' if name in schema.get('required', ()) else _default(field)} "
        f"| {field.get('description', '')} |"
        for name, field in schema["properties"].items()
    ]
    return "\n".join(["| Field | Takes | Default | Meaning |", "|---|---|---|---|", *rows]) if rows else ""


def _default(field):
    return "" if field.get("default") is None else f"`{json.dumps(field['default'])}`"


def _type(field):
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if choices := field.get("anyOf") or field.get("oneOf"):
        return " or ".join(_type(choice) for choice in choices if choice.get("type") != "null")
    if "enum" in field or "const" in field:
        return ", ".join(f"`{json.dumps(value)}`" for value in field.get("enum") or [field["const"]])
    if field.get("type") == "array":
        most = field.get("maxItems")
        return f"list of {'one ' if most == 1 else f'up to {most:,} ' if most else ''}{_type(field['items'])}"
    if "minimum" in field:  # a kind has raised the floor of a shared type
        field = {key: value for key, value in field.items() if key != "exclusiveMinimum"}
    # The bounds that only keep a number within a machine word are left out.
    bounds = [f"{sign} {field[key]:,.10g}" for key, sign in BOUNDS.items() if abs(field.get(key, 2**31)) < 2**31]
    return f"{field.get('type', 'anything')} {' and '.join(bounds)}".strip()
