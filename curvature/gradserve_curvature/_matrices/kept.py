"""The first batches' linearisations, kept between products while a budget of memory allows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradserve_curvature._autograd.kernels import use_exact_kernels
from gradserve_curvature._linear.product import LinearMap, Product
from gradserve_curvature._loss.data_loss import DataLoss, Derivative, Progress
from gradserve_curvature._matrices.snapshot import Snapshot, fingerprint, versions, weights_of
from gradserve_curvature._model_state.footprint import footprint
from gradserve_curvature._sweep.step import Around
from gradserve_curvature._sweep.sweep import Sweep, track_parameters
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.free_memory import free_memory
from gradserve_curvature._tensors.randomness import generator_rewind
from gradserve_curvature._tensors.sums import WeightedSums
from gradserve_curvature._tensors.trees import Tree

SHARE_OF_FREE_MEMORY = 0.4  # the rest is for the batch in hand, and for an estimator's vectors


@dataclass(frozen=True)
class KeptBatch:
    matrix: LinearMap
    scale: float
    loss: float
    weight: float
    metrics: Mapping[str, float]
    bytes: int
    is_self_contained: bool
    fingerprint: str
    rewind: Callable[[], None] | None
    """To the random state that running the batch left, in which a loader then makes the next one."""


class KeptGraphs:
    def __init__(self, of: DataLoss, budget: int | None, device: torch.device) -> None:
        self._of, self._budget, self._device = of, budget, device
        self.batches: list[KeptBatch] = []
        self.release()

    def release(self) -> None:
        self.batches.clear()
        self._snapshot: Snapshot | None = None
        self._room: int | None = None  # None until a pass begins
        self._snapshot_bytes = 0
        self.is_complete = False

    @property
    def bytes(self) -> int:
        return self._snapshot_bytes + sum(batch.bytes for batch in self.batches) if self.batches else 0

    @property
    def has_room(self) -> bool:
        return self._room is not None and self._room > 0

    @property
    def is_self_contained(self) -> bool:
        """Whether a product needs neither the data nor the model."""
        return self.is_complete and all(batch.is_self_contained for batch in self.batches)

    def release_if_stale(self) -> None:
        if self._snapshot is None or not self._snapshot.is_current():
            self.release()

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Surrounds a pass over the data. One that fails keeps nothing, as it may have run out of memory."""
        if self._room is None:
            budget = SHARE_OF_FREE_MEMORY * free_memory(self._device) if self._budget is None else self._budget
            self._snapshot_bytes = Snapshot.bytes_for(self._of)
            self._room = int(min(budget, 1 << 62)) - self._snapshot_bytes
        weights = weights_of(self._of)
        before = versions(weights)
        try:
            yield
        except BaseException:
            self.release()
            raise
        if not self.batches or versions(weights) != before:  # an Embedding with max_norm writes to its weights
            self.release()
        elif self._snapshot is None:
            self._snapshot = Snapshot(self._of)
        else:
            self._snapshot.accept_changes()

    def offer(self, batch: KeptBatch) -> None:
        """Once one does not fit, no later batch is kept."""
        self._room = (self._room or 0) - batch.bytes
        if self._room >= 0:
            self.batches.append(batch)

    def drop_from(self, index: int) -> None:
        del self.batches[index:]
        self._room = 0

    def multiply(self, parts: list[Tensor], stack: int | None, divisor: float) -> list[Tensor]:
        """The product with a vector, or with each of a stack of them, if `is_self_contained`."""
        with ExitStack() as undo:
            track_parameters(undo, self._of)
            use_exact_kernels(undo, (), self._of.device, order=1)
            if stack is None:
                return self._times(parts, divisor)
            products = [self._times([part[row] for part in parts], divisor) for row in range(stack)]
        return [column[0][None] if stack == 1 else torch.stack(column) for column in zip(*products, strict=True)]

    def _times(self, vector: list[Tensor], divisor: float) -> list[Tensor]:
        sums = WeightedSums()
        for batch in self.batches:
            sums.add(batch.matrix(vector), batch.scale)
        totals = zip(sums.divided_by(divisor, len(vector)), vector, strict=True)
        return [torch.zeros_like(part) if total is None else total for total, part in totals]


class KeepingSweep(Sweep):
    """Multiplies by the kept batches, runs the others, and keeps those of them that fit."""

    def __init__(
        self, of: DataLoss, rule: Product, around_forward: Around | None, kept: KeptGraphs, owner: object
    ) -> None:
        super().__init__(of, rule, around_forward)
        self._product, self._kept, self._owner = rule, kept, owner
        self.ran_last_batch = False

    def run(self, progress: Progress | None) -> Derivative:
        with self._kept.filling():
            result = super().run(progress)
            if self._scratch_buffers.weights_were_written:  # the graphs refer to weights that have been put back
                self._kept.drop_from(0)
            self._kept.is_complete = len(self._kept.batches) == self.totals.batches
        return result

    def _batches(self) -> Iterator[Tree]:
        return iter([None] * len(self._kept.batches)) if self._kept.is_complete else super()._batches()

    def _add(self, sent: Tree, index: int) -> None:
        kept = self._kept
        # Had a loader dealt its samples anew, old batches beside new ones would count some twice.
        if index < len(kept.batches) and not kept.is_complete and fingerprint(sent) != kept.batches[index].fingerprint:
            kept.drop_from(index)
        self.ran_last_batch = index >= len(kept.batches)
        if not self.ran_last_batch:
            self._add_kept(kept.batches[index], index)
        elif kept.has_room:
            self._add_and_offer(sent, index)
        else:
            super()._add(sent, index)

    def _add_kept(self, batch: KeptBatch, index: int) -> None:
        if not batch.is_self_contained:  # a checkpoint, for one, runs its layers again
            self._scratch_buffers.reset()
            self._of.reseed(index)
        self.totals.add(self._terms(batch.matrix, index), batch.scale, batch.loss, batch.weight, batch.metrics)
        if batch.rewind is not None:
            batch.rewind()

    def _add_and_offer(self, sent: Tree, index: int) -> None:
        of = self._of
        if index:
            self._scratch_buffers.reset()
        step, loss, weight = self._step(sent, index, *self._start(sent, index))
        matrix = self._product.linearise(replace(step, retain_graph=True))
        self.totals.add(self._terms(matrix, index), step.scale, loss, weight, step.metrics)
        # After a product, in which a graph may have cached more. The scratch buffers are the graph's alone.
        held = footprint(matrix, [of, self, self._owner, *of.model.parameters()])
        rewind = None if isinstance(of.batches, list | tuple) else generator_rewind(of.device)
        self._kept.offer(KeptBatch(matrix, step.scale, loss, weight, step.metrics, *held, fingerprint(sent), rewind))

    def _terms(self, matrix: LinearMap, index: int) -> list[Tensor | None]:
        terms = self._product.multiply(matrix, list(self._of.parameters.values()))
        check_finite(self._rule.title, self._of.parameters, terms, index)
        return terms
