"""Jv for one batch: from the derivative of its backward pass or, where autograd cannot follow that, entry by entry."""

import math

import torch
from torch import Tensor, nn

from gradserve_curvature._autograd.graphs import repeatable_vjp
from gradserve_curvature._errors import NotDifferentiableError
from gradserve_curvature._linear.jacobian import Jacobian, noise_like
from gradserve_curvature._linear.product import Parts
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.sums import widened

MAX_ENTRIES = 1024  # of the outputs, where each costs a backward pass
MAX_ROUNDING = 0.05  # in half precision, more would hide any fault


class Transpose:
    """Of the backward pass from `outputs` to `step.variables`. `pulled` is Jᵀu, for a random u."""

    def __init__(
        self, outputs: list[Tensor], step: Step, model: nn.Module, audit: FunctionAudit, tolerance: float
    ) -> None:
        self._outputs, self._step, self._model, self._tolerance = outputs, step, model, tolerance
        self._u = noise_like(outputs)
        self._eps = max((torch.finfo(tensor.dtype).eps for tensor in (*outputs, *step.variables)), default=0.0)
        self._jacobian: Jacobian | None = None
        audit.check_inner(step)  # going by entries would not mend that
        try:
            self._jacobian = Jacobian(outputs, step, audit, self._u)
            self.pulled = self._jacobian.pulled
        except NotDifferentiableError as error:
            self._go_by_entries(error)

    def __call__(self, vector: Parts) -> list[Tensor | None]:
        if self._jacobian is not None:
            try:
                return self._checked(self._jacobian.jvp(vector), vector)
            except NotDifferentiableError as error:
                self._go_by_entries(error)
        return self._checked([self._by_entries(at, vector) for at in range(len(self._outputs))], vector)

    def _go_by_entries(self, reason: NotDifferentiableError) -> None:
        if sum(y.numel() for y in self._outputs) > MAX_ENTRIES or any(y.is_complex() for y in self._outputs):
            hint = f"{reason.hint} Or send batches whose outputs have at most {MAX_ENTRIES} real entries."
            message = f"A Jacobian-vector product differentiates the backward pass. {reason.message}"
            raise NotDifferentiableError(message, hint, **reason.details) from reason
        self._jacobian = None
        self._vjp = repeatable_vjp(self._step.loss, self._outputs, self._step.variables, self._model)
        self.pulled = self._vjp(self._u)

    def _by_entries(self, at: int, vector: Parts) -> Tensor:
        """(Jv)ᵢ = ⟨Jᵀeᵢ, v⟩."""
        output = self._outputs[at]
        tangent = output.new_zeros(output.numel())
        for entry in range(len(tangent)):
            unit = torch.zeros_like(tangent)
            unit[entry] = 1
            row = self._vjp([unit.view(output.shape) if other is output else None for other in self._outputs])
            tangent[entry] = _total(_terms(row, vector))
        return tangent.view(output.shape)

    def _checked(self, tangents: list[Tensor | None], vector: Parts) -> list[Tensor | None]:
        """⟨u, Jv⟩ = ⟨Jᵀu, v⟩. For a random u, the two differ by about the norm of the error in Jv."""
        left, right = _terms(self._u, tangents), _terms(self.pulled, vector)
        gap, size = abs(_total(left) - _total(right)), max(_norm(left), _norm(right))
        if gap > max(self._tolerance, 32 * self._eps) * size and gap > self._rounding(vector):
            raise NotDifferentiableError(
                f"The product is off by about {gap / size:.0%}: the model's backward pass is not linear in the "
                "gradient, or leaves autograd.",
                "Look for a hook or a custom backward that clips, rounds or detaches the gradient.",
                error=gap / size,
            )
        return tangents

    def _rounding(self, vector: Parts) -> float:
        """Generously, what is left where the true product is zero, as for a bias before BatchNorm."""
        size = _norm(self._outputs) * _norm(vector) / (_norm(self._step.variables) or 1e-3)
        return min(1000 * self._eps, MAX_ROUNDING) * size


def _terms(a: Parts, b: Parts) -> list[Tensor]:
    pairs = ((x.detach(), y.detach()) for x, y in zip(a, b, strict=True) if x is not None and y is not None)
    return [(widened(x).conj() * y).real for x, y in pairs]


def _total(terms: list[Tensor]) -> float:
    return sum(float(term.sum()) for term in terms)


def _norm(tensors: Parts) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor.detach())) for tensor in tensors if tensor is not None))
