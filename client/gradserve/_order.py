"""From the arguments of a call to the job's JSON and its files."""

import json
import os
import sys
from collections.abc import Container, Mapping, Sequence
from typing import Any

from gradserve._data import batches, tensor_file
from gradserve._inputs import Source
from gradserve._payloads import SMALL_BYTES, Payload, from_bytes, from_path
from gradserve.errors import RequestError

TENSOR_FIELDS = ("vector", "input_vector", "replace", "preconditioner", "start", "query")
LIST_FIELDS = ("params", "tags", "taps")
FUNCTION_FIELDS = ("loss", "objective")
TORCH_LOSSES = {
    "cross_entropy": "cross_entropy",
    "nll_loss": "nll",
    "mse_loss": "mse",
    "l1_loss": "l1",
    "binary_cross_entropy_with_logits": "bce_with_logits",
}
MAX_PARTS, MAX_BYTES_IN_PARTS = 64, 4 * 2**20


class Order:
    """One job, ready to send. Small files are parts of its request; the others it names by digest."""

    def __init__(self, kind: str, fields: Mapping[str, Any]) -> None:
        self.payloads: dict[str, Payload] = {}
        self._files: list[tuple[dict[str, str], Payload, bool]] = []
        if "kind" in fields:
            raise RequestError(f"kind: this is already a {kind} job. Leave the field out.")
        job = {"kind": kind} | {name: value for name, value in fields.items() if value is not None}
        functions = self._name_functions(job)
        if "model" in job:
            job["model"] = self._model(job["model"], functions)
        for name in job.keys() & TENSOR_FIELDS:
            job[name] = self._file(*tensor_file(job[name], name))
        for name in job.keys() & LIST_FIELDS:
            job[name] = [job[name]] if isinstance(job[name], str) else job[name]
        if "data" in job:
            job["data"] = [self._file(*batch) for batch in batches(job["data"])]
        self._job = job

    def body(self, known: Container[str]) -> tuple[str, bytes]:
        """The content type and the content. Files whose digests are `known` to the service are left out."""
        parts: dict[str, Payload] = {}
        room = MAX_BYTES_IN_PARTS
        for file, payload, uploaded in self._files:
            file.clear()
            if payload.name:
                file["name"] = payload.name
            if uploaded or payload.digest in known or payload.size > min(SMALL_BYTES, room) or len(parts) == MAX_PARTS:
                file["blob"] = payload.digest
            else:
                file["part"] = name = str(len(parts))
                parts[name] = payload
                room -= payload.size
        job = _to_json(self._job)
        if not parts:
            return "application/json", job
        boundary, pieces = os.urandom(16).hex(), []
        for name, content in (("job", [job]), *((name, part.pieces()) for name, part in parts.items())):
            start = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'
            pieces += [start.encode(), *content, b"\r\n"]
        return f"multipart/form-data; boundary={boundary}", b"".join([*pieces, f"--{boundary}--\r\n".encode()])

    def _file(self, payload: Payload, uploaded: bool = False) -> dict[str, str]:
        """The file's place in the job, which `body` fills in."""
        file: dict[str, str] = {}
        self._files.append((file, payload, uploaded))
        self.payloads[payload.digest] = payload
        return file

    def _name_functions(self, job: dict[str, Any]) -> dict[str, object]:
        """Put each function's name in its place. Returns those that must travel with the model."""
        functions = {}
        for field in job.keys() & FUNCTION_FIELDS:
            function = job[field]
            if isinstance(function, Source):
                job[field] = {"source": self._file(from_path(function.path)), "name": function.name}
            elif field == "loss" and (name := _torch_loss_name(function)):
                job[field] = name
            elif callable(function):
                job[field], functions[field] = {"name": field}, function
        return functions

    def _model(self, model: Any, functions: dict[str, object]) -> dict[str, Any]:
        if isinstance(model, Source):
            if functions:
                raise RequestError(
                    f"{min(functions)}: a Python function travels only with an nn.Module. Beside a Source model, "
                    "give it as Source(FILE, NAME), or use a named loss with loss_args."
                )
            return self._source(model)
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(model, torch.nn.Module):
            raise RequestError(f"model: expected an nn.Module or a gradserve.Source, not {model!r:.100}.")
        from gradserve_common.wire import modules, trees

        try:
            packed = modules.pack(model, functions)
        except trees.Unsendable as error:
            raise RequestError(str(error)) from None
        return {
            "format": "module",
            "version": packed.version,
            "structure": self._file(from_bytes(packed.structure)),
            "source": self._file(from_bytes(packed.source)),
            "checkpoint": self._file(*tensor_file(packed.tensors, "model")),
        }

    def _source(self, model: Source) -> dict[str, Any]:
        checkpoint: object = None
        if isinstance(model.checkpoint, Sequence) and not isinstance(model.checkpoint, str):
            checkpoint = {"shards": [self._file(from_path(shard)) for shard in model.checkpoint]}
        elif model.checkpoint is not None:
            checkpoint = self._file(*tensor_file(model.checkpoint, "checkpoint"))
        return {
            "format": "source",
            "source": self._file(from_path(model.path)),
            "factory": model.name,
            "args": model.args,
            "kwargs": model.kwargs,
            "checkpoint": checkpoint,
            "checkpoint_key": model.checkpoint_key,
        }


def _torch_loss_name(function: object) -> str | None:
    if getattr(function, "__module__", None) != "torch.nn.functional":
        return None
    return TORCH_LOSSES.get(getattr(function, "__name__", ""))


def _to_json(job: dict[str, Any]) -> bytes:
    try:
        return _ENCODER.encode(job).encode()
    except (TypeError, ValueError):
        for name, value in job.items():
            try:
                _ENCODER.encode(value)
            except (TypeError, ValueError) as error:
                raise RequestError(f"{name}: {error}.") from None
        raise


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    raise TypeError(f"a {type(value).__name__} cannot be sent here; use numbers, strings, lists and dicts")


_ENCODER = json.JSONEncoder(default=_plain, allow_nan=False, separators=(",", ":"))
