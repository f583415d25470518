"""`/docs`: the OpenAPI document as a page."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response

from gradserve_common.protocol.registry import KINDS
from gradserve_service.context import caller
from gradserve_service.dashboard import kind_guide
from gradserve_service.dashboard.rendering import render
from gradserve_service.dashboard.signing_in import own_address

Schema = dict[str, Any]

BOUNDS = {
    "minimum": "≥ {}",
    "exclusiveMinimum": "> {}",
    "maximum": "≤ {}",
    "exclusiveMaximum": "< {}",
    "minItems": "{} or more",
    "maxItems": "up to {}",
    "maxLength": "up to {} characters",
    "pattern": "matches {}",
}
NO_BOUND = 2**31  # from here on, a bound is only the width of an integer

router = APIRouter()


class Word(NamedTuple):
    """A part of a type. One that names a schema links to it."""

    text: str
    is_schema: bool = False


class Field(NamedTuple):
    name: str
    type: list[Word]
    required: bool
    default: str
    description: str
    bounds: str


@router.get("/docs")
async def show_reference(request: Request) -> Response:
    document = request.app.openapi()
    schemas = dict(document["components"]["schemas"])
    references = schemas.pop("JobRequest")["discriminator"]["mapping"]
    kinds = {kind: schemas.pop(_name(reference)) for kind, reference in sorted(references.items())}
    own = {kind: fields(schema, kind_guide.required(kind)) for kind, schema in kinds.items()}
    first, *others = own.values()
    url, with_key = own_address(request), not caller(request)[0].keyring.keyless
    return render(
        request,
        "reference.html",
        info=document["info"],
        routes=[
            (method.upper(), path, operation)
            for path, route in document["paths"].items()
            for method, operation in route.items()
        ],
        kinds=kinds,
        own=own,
        shared=[field for field in first if not field.required and all(field in other for other in others)],
        curl_line=partial(kind_guide.curl_line, url=url, with_key=with_key),
        curl=partial(kind_guide.curl, url, with_key=with_key),
        returned={name: kind.returned for name, kind in KINDS.items()},
        schemas=dict(sorted(schemas.items())),
        fields=fields,
        parameters=parameters,
        words=words,
    )


def fields(schema: Schema, also_required: Iterable[str] = ()) -> list[Field]:
    """The required come first."""
    required = {*schema.get("required", ()), *also_required}
    found = [_field(name, member, name in required) for name, member in schema.get("properties", {}).items()]
    return sorted(found, key=lambda field: not field.required)


def parameters(route: Schema) -> list[Field]:
    return [
        _field(
            f"{parameter['name']} ({parameter['in']})",
            parameter["schema"] | {"description": parameter.get("description")},
            parameter.get("required", False),
        )
        for parameter in route.get("parameters", ())
    ]


def words(schema: Schema) -> list[Word]:
    match schema:
        case {"$ref": reference}:
            return [Word(_name(reference), is_schema=True)]
        case {"anyOf": _} | {"oneOf": _}:
            return [word for choice in _choices(schema) for word in (Word(" | "), *words(choice))][1:]
        case {"const": value}:
            return [Word(json.dumps(value))]
        case {"enum": values}:
            return [Word(" | ".join(map(json.dumps, values)))]
        case {"items": dict(item)} if item:
            return [Word("["), *words(item), Word(", …]")]
        case {"format": "binary"}:
            return [Word("bytes")]
        case {"properties": _} | {"additionalProperties": dict()}:
            members = dict(schema.get("properties", {}))
            if isinstance(rest := schema.get("additionalProperties"), dict):
                members["NAME"] = rest
            inner = [
                word for name, member in members.items() for word in (Word(", "), Word(f"{name}: "), *words(member))
            ]
            return [Word("{"), *inner[1:], Word("}")]
    return [Word(schema.get("format") or schema.get("type", "any"))]


def _field(name: str, schema: Schema, required: bool) -> Field:
    parts = [schema, *_choices(schema)]
    bounds = (
        text.format(f"{part[key]:g}" if isinstance(part[key], float) else part[key])
        for part in parts
        for key, text in BOUNDS.items()
        if key in part and (key == "pattern" or part[key] < NO_BOUND)
    )
    default = "" if schema.get("default") is None else json.dumps(schema["default"])
    description = next((part["description"] for part in parts if part.get("description")), "")
    return Field(name, words(schema), required, default, description, ", ".join(bounds))


def _choices(schema: Schema) -> Iterator[Schema]:
    """Null is left out: it means the same as an absent field."""
    return (choice for choice in schema.get("anyOf", []) + schema.get("oneOf", []) if choice.get("type") != "null")


def _name(reference: str) -> str:
    return reference.rpartition("/")[2]
