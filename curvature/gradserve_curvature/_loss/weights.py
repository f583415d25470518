"""How much a batch weighs in the mean of a loss that the user's own code computes.

The aim is what one batch of all the samples would give. A loss that couples samples has no such answer over several
batches, and weighs by their length. What is learned from the first batch holds for every later batch and pass.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradserve_curvature._autograd.reductions import Reduction
from gradserve_curvature._data.batches import Batch, lengths
from gradserve_curvature._data.sample_rows import sample_count
from gradserve_curvature._errors import DataError
from gradserve_curvature._loss.trial import Basis, Rows, Trial, proportions
from gradserve_curvature._tensors.trees import Tree, leaves

# How the count of a loss that couples samples grows with their number: the hardest few, each sample, each pair.
_GROWTHS = (lambda n: 1, lambda n: n, lambda n: n * n, lambda n: n * (n - 1))


class UnknownWeight(DataError):
    """Raised only once there is a second batch: with one, any weight gives the same mean."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"What this batch weighs in the loss over all batches cannot be told: {reason}.",
            "Give each batch a batch_weight, the count that its own mean is taken over, as in "
            '{"input": x, "target": y, "batch_weight": n}. Or set reduction: "sum" adds the batches up, and "mean" '
            "weighs them by their length.",
            expected="batch_weight",
        )


@dataclass(frozen=True)
class Sighting:
    """One batch, and the terms of its loss."""

    length: int
    shapes: list[tuple[int, ...]]
    is_padded: bool
    terms: list[Reduction]
    is_labelled: bool = False

    @classmethod
    def of(cls, batch: Batch, terms: list[Reduction]) -> "Sighting":
        tensors = list(leaves(batch.sent))
        is_padded = any(term.is_weighted for term in terms) or any(_looks_padded(*leaf) for leaf in tensors)
        return cls(length_of(batch), [tuple(tensor.shape[1:]) for _, tensor in tensors], is_padded, terms)

    @property
    def count(self) -> float | None:
        return next((term.count for term in self.terms if term.count is not None), None)

    @property
    def is_empty(self) -> bool:
        return not self.length or (self.count == 0 and not any(term.count for term in self.terms))

    @property
    def counts_labels(self) -> bool:
        return self.is_padded or self.is_labelled or any(term.of_labels for term in self.terms)

    @property
    def may_be_a_loop(self) -> bool:
        """That adds up each sample's own loss, whatever that divides by, and takes their mean."""
        return len(self.terms) == self.length and all(term.last_divisor == self.length for term in self.terms)


class Weighing:
    def __init__(self, first_batch: Tree = None) -> None:
        self.first_batch = first_batch
        """Of a larger data set of which these batches are a share. It is weighed first, and then forgotten."""
        self.basis: Basis | None = None
        self.witness: Rows | None = None
        self.trials = 0
        self.needs_trials = True
        self._first: Sighting | None = None
        self._per_sample = 1.0  # the weight of a sample of the first batch
        self._is_padded = False
        self._weighed_by: Basis | None = None  # once a batch's count and length have disagreed

    def by_trial(self, trial: Trial, now: Sighting, target: Tree) -> float:
        self.trials += 1
        if trial.is_empty:
            return 0.0
        if self.basis is None:
            self.basis, self.witness, self._first = trial.basis(), trial.witness(), now
            if self.basis is Basis.COUNT:
                self._per_sample = trial.count() / now.length
        if self.basis is Basis.COUNT and trial.fits(Basis.COUNT):
            return self._by_count(trial.count(), now)
        if self.basis is not None and self.basis is not Basis.COUNT and trial.fits(self.basis):
            return self.as_tried(now)
        if self.basis is Basis.SUM:
            raise UnknownWeight("the loss was a sum over the samples of the first batch, and here it is not")
        if not trial.fits(Basis.LENGTH):
            if trial.treats_samples_alone(is_padded=any(_looks_padded(*leaf) for leaf in leaves(target))):
                raise UnknownWeight(
                    "the loss weighs its samples unequally, or adds terms that divide by different counts"
                )
            self.needs_trials = False
        self.basis = Basis.LENGTH
        return self._by_length(now)

    def as_tried(self, now: Sighting) -> float:
        """For a batch that needs no trial, or allows none."""
        if self.basis is Basis.SUM:
            return 1.0
        if self.basis is Basis.COUNT and now.count is not None:
            return self._by_count(now.count, now)
        return self._by_length(now)

    def by_graph(self, now: Sighting) -> float:
        """For a loss that cannot be run apart from its model. With no sign of padding or weights, by length."""
        if now.is_empty:
            return 0.0
        self._is_padded |= now.is_padded
        if self._first is None:
            self._first = now
            self._per_sample = (now.count or now.length) / now.length if now.counts_labels else 1.0
        first = self._first
        if first.may_be_a_loop and now.may_be_a_loop:
            return now.length * self._per_sample
        if not now.count or not first.count:
            if self._is_padded and now.terms:
                raise UnknownWeight("the batches hold padding or weights, and the loss does not end in a mean")
            return now.length * self._per_sample
        growth = now.count / first.count
        has_same_terms = proportions(now.terms) == proportions(first.terms)
        if has_same_terms and math.isclose(growth, now.length / first.length, rel_tol=1e-6):
            return now.length * self._per_sample
        if self._has_other_cause(first, now):
            return self._by_length(now)
        if not has_same_terms:
            raise UnknownWeight("the loss adds terms that divide by different counts")
        self._is_padded = True
        return self._by_count(growth * first.length * self._per_sample, now)

    def _has_other_cause(self, first: Sighting, now: Sighting) -> bool:
        """Whether something other than padding or weights explains why the counts do not follow the length."""
        if len(first.terms) != len(now.terms):
            return not self._is_padded

        def is_explained(before: Reduction, term: Reduction) -> bool:
            then, here = before.count or 1.0, term.count or 1.0
            if term.is_weighted or before.is_weighted:
                return False
            if not self._is_padded and (term.of_pairs or (now.shapes != first.shapes and here % now.length == 0)):
                return True
            growths = _GROWTHS[1:] if self._is_padded and term.count else _GROWTHS
            return any(math.isclose(here * grow(first.length), then * grow(now.length)) for grow in growths)

        return all(map(is_explained, first.terms, now.terms))

    def _by_count(self, weight: float, now: Sighting) -> float:
        if not math.isclose(weight, now.length * self._per_sample, rel_tol=1e-6):
            self._keep_to(Basis.COUNT)
        return weight

    def _by_length(self, now: Sighting) -> float:
        self._keep_to(Basis.LENGTH)
        return now.length * self._per_sample

    def _keep_to(self, basis: Basis) -> None:
        if self._weighed_by not in (None, basis):
            raise UnknownWeight("in some batches the loss is a mean over a count of its own, and in others it is not")
        self._weighed_by = basis


def length_of(batch: Batch) -> int:
    sizes = lengths(batch.input) + lengths(batch.target)
    return sample_count(batch) if len(set(sizes)) > 1 and lengths(batch.input) else next(iter(sizes), 1)


def _looks_padded(path: str, tensor: Tensor) -> bool:
    if "mask" in path.lower() or tensor.dtype is torch.bool:
        return not bool(tensor.all())
    if "weight" in path.lower() and tensor.numel():
        return bool((tensor != tensor.flatten()[0]).any())
    is_whole = not (tensor.is_floating_point() or tensor.is_complex()) and tensor.is_signed()
    return is_whole and bool((tensor < 0).any()) and not bool((tensor.abs() == 1).all())  # ±1 are a hinge's labels
