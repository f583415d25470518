"""From the arguments of a call to the job's JSON and its files."""

import copy
import json
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from gradserve._request.batches import Sent, batches, one_batch
from gradserve._request.code import code_and_name
from gradserve._request.files import Files
from gradserve._request.inputs import Source
from gradserve._request.models import describe_model, parameter_patterns
from gradserve._request.payloads import Payload
from gradserve._request.surroundings import variables
from gradserve.errors import RequestError
from gradserve_common.batches.reading import Use
from gradserve_common.protocol.records import Retention

PARAMETER_SHAPED_FIELDS = ("vector", "preconditioner", "start")
TENSOR_FIELDS = ("input_vector", "replace")
NEED_NO_LOSS = ("forward", "jvp", "jacobian", "check")
ROWS_FOR_EACH_SAMPLE = ("forward", "jvp", "jacobian", "influence", "deq", "invertible", "probe")
LIST_FIELDS = ("params", "tags", "taps")
FUNCTION_FIELDS = ("loss", "objective")
TORCH_LOSSES = {
    "cross_entropy": "cross_entropy",
    "nll_loss": "nll",
    "mse_loss": "mse",
    "l1_loss": "l1",
    "binary_cross_entropy_with_logits": "bce_with_logits",
}


class Order:
    """One job, ready to send."""

    retention: Retention = "cache"  # its caller waits, and can send any file again

    def __init__(self, kind: str, fields: Mapping[str, Any]) -> None:
        self._files = Files()
        self._job = self._described(kind, fields)

    def _described(self, kind: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        files = self._files
        if "kind" in fields:
            raise RequestError(f"kind: this is already a {kind} job. Leave the field out.")
        job = {"kind": kind} | {name: value for name, value in fields.items() if value is not None}
        if "spread" in job:
            raise RequestError("spread merges several jobs, and submit gives one. Call client.grad or client.hvp.")
        if "model" in job:
            job |= variables(job)
        sources = [it for it in job.values() if isinstance(it, Source)]
        functions = self._name_functions(job, sources)
        if "params" in job:
            job["params"] = parameter_patterns(job.get("model"), job["params"])
        if "model" in job:
            job["model"] = describe_model(files, job["model"], functions, sources)
        for name in job.keys() & PARAMETER_SHAPED_FIELDS:
            job[name] = files.shards(job[name], name)
        for name in job.keys() & TENSOR_FIELDS:
            job[name] = files.tensors(job[name], name)
        for name in job.keys() & LIST_FIELDS:
            job[name] = [job[name]] if isinstance(job[name], str) else job[name]
        if "query" in job:
            job["query"] = files.add(*one_batch(job["query"], _use(kind, job), "query"))
        if "data" in job:
            job["data"] = [files.add(*batch) for batch in batches_for(kind, job)]
        return job

    def fixed(self) -> "Order":
        """This job, with every file named by its digest. It shares nothing that the caller or a thread may change."""
        order = copy.copy(self)
        self._files.place(known=self.payloads)
        order._files, order._job = Files(), json.loads(_to_json(self._job))
        order._files.payloads.update(self.payloads)
        return order

    def extended(self, kind: str, fields: Mapping[str, Any]) -> "Order":
        """A job with these fields too."""
        order = copy.copy(self)
        order._files = self._files.copy()
        order._job = self._job | order._described(kind, fields)
        return order

    def with_data(self, data: Sequence[Sent]) -> "Order":
        """This job, which has no data yet, with these batches."""
        order = copy.copy(self)
        order._files = files = self._files.copy()
        order._job = self._job | {"data": [files.add(*batch) for batch in data]}
        return order

    def as_share(self, data: Sequence[Sent], input_vector: Any, first_batch: int, first_of_all: Sent | None) -> "Order":
        """The same for some of the batches."""
        order = self.with_data(data)
        order._job["first_batch"] = first_batch
        if input_vector is not None:
            order._job["input_vector"] = order._files.tensors(input_vector, "input_vector")
        is_own_loss = (
            "objective" in self._job or self._job.get("loss") == "model" or isinstance(self._job.get("loss"), dict)
        )
        if is_own_loss and "reduction" not in self._job and first_of_all is not None:
            order._job["share_of"] = order._files.add(*first_of_all)
        return order

    def kept(self) -> "Order":
        """This job, for a caller who may not have its files when they are next needed."""
        order = copy.copy(self)
        order.retention = "keep"
        return order

    def copy_tensors(self) -> None:
        """From now on the caller may change them."""
        self._files.copy_tensors()

    @property
    def kind(self) -> str:
        return str(self._job["kind"])

    @property
    def payloads(self) -> Mapping[str, Payload]:
        return self._files.payloads

    @property
    def model_tensors(self) -> Sequence[Any]:
        """Every tensor that travels with a module, wherever the module or its code holds it."""
        return self._files.model_tensors

    def body(self, known: Container[str]) -> tuple[str, bytes]:
        """The content type and the content. Files whose digests are `known` to the service are left out."""
        parts = self._files.place(known)
        job = _to_json(self._job)
        if not parts:
            return "application/json", job
        boundary, pieces = os.urandom(16).hex(), []
        for name, content in (("job", [job]), *((name, part.pieces()) for name, part in parts.items())):
            start = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'
            pieces += [start.encode(), *content, b"\r\n"]
        return f"multipart/form-data; boundary={boundary}", b"".join([*pieces, f"--{boundary}--\r\n".encode()])

    def _name_functions(self, job: dict[str, Any], sources: list[Source]) -> dict[str, object]:
        """Put each function's name in its place. Returns those that must travel with the model."""
        functions = {}
        for field in job.keys() & FUNCTION_FIELDS:
            function = job[field]
            if isinstance(function, Source):
                if function.args or function.kwargs or function.checkpoint or function.checkpoint_key:
                    raise RequestError(
                        f"{field}: a Source's args, kwargs and checkpoint apply to a model, and would be ignored here. "
                        "Bind the function's arguments in its file, and name the result."
                    )
                code, name_in_code = code_and_name(function, sources)
                job[field] = {"source": self._files.add(code), "name": name_in_code}
            elif field == "loss" and (name := _torch_loss_name(function)):
                job[field] = name
            elif callable(function):
                job[field], functions[field] = {"name": field}, function
            elif hasattr(function, "backward"):
                raise RequestError(
                    f"{field}: this is a tensor that has already been computed. The worker runs the model itself, so "
                    'give what computes it: loss="cross_entropy", a loss(output, target) or an objective(model, batch).'
                )
        return functions


def batches_for(kind: str, fields: Mapping[str, Any]) -> Iterator[Sent]:
    """Those of `data`, as this job reads them."""
    ordered = kind in ROWS_FOR_EACH_SAMPLE or bool(fields.get("per_sample")) or fields.get("wrt") in ("input", "both")
    return batches(fields["data"], _use(kind, fields), ordered=ordered)


def _use(kind: str, fields: Mapping[str, Any]) -> Use:
    loss, objective = fields.get("loss"), fields.get("objective")
    lacks_loss = loss is None and objective is None and kind not in NEED_NO_LOSS  # which the service has words for
    return Use.TARGET if lacks_loss else Use.of(loss, objective)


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
