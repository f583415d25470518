"""Takes one sample through `gradient` and `Hessian`, in a plain loss, inside a penalty and under forward mode.

The plain loss f is a random quadratic of the sample's outputs. The other two are the same function of f's slope along
a fixed direction, which one takes in reverse mode and one in forward mode. The differences are of f, and of the slope
that torch's ordinary backward pass gives, or that differences give where that is wrong.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from gradserve_curvature import DataLoss, Hessian, NonFiniteError, NotDifferentiableError, gradient
from tests.sweep.differences import Estimate, along_line
from tests.sweep.samples import Sample

TOLERANCE = 1e-4
STEPS = 1e-3, 3e-5
LONG_STEP = 1e-2  # for differences of differences, whose rounding adds up

# Two pairs of lines through the point, by their shares of the directions u and v.
_DIAGONALS, _AXES = ((1, 1), (1, -1)), ((1, 0), (0, 1))


@dataclass(frozen=True)
class Verdict:
    check: str  # such as "hvp penalty"
    outcome: str  # right, refused, undecided, wrong or raises
    detail: str = ""


class Trial:
    def __init__(self, sample: Sample, seed: int) -> None:
        self._sample, self._generator = sample, torch.Generator().manual_seed(seed)
        self._u, self._v, self._tangent = ([self._noise(x) for x in sample.point] for _ in range(3))
        outputs = self._outputs([x.clone().requires_grad_() for x in sample.point])
        self._kept = [y.isfinite() & y.requires_grad for y in outputs]
        self._scales = [1 + y.detach().where(kept, 0).abs() for y, kept in zip(outputs, self._kept, strict=True)]
        self._weights = [(self._noise(y), self._noise(y)) for y in outputs]
        self.has_derivative = any(kept.any() for kept in self._kept)
        self.is_finite = all(y.isfinite().all() for y in outputs)
        self._line = cache(self._differences)

    def verdicts(self) -> Iterator[Verdict]:
        """A product is taken with the tuned rules and without, as it is on a GPU."""
        for form, loss in {"plain": self._plain, "penalty": self._penalty, "forward": self._forward}.items():
            for order, tuned in ((1, False), (2, True), (2, False)):
                check = f"{'grad' if order == 1 else 'hvp'} {form}"
                try:
                    found = self._by_library(loss, order, tuned)
                except NotDifferentiableError as error:
                    yield Verdict(check, "refused", error.details.get("operation") or error.message)
                except NonFiniteError:
                    yield Verdict(check, "refused", "non-finite")
                except Exception as error:
                    yield Verdict(check, "raises", f"{type(error).__name__}: {error}"[:200])
                else:
                    yield Verdict(check, *self._judged(found, form, order))

    def _by_library(self, loss: Callable[[list[Tensor]], Tensor], order: int, tuned: bool) -> float:
        """⟨∇loss, u⟩, or ⟨u, Hv⟩."""
        model, batch = nn.ParameterList(x.clone() for x in self._sample.point), torch.zeros(1)

        def objective(model: nn.ParameterList, _: Tensor) -> Tensor:
            return loss(list(model))

        if order == 1:
            result = gradient(DataLoss(model, batch, objective=objective))
        else:
            result = Hessian(model, batch, objective=objective, memory_budget=0, tuned=tuned).product(self._v)
        return float(_dot(list(result.params.values()), self._u))

    def _judged(self, found: float, form: str, order: int) -> tuple[str, str]:
        outcome = self._compared(found, "f" if form == "plain" else "slope by torch", order)
        if form != "plain" and outcome[0] == "wrong" and self._torchs_slope_is_wrong():
            return self._compared(found, "slope by differences", order)
        return outcome

    def _torchs_slope_is_wrong(self) -> bool:
        by_torch, by_differences = (
            self._value(of, _AXES[0], STEPS[0]) for of in ("slope by torch", "slope by differences")
        )
        return abs(by_torch - by_differences) > TOLERANCE * (1 + abs(by_differences))

    def _compared(self, found: float, of: str, order: int) -> tuple[str, str]:
        outcome = "undecided", ""
        for step in (LONG_STEP,) if of == "slope by differences" else STEPS:
            plus, minus = (self._line(of, shares, step)[order - 1] for shares in _DIAGONALS)
            expected = 0.5 * (plus + minus) if order == 1 else 0.25 * (plus + -1 * minus)
            allowed = TOLERANCE * (abs(plus.value) + abs(minus.value) + 1e-2)
            if not expected.doubt <= 10 * allowed:
                continue
            if abs(found - expected.value) <= allowed + expected.doubt:
                return "right", ""
            if self._is_continuous(step) and self._is_differentiable(of, order, step, allowed):
                outcome = "wrong", f"{found:.6g} for {expected.value:.6g}"
        return outcome

    def _is_continuous(self, step: float) -> bool:
        """The lines skip the point itself, where a label that is compared with 1, for one, makes f jump."""
        here, (slope, bend) = self._value("f", (0, 0), 0), self._line("f", _AXES[0], step)
        beside = self._value("f", _AXES[0], step) - step * slope.value - step**2 * bend.value / 2
        return abs(beside - here) <= 1e-6 * (1 + abs(here))

    def _is_differentiable(self, of: str, order: int, step: float, allowed: float) -> bool:
        """A median of ties is smooth along every line, but its slopes are those of no linear function."""
        plus, minus, u, v = (self._line(of, shares, step) for shares in (*_DIAGONALS, *_AXES))
        gaps = [plus[0] + -1 * (u[0] + v[0]), minus[0] + v[0] + -1 * u[0]]
        if order == 2:
            gaps.append(plus[1] + minus[1] + -2 * (u[1] + v[1]))
        return all(abs(gap.value) <= allowed + gap.doubt and gap.doubt <= 100 * allowed for gap in gaps)

    def _differences(self, of: str, shares: tuple[int, int], step: float) -> tuple[Estimate, Estimate]:
        return along_line(partial(self._value, of, shares), step)

    def _value(self, of: str, shares: tuple[int, int], distance: float) -> float:
        triples = zip(self._sample.point, self._u, self._v, strict=True)
        point = [(x + distance * (shares[0] * u + shares[1] * v)).requires_grad_() for x, u, v in triples]
        try:
            if of == "slope by differences":
                return _of_slope(along_line(partial(self._along_tangent, point), LONG_STEP)[0].value)
            return float((self._plain(point) if of == "f" else self._penalty(point, create_graph=False)).detach())
        except (RuntimeError, ValueError, IndexError):  # outside its domain, or with outputs of another shape
            return torch.nan

    def _along_tangent(self, point: list[Tensor], distance: float) -> float:
        return float(self._plain([x + distance * t for x, t in zip(point, self._tangent, strict=True)]).detach())

    def _plain(self, point: list[Tensor]) -> Tensor:
        total = torch.zeros((), dtype=torch.float64)
        for y, kept, scale, (a, b) in zip(self._outputs(point), self._kept, self._scales, self._weights, strict=True):
            scaled = y.where(kept, 0) / scale
            total = total + (a * scaled + b * scaled * scaled).sum()
        return total

    def _penalty(self, point: list[Tensor], create_graph: bool = True) -> Tensor:
        gradients = torch.autograd.grad(self._plain(point), point, create_graph=create_graph, materialize_grads=True)
        return _of_slope(_dot([part.to_dense() for part in gradients], self._tangent))

    def _forward(self, point: list[Tensor]) -> Tensor:
        with forward_ad.dual_level():
            value, slope = forward_ad.unpack_dual(self._plain(list(map(forward_ad.make_dual, point, self._tangent))))
        return _of_slope(0 * value if slope is None else slope)

    def _outputs(self, point: list[Tensor]) -> list[Tensor]:
        tensors = [y.to_dense() for y in tree_leaves(self._sample.function(*point)) if isinstance(y, Tensor)]
        reals = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in tensors]
        return [y for y in reals if y.dtype == torch.float64]

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, dtype=torch.float64, generator=self._generator)


def _of_slope(slope):
    return slope + slope * slope / 16


def _dot(a: list[Tensor], b: list[Tensor]) -> Tensor:
    return sum((x * y).sum() for x, y in zip(a, b, strict=True))
