"""Finds a cut of a batch that cannot change the answer, by running a few samples together and apart."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from gradserve_curvature._data.cuts import Cut, may_be_one_sample, possible_cuts
from gradserve_curvature._errors import CurvatureError, NotDifferentiableError, UnsplittableError
from gradserve_curvature._tensors.out_of_memory import is_machines_fault
from gradserve_curvature._tensors.sums import norm_of, widened
from gradserve_curvature._tensors.trees import Tree

MOST_CUTS, MOST_SAMPLES = 24, 3
# Rounding may put one unit on the other side of ReLU's kink. That moves a derivative a little, and not the loss.
KINK, KINK_RETRIES = 0.05, 3
MIXES = (
    "samples give another answer together than apart, so the model or the loss mixes them, depends on their number, "
    "or does not have them on axis 0"
)


@dataclass(frozen=True)
class Share:
    """What some samples add to the answer: `scale` times each of the derivatives, and `loss` as it is."""

    loss: float
    weight: float
    scale: float
    summed: list[Tensor | None]  # derivatives that add up over pieces
    joined: list[Tensor | None]  # those that have rows for each sample
    outputs: list[Tensor]
    axis: int  # of the samples, in `joined`


@dataclass(frozen=True)
class Tolerance:
    loss: float
    derivative: float
    eps: float

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype | None]) -> "Tolerance":
        eps = max((torch.finfo(dtype).eps for dtype in dtypes if dtype and dtype.is_floating_point), default=2.0**-23)
        return cls(2 * eps, 6 * eps, eps / 8) if eps > 1e-4 else cls(max(100 * eps, 1e-12), max(1000 * eps, 1e-10), eps)

    def same_loss(self, first: Sequence[tuple[float, float]], second: Sequence[tuple[float, float]]) -> bool:
        """Whether two lists of (loss, weight) have the same sums."""
        (loss, weight), (other_loss, other_weight) = (map(sum, zip(*share, strict=True)) for share in (first, second))
        size = max(sum(abs(term) for term, _ in terms) for terms in (first, second))
        slack = self.loss * size + 4 * self.eps * weight  # a loss near 0 is a difference of numbers near 1
        return math.isclose(weight, other_weight, rel_tol=1e-9) and abs(loss - other_loss) <= slack


Run = Callable[[Cut, range], Share]


def find_cut(sent: Tree, pieces: int, run: Run, tolerance: Callable[[], Tolerance]) -> Cut | None:
    """None for a batch that seems to be one sample after all, beside longer tensors that have no samples.

    The `tolerance` is asked for after a run, which shows what the model computes in.
    """
    reasons = []
    for cut in islice(possible_cuts(sent), MOST_CUTS):
        try:
            if _holds(cut, pieces, run, tolerance):
                return cut
            reasons.append(MIXES)
        except Exception as error:
            if not may_come_from_cutting(error):
                raise
            said = str(error).partition("\n")[0][:300].rstrip(".")
            reasons.append(f"a part of a batch does not run on its own ({type(error).__name__}: {said})")
    if may_be_one_sample(sent):
        return None
    raise UnsplittableError(MIXES if MIXES in reasons or not reasons else reasons[0])


def _holds(cut: Cut, pieces: int, run: Run, tolerance: Callable[[], Tolerance]) -> bool:
    size = max(2, min(MOST_SAMPLES, cut.samples // pieces))
    step, kinks = cut.samples // size, 0
    for first in range(cut.samples - (size - 1) * step):
        chosen = range(first, first + size * step, step)
        error = _disagreement(cut, chosen, run, tolerance)
        if error is None:
            continue
        if error <= tolerance().derivative:
            return True
        kinks += 1
        if not error <= KINK or kinks > KINK_RETRIES:
            return False
    return not kinks


def _disagreement(cut: Cut, chosen: range, run: Run, tolerance: Callable[[], Tolerance]) -> float | None:
    """The worst relative difference of a derivative. None if these samples add nothing, and so prove nothing."""
    residuals, losses = _Residuals(), []
    together = residuals.start(run(cut, chosen))
    for sample in chosen:
        losses.append(residuals.subtract(run(cut, range(sample, sample + 1))))
    if not tolerance().same_loss([together], losses):
        return math.inf
    return residuals.worst() if together[0] or residuals.has_derivatives() else None


class _Residuals:
    """Together, less each sample apart. It holds one copy of the derivatives, which may be as large as the model."""

    def __init__(self) -> None:
        self._left: dict[tuple[str, int], Tensor] = {}
        self._sizes: dict[tuple[str, int], float] = {}
        self._rows: dict[tuple[str, int], int] = {}
        self._fits = True

    def start(self, share: Share) -> tuple[float, float]:
        for key, tensor, scale, axis in _parts(share):
            self._left[key], self._sizes[key] = widened(tensor.detach()) * scale, 0.0
            if axis is not None:
                self._rows[key] = 0
        return share.loss, share.weight

    def subtract(self, share: Share) -> tuple[float, float]:
        for key, tensor, scale, axis in _parts(share):
            left = self._left.get(key)
            if left is not None and axis is not None and min(left.ndim, tensor.ndim) > axis:
                start = self._rows[key]
                self._rows[key] += tensor.shape[axis]
                left = left[(slice(None),) * axis + (slice(start, self._rows[key]),)]
            if left is None or left.shape != tensor.shape:
                self._fits &= left is None and not tensor.any()
                continue
            left.sub_(tensor.detach(), alpha=scale)
            self._sizes[key] += scale * norm_of(tensor)
        return share.loss, share.weight

    def has_derivatives(self) -> bool:
        return any(self._sizes[key] or norm_of(left) for key, left in self._left.items() if key[0] != "output")

    def worst(self) -> float:
        # A derivative that is 0 in theory, as by the bias of attention's keys, is all rounding.
        floor = 0.01 * math.hypot(*(size for key, size in self._sizes.items() if key[0] != "output")) + 1e-300
        errors = [norm_of(left) / (self._sizes[key] + floor) for key, left in self._left.items()]
        return max(errors, default=0.0) if self._fits and not any(map(math.isnan, errors)) else math.inf


def _parts(share: Share) -> Iterable[tuple[tuple[str, int], Tensor, float, int | None]]:
    outputs = [y if y.is_floating_point() or y.is_complex() else y.double() for y in share.outputs]
    for kind, tensors, scale, axis in (
        ("summed", share.summed, share.scale, None),
        ("joined", share.joined, share.scale, share.axis),
        ("output", outputs, 1.0, 0),
    ):
        yield from (((kind, at), tensor, scale, axis) for at, tensor in enumerate(tensors) if tensor is not None)


def may_come_from_cutting(error: Exception) -> bool:
    """Any other error is one that the whole batch has too, or a lack of memory."""
    if isinstance(error, UnsplittableError | NotDifferentiableError):
        return False
    if isinstance(error, CurvatureError):
        return not (error.details.keys() & {"label", "key", "parameter"} or error.details.get("expected") == "floats")
    return not is_machines_fault(error)
