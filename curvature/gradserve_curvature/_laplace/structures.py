"""The three forms of the GGN that a Laplace approximation can rest on. Each is of the mean loss."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from gradserve_curvature._data.cuts import count_samples
from gradserve_curvature._data.sample_rows import sample_count
from gradserve_curvature._errors import ModelError
from gradserve_curvature._kronecker.columns import Columns
from gradserve_curvature._kronecker.factors import Residents
from gradserve_curvature._kronecker.fitting import Effort, Fit
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._samples.dense import DenseGradients
from gradserve_curvature._samples.gradients import Seed
from gradserve_curvature._samples.proof import ProvenGradients
from gradserve_curvature._samples.unit_seeds import seed_for_proof
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.sweep import batches_of
from gradserve_curvature._sweep.totals import mean_over_nothing
from gradserve_curvature._sweep.visiting import require_samples, visit_batches
from gradserve_curvature._tensors.finite import check_finite

Structure = Literal["ekfac", "diagonal", "full"]
# One random probe for each sample is enough once there are many. Up to so many outputs in all, none is needed.
EXACT_EKFAC_OUTPUTS = 4096
EXACT_DIAGONAL_OUTPUTS, DIAGONAL_PROBES = 1024, 16  # of one sample
_MIB = 2**20


class Fitted(Protocol):
    eigenvalues: Sequence[Tensor]
    samples: int
    loss: float
    loss_weight: float
    approximation: str | None

    def prepare(self, output: Tensor, count: int, batch: int) -> None:
        """Before a batch's seeds."""

    def inverse_squares(self, seed: Seed, damping: float) -> Tensor:
        """gᵀ·(GGN + damping·I)⁻¹·g, for each sample's gradient."""


def fitted(of: DataLoss, structure: Structure, resources: Resources) -> Fitted:
    return _Full(of, resources) if structure == "full" else _InBlocks(of, resources, rotates=structure == "ekfac")


class _InBlocks:
    def __init__(self, of: DataLoss, resources: Resources, *, rotates: bool) -> None:
        effort = Effort(rotates=False, most_columns=EXACT_DIAGONAL_OUTPUTS, probes=DIAGONAL_PROBES)
        if rotates:
            effort = Effort(most_columns=EXACT_EKFAC_OUTPUTS // max(1, _counted(of, resources)))
        fit = Fit(of, of, resources, effort)
        factors = fit.run()
        self.eigenvalues: Sequence[Tensor] = [block.eigenvalues for block in factors.blocks]
        self.samples, self.loss, self.loss_weight = factors.samples, factors.loss, fit.loss_weight or 0.0
        form = "EKFAC, with a block for each layer" if rotates else "its diagonal"
        probed = ", estimated from random probes" if fit.columns > max(1, effort.most_columns) else ""
        self.approximation: str | None = f"The GGN is approximated by {form}{probed}."
        self._blocks = Residents(factors, of.parameters, resources.budget(of) // 2, resources.shelf)
        self._gradients = ProvenGradients(of.model, of.parameters)

    def prepare(self, output: Tensor, count: int, batch: int) -> None:
        self._batch = batch
        self._gradients(seed_for_proof([output], count), batch)

    def inverse_squares(self, seed: Seed, damping: float) -> Tensor:
        gradients = self._gradients(seed, self._batch)
        with torch.no_grad():
            return self._blocks.inverse_squares(gradients, damping)


class _Count:
    samples = 0

    def value(self) -> int:
        return self.samples

    def merge(self, later: int, /) -> None:
        self.samples += later


def _counted(of: DataLoss, resources: Resources) -> int:
    """The samples, or enough of them to show that they are many."""
    count = _Count()

    def add() -> None:
        for batch in batches_of(of):
            count.merge(count_samples(batch))
            if count.samples > EXACT_EKFAC_OUTPUTS:
                break

    return resources.division.total("the samples' count", count, add, count.value)


class _Full:
    approximation: str | None = None

    def __init__(self, of: DataLoss, resources: Resources) -> None:
        size, device = sum(map(torch.numel, of.parameters.values())), next(iter(of.parameters.values())).device
        # The budget is a share of the memory. Factoring takes as much again, when no batch is held.
        if (needed := 2 * 8 * size**2) > (budget := resources.budget(of)):
            raise ModelError(
                f"The full GGN of {size:,} parameters needs {needed // _MIB:,} MiB with its eigenvectors, and there "
                f"is room for {budget // _MIB:,}.",
                "Use structure='ekfac', or choose fewer parameters with params, such as the last layer's.",
                needed=needed,
            )
        self._gradients, sums, columns = DenseGradients(of.model, of.parameters), _DenseSums(size, device), Columns(of)

        def visit(step: Step) -> None:
            sums.samples += sample_count(step.batch)
            if step.output.requires_grad:
                self.prepare(step.output, sample_count(step.batch), step.index)
                for seed, sign in columns(step):
                    rows = self._gradients(seed).double()
                    sums.matrix.addmm_(rows.T, rows, alpha=sign)

        def add(bookmark: Bookmark) -> None:
            totals = visit_batches(of, visit, "batches", resources.progress, bookmark=bookmark)
            sums.loss, sums.weight = totals.loss, totals.weight

        values, vectors, self.samples, loss, self.loss_weight = resources.total("the GGN", sums, add, sums.factored)
        self._values, self._vectors, self.loss = values.to(device), vectors.to(device), loss / self.loss_weight
        self.eigenvalues: Sequence[Tensor] = [values]

    def prepare(self, output: Tensor, count: int, batch: int) -> None:
        self._gradients.prepare([output], count, batch)

    def inverse_squares(self, seed: Seed, damping: float) -> Tensor:
        return (self._gradients(seed).double() @ self._vectors).square_() @ (self._values + damping).reciprocal_()


class _DenseSums:
    def __init__(self, size: int, device: torch.device) -> None:
        self.matrix = torch.zeros(size, size, dtype=torch.float64, device=device)
        self.samples, self.loss, self.weight = 0, 0.0, 0.0

    def value(self) -> tuple[Any, ...]:
        return self.matrix, self.samples, self.loss, self.weight

    def merge(self, later: tuple[Any, ...], /) -> None:
        matrix, samples, loss, weight = later
        self.matrix.add_(matrix.to(self.matrix))
        self.samples, self.loss, self.weight = self.samples + samples, self.loss + loss, self.weight + weight

    def factored(self) -> tuple[Tensor, Tensor, int, float, float]:
        require_samples(self.samples)
        if not self.weight:
            raise mean_over_nothing()
        check_finite("The curvature", ["the GGN"], [self.matrix])
        values, vectors = torch.linalg.eigh(self.matrix.div_(self.weight))
        return values.clamp_(min=0).cpu(), vectors.cpu(), self.samples, self.loss, self.weight
