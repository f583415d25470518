"""From the results of the shares to what one job would give: Σ weight·result / Σ weight, in batch order."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradserve._composite.spread.shares import Spread
from gradserve._results.base import Result
from gradserve.errors import RequestError
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.plots import read_plot, write_plot
from gradserve_common.protocol.records import JobRecord, Progress, Stats, TensorInfo
from gradserve_common.protocol.reports import worse
from gradserve_common.wire.gradient_flow import TITLE, gradient_flow
from gradserve_common.wire.joining import JoinedTree
from gradserve_common.wire.trees import Tree, flatten, rebuild


class Merger:
    """Takes the results one at a time, so that it holds two at most."""

    def __init__(self, spread: Spread, records: Sequence[JobRecord]) -> None:
        self._spread, self._records = spread, records
        weights = [record.values["loss_weight"] for record in records]
        self._weight = None if None in weights else sum(weights)
        self._factors = {
            record.id: record.values["loss_weight"] / self._weight if self._weight else 1.0 for record in records
        }
        self._sums: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._samples: list[Tree] = []
        self._inputs: list[Tree] = []

    def add(self, result: Result) -> None:
        kind, factor = self._spread.kind, self._factors[result.id]
        if self._spread.per_sample:  # each is of its own sample's loss
            self._samples.append(result.tensors.get(kind))
            factor = 1.0
        else:
            for name, term in result.tensors.get(kind, {}).items():
                if name in self._sums:
                    self._sums[name].add_(term, alpha=factor)
                else:
                    self._sums[name], self._dtypes[name] = _widened(term).mul_(factor), term.dtype
        parts, layout = flatten(result.tensors.get(f"input_{kind}"))
        self._inputs.append(rebuild({name: part.mul_(factor) for name, part in parts.items()}, layout))
        self._last = result

    def result(self) -> Result:
        spread, last = self._spread, self._last
        inputs = _joined(self._inputs, axis=int("vectors" in last.values))
        if spread.damping:
            _add_times(self._sums, _by_name(spread.vector, self._sums), spread.damping)
            _add_times(flatten(inputs)[0], _by_name(spread.input_vector, flatten(inputs)[0]), spread.damping)
        params = {name: total.to(self._dtypes[name]) for name, total in self._sums.items()}
        merged = {
            spread.kind: _joined(self._samples, 0) if spread.per_sample else params,
            f"input_{spread.kind}": inputs,
        }
        tensors = {name: merged.get(name, tree) for name, tree in last.tensors.items()}
        return type(last)(self._record(tensors), tensors, self._plot(tensors))

    def _plot(self, tensors: Tree) -> str | None:
        """The merged gradient's flow. The other panels are of the last batch, as a single job's are."""
        if (last := read_plot(self._last._plot)) is None:
            return None
        flow = gradient_flow(tensors) if self._spread.kind == "grad" else []
        return write_plot(flow + [panel for panel in last.panels if panel.title != TITLE])

    def _record(self, tensors: Tree) -> JobRecord:
        """The first job's, with the figures of them all."""
        records = self._records
        values = records[0].values | {"loss_weight": self._weight, "jobs": [record.id for record in records]}
        values["loss"] = sum(self._factors[record.id] * record.values["loss"] for record in records)
        for listed in {"parameters", "loss_parameters"} & {name for record in records for name in record.values}:
            values[listed] = list(dict.fromkeys(name for record in records for name in record.values.get(listed, ())))
        values["reports"] = reduce(worse, (record.values["reports"] for record in records))
        said = {
            text: code for record in records for text, code in zip(record.warnings, record.warning_codes, strict=True)
        }
        if any("unreached_parameters" in record.values for record in records):
            # What one job's batches do not reach, another's may.
            each = [record.values.get("unreached_parameters", ()) for record in records]
            names = values["unreached_parameters"] = [
                name for name in each[0] if all(name in unreached for unreached in each)
            ]
            said = {text: code for text, code in said.items() if code != "unreached"}
            if names:
                shown = ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
                said[f"The loss does not reach {shown}: the result holds zeros there."] = "unreached"
        batches = sum(record.progress.done for record in records)
        changes = {
            "values": values,
            "warnings": list(said),
            "warning_codes": list(said.values()),
            "tensors": {name: _described(tensor) for name, tensor in flatten(tensors)[0].items()},
            "progress": Progress(done=batches, total=batches, unit="batches"),
            "stats": Stats(**reduce(worse, (record.stats.model_dump() for record in records))),
            "ended_at": max(record.ended_at for record in records if record.ended_at),
        }
        return records[0].model_copy(update=changes)


def _joined(trees: list[Tree], axis: int) -> Tree:
    """It empties the list as it copies from it."""
    joined = JoinedTree("the result")
    try:
        while trees:
            parts, layout = flatten(trees.pop(0))
            joined.add(rebuild({name: torch.atleast_1d(part) for name, part in parts.items()}, layout), axis)
    except JobFailure as misfit:
        raise RequestError(f"spread: {misfit.message} {misfit.hint}", code=misfit.code) from None
    return joined.tree()


def _by_name(vector: Tree, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A vector that the workers have accepted, in any of its forms."""
    parts = flatten(vector)[0]
    if parts.keys() <= like.keys() and isinstance(vector, Mapping):
        return parts
    if len(parts) != 1:
        return dict(zip(like, parts.values(), strict=False))
    (flat,) = parts.values()
    stack = len(flat) if flat.ndim == 2 and len(like) > 1 else 1
    sizes = [tensor.numel() // stack for tensor in like.values()]
    return dict(zip(like, flat.reshape(stack, -1).split(sizes, 1), strict=True))


def _add_times(totals: Mapping[str, Tensor], terms: Mapping[str, Tensor], factor: float) -> None:
    for name, term in terms.items():
        totals[name].add_(term.detach().to(totals[name]).reshape(totals[name].shape), alpha=factor)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _described(tensor: Any) -> TensorInfo:
    return TensorInfo(shape=list(tensor.shape), dtype=str(tensor.dtype).removeprefix("torch."))
