"""The trace of a curvature matrix."""

from dataclasses import asdict
from functools import partial

from gradserve_common.protocol.kinds.trace import TraceRequest
from gradserve_curvature import Curvature, TraceResult, trace
from gradserve_curvature.hosting import exact_trace, lead
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.vectors import read_preconditioner
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.attribution import resources_for
from gradserve_worker.sandbox.passes.groups import groups_of
from gradserve_worker.sandbox.passes.matrices import on_every_rank, products_progress, room

_FOR_EACH_PARAMETER = ("per_parameter", "per_parameter_std_error")


def run(job: Job[TraceRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature) -> Outcome | None:
        groups, preconditioner = groups_of(job, matrix), read_preconditioner(job, matrix)
        resources = resources_for(job, matrix.of, matrix.on_batch)
        if groups and (exact := exact_trace(matrix, groups, preconditioner, request.max_products, resources)):
            matrix.loss, matrix.loss_weight = exact.loss, exact.loss_weight
            return _outcome(request, exact.result, groups)
        estimate = partial(
            trace,
            matrix,
            max_products=request.max_products,
            preconditioner=preconditioner,
            groups=groups,
            seed=request.seed,
            progress=products_progress(job),
            spill=job.spill,
            **room(job, matrix),
        )
        found = lead(matrix, job.division.group, estimate)
        return None if found is None else _outcome(request, found, groups)

    return on_every_rank(job, compute)


def _outcome(request: TraceRequest, found: TraceResult, groups: dict[str, list[str]]) -> Outcome:
    values, name = asdict(found), panels.matrix_name(request)
    del values["groups"]
    if not groups:
        return Outcome(values, panels=panels.trace_by_layer(name, found.per_parameter))
    brief = {group: {"trace": total, "std_error": error} for group, (total, error) in found.groups.items()}
    whole = {
        group: brief[group]
        | {key: {member: values[key][member] for member in members} for key in _FOR_EACH_PARAMETER}
        | {"products": found.products, "method": found.method, "parameters": members}
        for group, members in groups.items()
    }
    traces = {group: [total] for group, (total, _) in found.groups.items()}
    plot = panels.by_group(
        traces, [""], title=f"Trace of the {name} by group, {found.trace:.4g} in all", y_label="trace"
    )
    return Outcome(values | {"groups": brief}, {"groups": whole}, plot)
