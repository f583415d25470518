"""Gathers scores as they come: all of them, or for each query only the best so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._data.labels import IGNORED_LABEL
from gradserve_curvature._errors import ModelError, NonFiniteError
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._sweep.visiting import require_samples

_SORTED_AT_ONCE = 2**16  # a sort needs several times the memory of what it sorts


@dataclass(frozen=True)
class Selection:
    k: int
    is_top: bool

    @classmethod
    def of(cls, top_k: int | None, bottom_k: int | None) -> "Selection | None":
        if top_k is not None and bottom_k is not None:
            raise ModelError("Both top_k and bottom_k are given.", "Give one, or neither to get every score.")
        if (k := bottom_k if top_k is None else top_k) is None:
            return None
        check_count("bottom_k" if top_k is None else "top_k", k)
        return cls(k, top_k is not None)


class Scores(NamedTuple):
    """Of some queries, on the CPU. With a selection, `indices` is as `values`, and so are `labels`."""

    samples: int
    values: Tensor  # (queries, samples), or with a last axis of tokens or parameters
    indices: Tensor | None = None
    labels: Tensor | None = None  # (samples, tokens)

    @classmethod
    def of_groups(cls, groups: Sequence["Scores"]) -> "Scores":
        if groups[0].indices is None:
            return cls(groups[0].samples, _joined([group.values for group in groups], 0), None, groups[0].labels)
        indices = torch.cat([group.indices for group in groups if group.indices is not None])
        labels = [group.labels for group in groups if group.labels is not None]
        values = _joined([group.values for group in groups], 0)
        return cls(groups[0].samples, values, indices, torch.cat(labels) if labels else None)


class Ranking:
    def __init__(self, selection: Selection | None) -> None:
        self._selection, self.samples = selection, 0
        self._values: list[Tensor] = []
        self._labels: list[Tensor] = []
        self._indices: Tensor | None = None

    def add(self, values: Tensor, labels: Tensor | None = None) -> None:
        """Of the next samples. Rows of tokens may differ in length from batch to batch."""
        values = values.cpu()
        check_scores(_totals(values), self.samples)
        labels = None if labels is None else labels.cpu()
        if self._selection is None:
            self.merge(Scores(values.shape[1], values, None, labels))
        else:
            best, queries = _best(values, self._selection), torch.arange(len(values), device="cpu")[:, None]
            self.merge(Scores(values.shape[1], values[queries, best], best, None if labels is None else labels[best]))

    def value(self) -> Scores | None:
        if not self._values:
            return None
        labels = _joined(self._labels, -2, IGNORED_LABEL) if self._labels else None
        return Scores(self.samples, _joined(self._values, 1), self._indices, labels)

    def merge(self, later: Scores | None, /) -> None:
        if later is None:
            return
        samples, values, indices, labels = later
        self._values.append(values)
        self._labels += [] if labels is None else [labels]
        if self._selection is not None and indices is not None:
            self._keep_best(self._selection, self.samples + indices)
        self.samples += samples

    def result(self) -> Scores:
        require_samples(self.samples)
        return cast(Scores, self.value())

    def _keep_best(self, selection: Selection, numbers: Tensor) -> None:
        values = _joined(self._values, 1)
        numbers = numbers if self._indices is None else torch.cat([self._indices, numbers], 1)
        best = _best(values, selection)
        queries = torch.arange(len(best), device="cpu")[:, None]
        self._values, self._indices = [values[queries, best]], numbers[queries, best]
        if self._labels:
            self._labels = [_joined(self._labels, 1, IGNORED_LABEL)[queries, best]]


def check_scores(scores: Tensor, first_sample: int) -> None:
    """Of (…, samples)."""
    if not scores.isfinite().all():
        sample = first_sample + int((~scores.isfinite()).nonzero()[:, -1].min())
        raise NonFiniteError(
            f"The score of sample {sample} is NaN or infinite.",
            "Look at that sample's gradient, and raise the damping.",
            sample=sample,
        )


def _best(values: Tensor, selection: Selection) -> Tensor:
    """The sort is stable, so of equal scores the earlier sample comes first, however the data is cut."""
    totals = _totals(values)
    best = torch.empty(len(totals), min(selection.k, totals.shape[1]), dtype=torch.int64, device="cpu")
    rows = max(1, _SORTED_AT_ONCE // max(1, totals.shape[1]))
    for some, their_best in zip(totals.split(rows), best.split(rows), strict=True):
        their_best.copy_(some.argsort(dim=1, descending=selection.is_top, stable=True)[:, : selection.k])
    return best


def _totals(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else values.sum(2)


def _joined(parts: Sequence[Tensor], axis: int, padding: float = 0) -> Tensor:
    """Unless it is along the last axis, that is padded to the longest."""
    if len(parts) == 1:
        return parts[0]
    if axis != parts[0].ndim - 1:
        longest = max(part.shape[-1] for part in parts)
        parts = [F.pad(part, (0, longest - part.shape[-1]), value=padding) for part in parts]
    return torch.cat(list(parts), axis)
