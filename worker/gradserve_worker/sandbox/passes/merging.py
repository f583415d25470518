"""From the outcomes of a job's shares to what one pass would give: Σ weight·sum / Σ weight, and rows in batch order."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.reports import worse
from gradserve_common.wire.gradient_flow import gradient_flow
from gradserve_common.wire.joining import JoinedTree
from gradserve_common.wire.trees import Tree, flatten, rebuild
from gradserve_curvature.hosting import mean_over_nothing, require_same_metrics, warn_of_unreached
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.files.mapped import release
from gradserve_worker.sandbox.loading.model import changes_buffers

R = TypeVar("R", bound=Request)
Part = tuple[dict[str, Any], dict[str, Tree]]  # a share's values and tensors
SUMMED, SCALED_ROWS = {"grad", "hvp"}, {"input_grad", "input_hvp"}
STACKED = {"input_hvp", "jvp"}  # their rows are on axis 1 if there are several vectors


class Parts:
    def __init__(self) -> None:
        self.parts: list[Part] = []

    def value(self) -> list[Part]:
        return self.parts

    def merge(self, later: list[Part], /) -> None:
        self.parts += later


def in_shares(run: Callable[[Job[R]], Outcome]) -> Callable[[Job[R]], Outcome]:
    """For a runner that makes one pass, so that its job may have `devices` or `spread`."""

    @wraps(run)
    def run_and_merge(job: Job[R]) -> Outcome:
        if job.share is None:
            return run(job)
        gathered = Parts()

        def add() -> None:
            outcome = run(job)
            if changed := outcome.values.get("changed_buffers"):
                raise changes_buffers(changed)
            gathered.merge([(outcome.values, outcome.tensors)])

        def finish() -> Outcome:
            return _merged(gathered.parts, per_sample=getattr(job.request, "per_sample", False))

        return job.division.total("the pass", gathered, add, finish, is_last=True)

    return run_and_merge


def _merged(parts: Sequence[Part], *, per_sample: bool) -> Outcome:
    all_values = [values for values, _ in parts]
    weights = [values.get("loss_weight") for values in all_values]
    weight = None if None in weights else sum(filter(None, weights))
    if weight == 0:
        raise mean_over_nothing()
    factors = [(own or 0) / weight if weight else 1.0 for own in weights]
    values, tensors = _merged_values(all_values, factors, weight), {}
    for name in dict.fromkeys(name for _, of_share in parts for name in of_share):
        trees = [of_share.get(name) for _, of_share in parts]
        if name == "buffers":  # no share has changed them
            tensors[name] = trees[-1]
        elif name in SUMMED and not per_sample:
            tensors[name] = _summed(trees, factors)
        else:
            scales = factors if name in SCALED_ROWS and not per_sample else [1.0] * len(trees)
            tensors[name] = _joined(name, trees, scales, axis=int(name in STACKED and "vectors" in values))
    return Outcome(values, tensors, gradient_flow(tensors))


def _merged_values(shares: Sequence[dict[str, Any]], factors: Sequence[float], weight: float | None) -> dict[str, Any]:
    values = dict(shares[0])
    if "loss" in values:
        values["loss"] = sum(factor * share["loss"] for factor, share in zip(factors, shares, strict=True))
        values["loss_weight"] = weight
    if metrics := merged_metrics([share.get("metrics", {}) for share in shares], factors):
        values["metrics"] = metrics
    for name in {"parameters", "loss_parameters"} & {name for share in shares for name in share}:
        values[name] = list(dict.fromkeys(entry for share in shares for entry in share.get(name, ())))
    for name in {"reports", "reconstruction_error"} & values.keys():
        values[name] = reduce(worse, (share[name] for share in shares))
    by_share = [share.get("unreached_parameters", ()) for share in shares]
    values.pop("unreached_parameters", None)
    if unreached := [name for name in by_share[0] if all(name in names for names in by_share)]:
        values["unreached_parameters"] = unreached
        warn_of_unreached(unreached)
    return values


def merged_metrics(shares: Sequence[Mapping[str, float]], factors: Sequence[float]) -> dict[str, float]:
    merged: dict[str, float] = {}
    for metrics, factor in zip(shares, factors, strict=True):
        if merged and metrics:
            require_same_metrics(merged, metrics)
        merged |= {name: merged.get(name, 0.0) + factor * value for name, value in metrics.items()}
    return merged


def _summed(trees: Sequence[Tree], factors: Sequence[float]) -> dict[str, Tensor]:
    sums, dtypes = dict[str, Tensor](), {}
    for terms, factor in zip(trees, factors, strict=True):
        for name, term in (terms or {}).items():
            if name not in sums:
                wide = torch.promote_types(term.dtype, torch.float32)
                sums[name], dtypes[name] = torch.zeros(term.shape, dtype=wide, device="cpu"), term.dtype
            sums[name].add_(term.cpu(), alpha=factor)
            release(term)
    return {name: total.to(dtypes[name]) for name, total in sums.items()}


def _joined(name: str, trees: Sequence[Tree], scales: Sequence[float], axis: int) -> Tree:
    joined = JoinedTree(f"the {name}")
    for tree, scale in zip(trees, scales, strict=True):
        parts, layout = flatten(tree)
        rows = {path: torch.atleast_1d(part if scale == 1 else part * scale) for path, part in parts.items()}
        joined.add(rebuild(rows, layout), axis)
    return joined.tree()
