"""What a job was asked, in a line for each field."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.fields import FreshNoise, OnDevices
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.registry import KINDS
from gradserve_common.protocol.roles import Role
from gradserve_common.store.errors import BucketDown
from gradserve_common.store.queue.jobs import Jobs
from gradserve_service.dashboard.wording import brief, clip, counted

FIRST = ("model", "data", "loss", "objective", "matrix")
SHOWN_ELSEWHERE = ("kind", "tags", "drawn_seed")
# Fields of nearly every kind. At their defaults they say nothing about a job.
USUAL = {name: field.default for name, field in (FreshNoise.model_fields | OnDevices.model_fields).items()}
MOST_ITEMS, MOST_LAYERS, MOST_CHARACTERS = 3, 12, 400


@dataclass(frozen=True)
class Asked:
    lines: list[tuple[str, str]]
    whole: str  # as JSON


async def read_request(jobs: Jobs, tenant: str, record: JobRecord) -> Asked | None:
    """None if it is gone, out of reach, or from a newer gradserve."""
    try:
        fields = await jobs.request(tenant, record.id)
    except (Refusal, BucketDown, ValidationError):
        return None
    names = [name for name in dict.fromkeys([*FIRST, *fields]) if name in fields and name not in SHOWN_ELSEWHERE]
    lines = [
        (name, clip(_line(fields, name), MOST_CHARACTERS))
        for name in names
        if fields[name] not in ({}, USUAL.get(name))
    ]
    whole = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items()
    )
    return Asked(lines, f"{{\n{whole}\n}}")


def _line(fields: dict[str, Any], name: str) -> str:
    kind, value = fields["kind"], fields[name]
    form = KINDS[kind].forms.get(name) if kind in KINDS else None
    if form is None or form.role in (Role.PLAIN, Role.VARIABLES) or isinstance(value, str):
        return brief(value)
    if isinstance(value, list):
        # The SDK sends a batch in each file that it makes. Anyone else's file may hold many.
        is_from_sdk = fields.get("model", {}).get("format") == "module"
        are_batches = form.role is Role.BATCH and (is_from_sdk or all("omitted" in file for file in value))
        return _files(value, "batch" if are_batches else "file")
    if form.role is Role.MODEL:
        return _model(value)
    if form.role is Role.FUNCTION:
        return f"{value['name']} in {_file(value['source'])}" if "source" in value else value["name"]
    return _file(value)


def _model(model: dict[str, Any]) -> str:
    match model:
        case {"format": "module", "structure": structure}:
            built = structure.get("name", "an nn.Module")
        case {"format": "source", "factory": factory, "source": source}:
            built = f"{_call(factory, model)} in {_file(source)}"
        case {"format": "layers", "layers": list(layers)}:
            built = _layers(layers)
        case {"format": "transformers"}:
            built = model.get("architecture", "a Hugging Face model")
        case {"format": "pickle", "checkpoint": checkpoint}:
            built = f"the model saved in {_file(checkpoint)}"
        case _:
            built = brief(model.get("format"))
    weights = model.get("weights" if model.get("format") in ("module", "pickle") else "checkpoint")
    return f"{built}, with weights from {_file(weights)}" if weights else built


def _layers(layers: list[dict[str, Any]]) -> str:
    calls = [
        f"{layer['type']}({_layers(layer['layers'])})" if "layers" in layer else _call(layer["type"], layer)
        for layer in layers[:MOST_LAYERS]
    ]
    return ", ".join(calls) + (f", … ({len(layers):,} in all)" if len(layers) > MOST_LAYERS else "")


def _call(name: str, given: dict[str, Any]) -> str:
    positional = given["args"] if isinstance(given["args"], list) else ["…"]
    keywords = [f"{keyword}={value!r}" for keyword, value in given["kwargs"].items()]
    return f"{name}({clip(', '.join([*map(repr, positional), *keywords]), 120)})"


def _files(files: list[dict[str, Any]], noun: str) -> str:
    count = sum(_count_of(file) for file in files)
    names = list(dict.fromkeys(_file(file) for file in files if "name" in file or "job" in file))
    if count == 1 and (names or noun == "file"):
        return _file(files[0])
    if names:
        return f"{counted(count, 'file')}: {', '.join(names[:MOST_ITEMS])}{', …' if count > MOST_ITEMS else ''}"
    return counted(count, noun)


def _count_of(file: dict[str, Any]) -> int:
    """The end of a long list is kept as `{"omitted": "84 more"}`."""
    number, _, word = file.get("omitted", "").partition(" ")
    return int(number) if word == "more" else 1


def _file(file: dict[str, Any]) -> str:
    match file:
        case {"job": job, "key": key}:
            return f"{key} of job {job}"
        case {"job": job}:
            return f"the result of job {job}"
        case {"shards": list(shards)}:
            return counted(sum(map(_count_of, shards)), "file")
        case {"name": name}:
            return str(name)
        case {"blob": digest}:
            return f"the file {clip(digest, 19)}"
        case {"omitted": "inline tensors"}:
            return "numbers in the request"
    return brief(file)
