"""Shares a job's batches, and its input vector, among several jobs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from gradserve._request.arguments import make_request
from gradserve._request.batches import Sent
from gradserve._request.inputs import Uploaded
from gradserve._request.payloads import Payload
from gradserve._request.request import JobRequest
from gradserve.errors import RequestError
from gradserve_common.protocol.registry import KINDS
from gradserve_common.protocol.tensorfile import TensorFileError
from gradserve_common.wire import tensors
from gradserve_common.wire.torch_internals import AnyRunningNorm
from gradserve_common.wire.trees import Tree, Unsendable, flatten, rebuild

MOST_JOBS = 1000


@dataclass(frozen=True)
class Share:
    request: JobRequest
    batches: range


@dataclass(frozen=True)
class Spread:
    """Damping is added after the merge, since the shares' weights are not known before it."""

    kind: str
    jobs: int
    per_sample: bool
    first_batch: int
    input_vector: Tree
    damping: float
    vector: Tree  # only with damping

    def shares(self, common: JobRequest, batches: Sequence[Sent], jobs: int) -> list[Share]:
        count = len(batches)
        jobs = min(jobs, count)
        runs = [range(*ends) for ends in pairwise(count * job // jobs for job in range(jobs + 1))]
        shares = []
        for run, rows in zip(runs, self._input_vectors(batches, runs), strict=True):
            own = make_request(self.kind, first_batch=self.first_batch + run.start, input_vector=rows)
            request = common.with_data(batches[run.start : run.stop], share_of=batches[0] if jobs > 1 else None)
            shares.append(Share(request.joined(own), run))
        return shares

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


def spread_request(
    kind: str, /, *, spread: object, first_batch: object = None, input_vector: Any = None, **others: Any
) -> tuple[JobRequest, Spread]:
    """From the arguments of a call: what its shares have in common, and how to make and merge them."""
    if kind not in KINDS or not KINDS[kind].adds_over_batches:
        adding = " and ".join(name for name, definition in KINDS.items() if definition.adds_over_batches)
        raise RequestError(f"spread applies to {adding}, whose results add up over batches, not to {kind}.")
    if not isinstance(spread, int) or isinstance(spread, bool) or not 1 <= spread <= MOST_JOBS:
        raise RequestError(f"spread: expected a number of jobs, 1 or more and at most {MOST_JOBS:,}, not {spread!r}.")
    if KINDS[kind].draws_fresh_noise and (names := _running_statistics(others.get("model"), others.get("mode"))):
        raise changes_buffers(names)
    first_batch = first_batch or 0
    if not isinstance(first_batch, int):
        raise RequestError(f"first_batch: expected a whole number, not {first_batch!r}.")
    input_vector, damping, vector = _at_hand(input_vector, "input_vector"), 0.0, None
    if "damping" in KINDS[kind].forms and isinstance(others.get("damping"), Real) and others["damping"]:
        damping = float(others.pop("damping"))
        others["vector"] = vector = _at_hand(others.get("vector"), "with damping, the vector")
    per_sample = others.get("per_sample") is True
    return make_request(kind, **others), Spread(kind, spread, per_sample, first_batch, input_vector, damping, vector)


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
    return next((tensor.shape for tensor in found if tensor.is_floating_point() and tensor.ndim), torch.Size([0]))


def _read(payload: Payload, what: str) -> Tree:
    try:
        return tensors.decode(bytearray().join(payload.pieces()))
    except TensorFileError:
        raise RequestError(
            f"spread: {what} must be tensors, not a file such as {payload.name}. Load it first."
        ) from None
