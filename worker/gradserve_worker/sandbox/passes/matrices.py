"""What the kinds that take many products of a curvature matrix share."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradserve_common.protocol.fields import IterativeRequest, MatrixRequest
from gradserve_curvature import GGN, Curvature, DataLoss, Fisher, Hessian, Workspace, watching_workspaces
from gradserve_worker.memory import MIB, too_many_vectors
from gradserve_worker.messages import Vectors
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes.over_data import Progress, over_data

MATRICES: dict[str, Callable[..., Curvature]] = {
    "hessian": Hessian,
    "ggn": GGN,
    "fisher": Fisher,
    "empirical_fisher": partial(Fisher, empirical=True),
}
# Of a job's memory. The rest is for the model, and for the batch in hand.
SHARE_FOR_GRAPHS, SHARE_FOR_VECTORS = 0.4, 0.25
SHARE_FOR_REORTHOGONALISING = 0.5  # all or nothing, so it is given more


def estimate(job: Job[MatrixRequest], compute: Callable[[Curvature], Outcome], damping: float = 0.0) -> Outcome:
    budget = share_of_memory(job, SHARE_FOR_GRAPHS) if job.keep_graphs else 0

    def with_matrix(loss: DataLoss, after_batch: Progress) -> Outcome:
        matrix = MATRICES[job.request.matrix](loss, damping=damping, memory_budget=budget)
        matrix.on_batch = after_batch
        with watching_workspaces(partial(_declare, job)):
            outcome = compute(matrix)
        outcome.values.update(loss=matrix.loss, loss_weight=matrix.loss_weight, parameters=list(matrix.parameters))
        job.host.progress(matrix.products, matrix.products, "products")
        return outcome

    outcome, reports = over_data(job, load_loss(job), with_matrix)
    outcome.values["reports"] = reports
    return outcome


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


def share_of_memory(job: Job[MatrixRequest], share: float) -> int | None:
    return None if job.memory_bytes is None else int(share * job.memory_bytes)


def products_progress(job: Job[MatrixRequest]) -> Callable[[int, int], None]:
    return lambda done, most: job.host.progress(done, most, "products")


def stopping(job: Job[IterativeRequest]) -> dict[str, Any]:
    """The arguments that every iterative estimator takes."""
    fields = job.request.model_dump(include={"tol", "max_products", "on_unconverged"})
    return fields | {"progress": products_progress(job)}
