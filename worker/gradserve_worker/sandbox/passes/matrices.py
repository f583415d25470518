"""What the kinds that take many products of a curvature matrix share."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from gradserve_common.protocol.fields import IterativeRequest, MatrixRequest
from gradserve_common.protocol.reports import worse
from gradserve_curvature import GGN, Curvature, DataLoss, Fisher, Hessian, Workspace, watching_workspaces
from gradserve_curvature.hosting import lead
from gradserve_worker.memory import MIB, too_many_vectors
from gradserve_worker.messages import Vectors
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes.layer_reports import LayerReports
from gradserve_worker.sandbox.passes.merging import Parts, merged_metrics
from gradserve_worker.sandbox.passes.over_data import Progress, over_data
from gradserve_worker.sandbox.passes.shelf import disk_errors

MATRICES: dict[str, Callable[..., Curvature]] = {
    "hessian": Hessian,
    "ggn": GGN,
    "fisher": Fisher,
    "empirical_fisher": partial(Fisher, empirical=True),
}
# Of a job's memory. The rest is for the model, and for the batch in hand.
SHARE_FOR_GRAPHS, SHARE_FOR_VECTORS = 0.4, 0.25
SHARE_FOR_REORTHOGONALISING = 0.5  # all or nothing, so it is given more
WORKING_COPIES = 11  # of the chosen parameters, which a product and an estimator's step need whatever is kept


def estimate(job: Job[MatrixRequest], compute: Callable[[Curvature], Outcome], damping: float = 0.0) -> Outcome:
    """With several devices, only the first runs `compute`, and the others serve its products."""
    return on_every_rank(job, lambda matrix: lead(matrix, job.division.group, lambda: compute(matrix)), damping)


def on_every_rank(
    job: Job[MatrixRequest], compute: Callable[[Curvature], Outcome | None], damping: float = 0.0
) -> Outcome:
    """The first rank's outcome is the job's."""

    def compute_and_gather(matrix: Curvature, reports: dict[str, Any]) -> Outcome:
        outcome, gathered = compute(matrix), Parts()
        own = {"reports": reports, "metrics": dict(matrix.metrics), "weight": matrix.own_weight}
        if job.division.group is None:
            gathered.merge([(own, {})])
        else:
            job.division.total("reports", gathered, lambda: gathered.merge([(own, {})]), list, is_last=True)
        assert outcome is not None
        ranks = [of_rank for of_rank, _ in gathered.parts]
        reports.update(reduce(worse, (rank["reports"] for rank in ranks)))
        factors = [(rank["weight"] or 0) / matrix.loss_weight if matrix.loss_weight else 1.0 for rank in ranks]
        if metrics := merged_metrics([rank["metrics"] for rank in ranks], factors):
            outcome.values["metrics"] = metrics
        return outcome

    return with_matrix(job, compute_and_gather, damping)


def with_matrix(
    job: Job[MatrixRequest], compute: Callable[[Curvature, dict[str, Any]], Outcome], damping: float
) -> Outcome:
    """`compute` is also given the layers' reports so far."""

    def build_and_compute(loss: DataLoss, after_batch: Progress) -> Outcome:
        matrix = matrix_of(job, loss, damping)
        matrix.on_batch = after_batch
        if job.journal.is_resumed:  # no other product may be left to find the loss by
            find_loss(job, matrix)
        with watching_workspaces(partial(_declare, job)):
            outcome = compute(matrix, reports.worst)
        outcome.values.update(loss=matrix.loss, loss_weight=matrix.loss_weight, parameters=list(matrix.parameters))
        job.host.progress(outcome.values["products"], outcome.values["products"], "products")
        return outcome

    loss = load_loss(job)
    reports = LayerReports(loss.model)
    with disk_errors():
        outcome, outcome.values["reports"] = over_data(job, loss, build_and_compute, reports=reports)
    return outcome


def find_loss(job: Job[MatrixRequest], matrix: Curvature) -> None:
    """A matrix knows its loss once it has made a product."""
    zeros = partial(torch.zeros, 1, matrix.size, dtype=matrix.dtype, device=matrix.device)
    lead(matrix, job.division.group, lambda: matrix.apply(zeros()))


def matrix_of(job: Job[MatrixRequest], loss: DataLoss, damping: float = 0.0) -> Curvature:
    budget = share_of_memory(job, loss, SHARE_FOR_GRAPHS) if job.keep_graphs else 0
    return MATRICES[job.request.matrix](loss, damping=damping, memory_budget=budget)


def _declare(job: Job[MatrixRequest], workspace: Workspace) -> None:
    vectors = Vectors(
        mib=min(workspace.bytes // MIB, 2**62),
        memory="device" if job.device.type == "cuda" else "host",
        asked=workspace.asked,
        cure=workspace.cure,
    )
    if job.memory_bytes is not None and workspace.bytes > job.memory_bytes:
        raise too_many_vectors(vectors, job.memory_bytes // MIB)
    if vectors.mib:
        job.host.declare_vectors(vectors)


def share_of_memory(job: Job[MatrixRequest], loss: DataLoss, share: float) -> int | None:
    """Graphs and vectors each get at most half of what the weights and the working copies leave."""
    if job.memory_bytes is None:
        return None
    copy = sum(parameter.numel() * max(4, parameter.itemsize) for parameter in loss.parameters.values())
    left = job.memory_bytes - sum(weight.nbytes for weight in loss.model.parameters()) - WORKING_COPIES * copy
    return int(max(0, min(share * job.memory_bytes, left / 2)))


def room(job: Job[MatrixRequest], matrix: Curvature, share: float = SHARE_FOR_VECTORS) -> dict[str, Any]:
    """The arguments that every estimator takes."""
    return {"memory_budget": share_of_memory(job, matrix.of, share), "journal": job.journal}


def products_progress(job: Job[MatrixRequest]) -> Callable[[int, int], None]:
    return lambda done, most: job.host.progress(done, most, "products")


def stopping(job: Job[IterativeRequest]) -> dict[str, Any]:
    """The arguments that every iterative estimator takes."""
    fields = job.request.model_dump(include={"tol", "max_products", "on_unconverged"})
    return fields | {"progress": products_progress(job)}
