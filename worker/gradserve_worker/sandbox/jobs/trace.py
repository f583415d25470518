"""The trace of a curvature matrix, and of its groups' blocks.

Each block is estimated on its own. Probes of the whole would bring it the noise of every other block.
"""

import math
from dataclasses import asdict, replace
from typing import Any

from gradserve_common.protocol.kinds.trace import TraceRequest
from gradserve_common.protocol.plots import Panel
from gradserve_curvature import Curvature, trace
from gradserve_curvature.hosting import exact_trace
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.vectors import read_preconditioner
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.attribution import resources_for
from gradserve_worker.sandbox.passes.groups import (
    Answer,
    Block,
    Groups,
    groups_of,
    of_each_group,
    of_whole,
    with_groups,
)
from gradserve_worker.sandbox.passes.matrices import find_loss, on_every_rank, products_progress, room

_FOR_EACH_PARAMETER = ("per_parameter", "per_parameter_std_error")
_BEST_FIRST = ("exact", "sketch", "probes")


def run(job: Job[TraceRequest]) -> Outcome:
    request = job.request

    def estimate(block: Block) -> Outcome:
        found = trace(
            block.matrix,
            max_products=request.max_products,
            preconditioner=block.cut(read_preconditioner(job, block.whole)),
            seed=request.seed + block.number,  # so that the blocks' errors are independent
            progress=products_progress(job),
            spill=job.spill,
            **room(job, block.matrix),
        )
        return Outcome(asdict(found))

    def on_rank(whole: Curvature) -> Outcome | None:
        groups = groups_of(job, whole)
        has_few_columns = not groups and whole.size <= request.max_products  # which give the exact trace of any model
        if not has_few_columns and (exact := _exact(job, whole)) is not None:
            return with_groups(
                (exact, {}), groups, {group: (_part(exact, names), {}) for group, names in groups.items()}
            )
        if _are_a_partition(groups, whole):
            find_loss(job, whole)
            blocks = of_each_group(job, whole, groups, estimate)
            return with_groups((_total(blocks, whole), {}), groups, blocks) if blocks else None
        answer, blocks = of_whole(job, whole, estimate), of_each_group(job, whole, groups, estimate)
        if answer is None:
            return None
        products = sum(values["products"] for values, _ in (answer, *blocks.values()))
        return with_groups((answer[0] | {"products": products}, {}), groups, blocks)

    outcome = on_every_rank(job, on_rank)
    return replace(outcome, panels=_panels(request, outcome.values))


def _exact(job: Job[TraceRequest], whole: Curvature) -> dict[str, Any] | None:
    resources = resources_for(job, whole.of, whole.on_batch)
    found = exact_trace(whole, read_preconditioner(job, whole), job.request.max_products, resources)
    if found is None:
        return None
    whole.loss, whole.loss_weight = found.loss, found.loss_weight
    return asdict(found.result)


def _part(exact: dict[str, Any], names: list[str]) -> dict[str, Any]:
    own = {key: {name: exact[key][name] for name in names} for key in _FOR_EACH_PARAMETER}
    return exact | own | {"trace": math.fsum(own["per_parameter"].values())}


def _are_a_partition(groups: Groups, whole: Curvature) -> bool:
    return sorted(name for names in groups.values() for name in names) == sorted(whole.parameters)


def _total(blocks: dict[str, Answer], whole: Curvature) -> dict[str, Any]:
    parts = [values for values, _ in blocks.values()]
    by_name = {key: {name: x for part in parts for name, x in part[key].items()} for key in _FOR_EACH_PARAMETER}
    return {
        "trace": math.fsum(part["trace"] for part in parts),
        "std_error": math.hypot(*(part["std_error"] for part in parts)),
        **{key: {name: figures[name] for name in whole.parameters} for key, figures in by_name.items()},
        "products": sum(part["products"] for part in parts),
        "method": max((part["method"] for part in parts), key=_BEST_FIRST.index),
    }


def _panels(request: TraceRequest, values: dict[str, Any]) -> list[Panel]:
    name = panels.matrix_name(request)
    if "groups" not in values:
        return panels.trace_by_layer(name, values["per_parameter"])
    traces = {group: [own["trace"]] for group, own in values["groups"].items()}
    title = f"Trace of the {name} by group, {values['trace']:.4g} in all"
    return panels.by_group(traces, [""], title=title, y_label="trace")
