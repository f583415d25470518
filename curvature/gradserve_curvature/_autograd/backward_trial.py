"""Compares autograd's derivative of one custom backward with its finite differences.

A backward is a function B(x, g) of the inputs and of the incoming gradient. A second derivative needs autograd to
see how it depends on both. It need not be the forward's true gradient: a straight-through estimator passes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._autograd.graphs import differentiate
from gradserve_curvature._errors import CurvatureError
from gradserve_curvature._tensors.out_of_memory import is_out_of_memory
from gradserve_curvature._tensors.trees import leaves

Call = list[Any]  # the arguments of `apply`

TOLERANCE = 0.01  # of the derivative's norm, beyond what the differences themselves are unsure of


class Untried(Exception):
    """The Function cannot be run apart from its model."""


def find_fault(function: Any, call: Call, only_linear: bool = False) -> str | None:
    """What autograd misses of the backward, if anything."""
    failure: Exception | None = None
    for dtype in (torch.float64, None):  # a kernel may know only the dtype that it was given
        try:
            return _Trial(function, call, dtype).fault(only_linear)
        except Exception as error:
            if isinstance(error, CurvatureError) or is_out_of_memory(error):
                raise
            failure = error
    raise Untried(f"on its own it raises {failure!r}")


class _Trial:
    def __init__(self, function: Any, call: Call, dtype: torch.dtype | None) -> None:
        self.function, self.generator = function, torch.Generator().manual_seed(0)
        self.call = [
            arg.detach().to(dtype) if dtype and isinstance(arg, Tensor) and arg.is_floating_point() else arg
            for arg in call
        ]
        self.varied = [at for at, arg in enumerate(call) if isinstance(arg, Tensor) and arg.requires_grad]
        self.cotangents: list[Tensor] = []

    def fault(self, only_linear: bool) -> str | None:
        if not self.varied:
            return None
        x = [self.call[at].detach().requires_grad_() for at in self.varied]
        results = self._backward(x)
        for result in results:
            if result.any() and all(
                gradient is None for gradient in differentiate([result.sum()], self.cotangents, retain_graph=True)
            ):
                return "its backward is marked once_differentiable, or leaves autograd, as .detach() and NumPy do"
        # If autograd sees all of a backward that is linear in g, then ∂B/∂g·g = B.
        if _differ(_directional_derivative(results, self.cotangents, [w.detach() for w in self.cotangents]), results):
            if not _differ([gradient / 2 for gradient in self._backward(x, scale=2)], results):
                return "part of its backward leaves autograd, as .detach() and NumPy do"
            if only_linear:
                return "its backward is not linear in the incoming gradient"
        if only_linear:
            return None
        # Steps in proportion to each entry keep its sign, and so stay inside the domain of log or sqrt.
        direction = [self._noise(tensor) * torch.where(tensor == 0, 1e-2, tensor.detach().abs()) for tensor in x]
        seen = _directional_derivative(results, x, direction)
        precision = max(torch.finfo(tensor.dtype).eps for tensor in x)
        h = max(1e-4, precision ** (1 / 3))
        at = {
            k: [
                gradient.detach()
                for gradient in self._backward(
                    [(a.detach() + k * h * u).requires_grad_() for a, u in zip(x, direction, strict=True)]
                )
            ]
            for k in (-2, -1, 1, 2)
        }
        for i, (result, derivative) in enumerate(zip(results, seen, strict=True)):
            here = result.detach()
            near, far = (at[1][i] - at[-1][i]) / (2 * h), (at[2][i] - at[-2][i]) / (4 * h)
            # Across a kink, such as ReLU's, the differences disagree among themselves by as much as they are off.
            unsure = (at[1][i] - 2 * here + at[-1][i]).abs() / h + 4 * (near - far).abs()
            unsure += 16 * precision * here.abs().nan_to_num(0, 0, 0).mean() / h + 16 * precision * here.abs() / h
            excess = ((near - derivative).abs() - unsure).nan_to_num(0, 0, 0).clamp(min=0)
            size = torch.maximum(derivative.abs(), near.abs() - unsure).nan_to_num(0, 0, 0).norm()
            if excess.norm() > TOLERANCE * size:
                return (
                    f"autograd's derivative of its backward is off by {float(excess.norm() / size):.0%}, as when the "
                    "backward reads a detached tensor, or one that was computed inside forward"
                )
        return None

    def _backward(self, x: Sequence[Tensor], scale: int = 1) -> list[Tensor]:
        arguments = [arg.clone() if isinstance(arg, Tensor) else arg for arg in self.call]  # it may work in place
        for at, value in zip(self.varied, x, strict=True):
            arguments[at] = value.clone()
        device = x[0].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # and draw the same numbers each time
            outputs = [output for _, output in leaves(self.function.apply(*arguments)) if output.requires_grad]
            self.cotangents = self.cotangents or [self._noise(output).requires_grad_() for output in outputs]
            results = differentiate(outputs, x, [cotangent * scale for cotangent in self.cotangents], create_graph=True)
        return [torch.zeros_like(a) if g is None else g for g, a in zip(results, x, strict=True)]

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator).to(like.device, like.dtype)


def _differ(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    def norm(tensor: Tensor) -> float:
        return float(tensor.detach().nan_to_num(0, 0, 0).norm())

    pairs = zip(found, expected, strict=True)
    return any(norm(a - b) > max(TOLERANCE, 4 * torch.finfo(b.dtype).eps) * norm(b) for a, b in pairs)


def _directional_derivative(y: Sequence[Tensor], x: Sequence[Tensor], direction: Sequence[Tensor]) -> list[Tensor]:
    """Ju as autograd sees it, by reverse mode twice: Jᵀw is linear in w, and the gradient of ⟨Jᵀw, u⟩ by w is Ju."""
    w = [torch.zeros_like(tensor, requires_grad=True) for tensor in y]
    pulled = differentiate([sum((a * b).sum() for a, b in zip(y, w, strict=True))], x, create_graph=True)  # type: ignore[list-item]
    products = [(g * u).sum() for g, u in zip(pulled, direction, strict=True) if g is not None and g.requires_grad]
    return [
        torch.zeros_like(a) if gradient is None else gradient
        for gradient, a in zip(differentiate(products, w), y, strict=True)
    ]
