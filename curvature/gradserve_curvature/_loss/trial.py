"""Finds how a `loss(output, target)` combines samples, by running it on a batch's outputs together and in parts.

If the loss is Σ sᵢ / Σ wᵢ, then the gradient of the whole at a part's rows is that part's own gradient times its share
of the weight. If it is Σ sᵢ, the two gradients are equal. The model does not run again.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_curvature._autograd.reductions import Reduction, reductions_in
from gradserve_curvature._data.cut_trial import Tolerance
from gradserve_curvature._model_state.buffers import ScratchBuffers
from gradserve_curvature._model_state.side_effects import no_draws
from gradserve_curvature._tensors.forks import with_tensors
from gradserve_curvature._tensors.randomness import generators_kept
from gradserve_curvature._tensors.sums import norm_of, widened
from gradserve_curvature._tensors.trees import Tree

Rows = list[Tensor]  # of the output and the target, each shaped (samples, rows of each, …)
WITNESS_SAMPLES = 2


class Basis(Enum):
    """What a batch weighs by."""

    COUNT = auto()  # what its loss divides by
    LENGTH = auto()
    SUM = auto()  # nothing: the batches add up


@dataclass(frozen=True)
class Run:
    length: int
    value: float
    gradients: list[Tensor]
    terms: list[Reduction]

    @property
    def count(self) -> float | None:
        return next((term.count for term in self.terms if term.count is not None), None)

    @property
    def is_empty(self) -> bool:
        """Nothing in it is scored: it is 0/0, or 0 over a count that the loss keeps from reaching 0."""
        if self.count is None or self.count > 1:
            return False
        return self.count == 0 or not (self.value or any(bool(gradient.any()) for gradient in self.gradients))


class LossOnRows:
    """The loss as a function of the samples' rows. Whatever has no row for each sample is held constant."""

    def __init__(self, loss: Callable[[Any, Any], Tensor], output: Tree, target: Tree, samples: int) -> None:
        self._loss, self._given = loss, (output, target)
        self._positions: dict[int, int] = {}
        self._is_varied: list[bool] = []
        self.rows: Rows = []

        def note(tensor: Tensor) -> Tensor:
            if tensor.ndim and len(tensor) and len(tensor) % samples == 0:
                self._positions[id(tensor)] = len(self.rows)
                self._is_varied.append(tensor.requires_grad)
                self.rows.append(torch.unflatten(tensor.detach(), 0, (samples, -1)))
            return tensor

        with_tensors(note, self._given)

    def __call__(self, rows: Rows) -> Run:
        leaves = [tensor.detach().requires_grad_(varies) for tensor, varies in zip(rows, self._is_varied, strict=True)]

        def replaced(tensor: Tensor) -> Tensor:
            position = self._positions.get(id(tensor))
            return (tensor.detach() if position is None else leaves[position].flatten(0, 1)).clone()

        value = self._loss(*with_tensors(replaced, self._given))
        varied = [leaf for leaf in leaves if leaf.requires_grad]
        terms = reductions_in(value, len(rows[0]))
        gradients = torch.autograd.grad(value, varied, materialize_grads=True)
        return Run(len(rows[0]), value.item(), list(gradients), terms)

    def moved(self, rows: Rows, start: int) -> Rows:
        """With other outputs for the samples from `start` on: their neighbours', which stay in the loss's domain."""
        return [
            torch.cat([tensor[:start], (tensor[start:] + 3 * tensor.roll(start, 0)[start:]) / 4]) if varies else tensor
            for tensor, varies in zip(rows, self._is_varied, strict=True)
        ]


class Trial:
    """The whole is a witness from an earlier batch, if one fits, and the `parts` of this one: by default, halves.

    The witness shows weights that are the same within each batch, and differ between batches.
    """

    def __init__(
        self, loss: LossOnRows, witness: Rows | None, tolerance: Tolerance, parts: Sequence[int] | None = None
    ) -> None:
        self._loss, self._tolerance = loss, tolerance.derivative
        rows, samples = loss.rows, len(loss.rows[0])
        if witness is None or [(x.shape[1:], x.dtype) for x in witness] != [(x.shape[1:], x.dtype) for x in rows]:
            witness = rows if samples == 1 else None
        self._rows = rows if witness is None else [torch.cat(pair) for pair in zip(witness, rows, strict=True)]
        self._own_parts = [size for size in parts or (samples // 2, samples - samples // 2) if size]
        sizes = self._own_parts if witness is None else [len(witness[0]), *self._own_parts]
        self._spans = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        self._whole = loss(self._rows)
        self._parts = [loss([tensor[span] for tensor in self._rows]) for span in self._spans]

    def witness(self) -> Rows:
        return [tensor[:WITNESS_SAMPLES].clone() for tensor in self._loss.rows]

    @property
    def is_empty(self) -> bool:
        return self._whole.is_empty and all(part.is_empty for part in self._parts) and not self.fits(Basis.COUNT)

    def basis(self) -> Basis | None:
        """Where the loss is flat, several fit. Its graph then says which is likelier."""
        adds_up = all(term.is_sum for term in self._whole.terms)
        likeliest_first = (Basis.COUNT, *((Basis.SUM, Basis.LENGTH) if adds_up else (Basis.LENGTH, Basis.SUM)))
        return next(filter(self.fits, likeliest_first), None)

    def count(self) -> float:
        """Of the batch, without the witness. For a trial that fits `Basis.COUNT`."""
        return sum((self._counts() or [])[-len(self._own_parts) :])

    def fits(self, basis: Basis) -> bool:
        if basis is Basis.SUM:
            return self._has_shares([1.0] * len(self._parts))
        weights = self._counts() if basis is Basis.COUNT else [float(part.length) for part in self._parts]
        return weights is not None and sum(weights) > 0 and self._has_shares([w / sum(weights) for w in weights])

    def treats_samples_alone(self, *, is_padded: bool) -> bool:
        """Whether they meet only in what the loss divides by, for a loss that fits no basis."""
        rest = self._spans[0].stop
        again = self._loss(self._loss.moved(self._rows, rest))
        pairs = zip(again.gradients, self._whole.gradients, strict=True)
        if not all(self._are_close(new[:rest], old[:rest]) for new, old in pairs):
            return False
        pairs_of_parts = zip(self._parts, self._spans, strict=True)
        scored = [(part, span) for part, span in pairs_of_parts if not (part.is_empty or math.isnan(part.value))]
        if is_padded or len({proportions(run.terms) for run in (self._whole, *self._parts)}) > 1:
            return True
        return all(
            self._are_parallel(whole[span], own)
            for part, span in scored
            for whole, own in zip(self._whole.gradients, part.gradients, strict=True)
        )

    def _counts(self) -> list[float] | None:
        """The parts', if they add up to the whole's."""
        if self._whole.count is None or any(part.count is None for part in self._parts):
            return None
        as_read = [part.count or 0.0 for part in self._parts]
        without_empty = [0.0 if part.is_empty else count for part, count in zip(self._parts, as_read, strict=True)]
        adding_up = (
            reading
            for reading in (as_read, without_empty)
            if math.isclose(sum(reading), self._whole.count, rel_tol=self._tolerance)
        )
        return next(adding_up, None)

    def _has_shares(self, shares: Sequence[float]) -> bool:
        scored = [
            (share, part, span) for share, part, span in zip(shares, self._parts, self._spans, strict=True) if share
        ]
        values = [share * part.value for share, part, _ in scored]
        if not abs(sum(values) - self._whole.value) <= self._tolerance * (sum(map(abs, values)) + 1e-2):
            return False
        return all(
            self._are_close(whole[span], share * widened(own))
            for share, part, span in scored
            for whole, own in zip(self._whole.gradients, part.gradients, strict=True)
        )

    def _are_parallel(self, first: Tensor, second: Tensor) -> bool:
        return self._are_close(widened(first) / (norm_of(first) or 1), widened(second) / (norm_of(second) or 1))

    def _are_close(self, first: Tensor, second: Tensor) -> bool:
        return norm_of(widened(first) - second) <= self._tolerance * max(norm_of(first), norm_of(second))


def proportions(terms: Sequence[Reduction]) -> tuple[float, ...]:
    """Of the terms' counts. One weight serves all the terms only if these are the same in every batch."""
    counts = [1.0 if term.count is None else term.count for term in terms]
    return tuple(sorted({float(f"{count / (max(counts) or 1):.4g}") for count in counts}))


@contextmanager
def leaving_no_trace(loss: object, device: torch.device | None) -> Iterator[None]:
    """A loss may count its calls, or keep running statistics. One that draws numbers raises `UnsplittableError`."""
    owner = getattr(loss, "__self__", loss)
    modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
    with ExitStack() as undo:
        undo.enter_context(generators_kept(device))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(ScratchBuffers(modules))
        for attributes in (getattr(holder, "__dict__", {}) for holder in (owner, *modules)):
            undo.callback(attributes.update, dict(attributes))
        for cell in getattr(loss, "__closure__", None) or ():
            undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
        with no_draws(device):
            yield
