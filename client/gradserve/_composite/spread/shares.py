"""Shares a job's batches, and its input vector, among several jobs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from gradserve._request.batches import Sent
from gradserve._request.inputs import Uploaded
from gradserve._request.payloads import Payload
from gradserve._request.request import Order
from gradserve.errors import RequestError
from gradserve_common.protocol.tensorfile import TensorFileError
from gradserve_common.wire import tensors
from gradserve_common.wire.torch_internals import AnyRunningNorm
from gradserve_common.wire.trees import Tree, Unsendable, flatten, rebuild

MOST_JOBS = 1000


@dataclass(frozen=True)
class Share:
    order: Order
    batches: range


class Spread:
    """Damping is added after the merge, since the shares' weights are not known before it."""

    def __init__(self, kind: str, fields: Mapping[str, Any]) -> None:
        fields = dict(fields)
        self.kind, self.jobs, self.per_sample = kind, fields.pop("spread"), fields.get("per_sample") is True
        if kind not in ("grad", "hvp"):
            raise RequestError(f"spread applies to grad and hvp, whose results add up over batches, not to {kind}.")
        if not isinstance(self.jobs, int) or isinstance(self.jobs, bool) or not 1 <= self.jobs <= MOST_JOBS:
            raise RequestError(
                f"spread: expected a number of jobs, 1 or more and at most {MOST_JOBS:,}, not {self.jobs!r}."
            )
        if kind == "grad" and (names := _running_statistics(fields.get("model"), fields.get("mode"))):
            raise changes_buffers(names)
        self._first_batch = fields.pop("first_batch", None) or 0
        if not isinstance(self._first_batch, int):
            raise RequestError(f"first_batch: expected a whole number, not {self._first_batch!r}.")
        self.input_vector = _at_hand(fields.pop("input_vector", None), "input_vector")
        self.damping, self.vector = 0.0, None
        if kind == "hvp" and isinstance(fields.get("damping"), Real) and fields["damping"]:
            self.damping = float(fields.pop("damping"))
            fields["vector"] = self.vector = _at_hand(fields.get("vector"), "with damping, the vector")
        self.common = Order(kind, fields)

    def shares(self, batches: Sequence[Sent], jobs: int) -> list[Share]:
        count = len(batches)
        jobs = min(jobs, count)
        runs = [range(*ends) for ends in pairwise(count * job // jobs for job in range(jobs + 1))]
        first = batches[0] if jobs > 1 else None
        return [
            Share(self.common.as_share(batches[run.start : run.stop], rows, self._first_batch + run.start, first), run)
            for run, rows in zip(runs, self._input_vectors(batches, runs), strict=True)
        ]

    def _input_vectors(self, batches: Sequence[Sent], runs: list[range]) -> Iterator[Tree]:
        """The worker checks each against its batches, so that a wrong count of rows cannot pass."""
        if self.input_vector is None:
            yield from (None for _ in runs)
            return
        parts, layout = flatten(self.input_vector)
        shapes = [_input_shape(payload) for payload, _ in batches]
        starts = list(accumulate((shape[0] for shape in shapes), initial=0))
        axis = int(any(part.ndim > len(shapes[0]) for part in list(parts.values())[:1]))  # 1 if several are stacked
        for name, part in parts.items():
            if part.shape[axis : axis + 1] != (starts[-1],):
                raise RequestError(
                    f"input_vector: {name} has shape {tuple(part.shape)}, and the batches have {starts[-1]} samples. "
                    "With spread, each of its tensors needs a row for every sample."
                )
        for run in runs:
            start, rows = starts[run.start], starts[run.stop] - starts[run.start]
            yield rebuild({name: part.narrow(axis, start, rows) for name, part in parts.items()}, layout)


def changes_buffers(names: list[str]) -> RequestError:
    return RequestError(
        f"spread: this gradient changes buffers, such as {names[0]}, and jobs that run side by side cannot pass them "
        'from batch to batch. Use mode="eval", or leave spread out.',
        details={"buffers": names},
    )


def _running_statistics(model: object, mode: object) -> list[str]:
    """Those that are known before any job has run. The worker reports the rest."""
    modules = model.named_modules() if isinstance(model, nn.Module) and mode != "eval" else ()
    return [
        f"{name}.running_mean".lstrip(".")
        for name, module in modules
        if isinstance(module, AnyRunningNorm) and module.track_running_stats and (module.training or mode == "train")
    ]


def _at_hand(value: Any, what: str) -> Tree:
    if isinstance(value, Uploaded) and len(value) == 1:
        return _read(value.payloads[0], what)
    if isinstance(value, str | os.PathLike | Uploaded):
        raise RequestError(f"spread: {what} must be tensors, not a file. Load it first.")
    try:
        parts, layout = flatten(list(value) if isinstance(value, Iterator) else value)
        return rebuild({name: part.detach().clone() for name, part in parts.items()}, layout)  # it is used later
    except Unsendable as error:
        raise RequestError(f"{what}: {error}") from None


def _input_shape(batch: Payload) -> torch.Size:
    found: list[Tensor] = list(flatten(_read(batch, "with an input_vector, each batch"))[0].values())
    return next((it.shape for it in found if it.is_floating_point() and it.ndim), torch.Size([0]))


def _read(payload: Payload, what: str) -> Tree:
    try:
        return tensors.decode(bytearray().join(payload.pieces()))
    except TensorFileError:
        raise RequestError(
            f"spread: {what} must be tensors, not a file such as {payload.name}. Load it first."
        ) from None
