"""A matrix on complex parameters, as the real symmetric matrix that it is.

The loss is real, so a product is linear over the reals only. Each complex entry is two coordinates:
its real part, and then its imaginary part.
"""

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import SymmetricOperator
from gradserve_curvature._tensors.trees import Tree


def real_form(op: SymmetricOperator) -> SymmetricOperator:
    return RealForm(op) if op.dtype.is_complex else op


class RealForm:
    def __init__(self, op: SymmetricOperator) -> None:
        self._op, self.dtype, self.device = op, op.dtype.to_real(), op.device
        self.parameters = {name: _as_pairs(parameter.detach()) for name, parameter in op.parameters.items()}
        self.size = sum(parameter.numel() for parameter in self.parameters.values())

    def apply(self, rows: Tensor, /) -> Tensor:
        return self.flatten(self._op.apply(self._op.flatten(self.unflatten(rows))))

    def flatten(self, vector: Tree, /) -> Tensor:
        flat = self._op.flatten(vector)
        pairs = zip(self._op.unflatten(flat).values(), self.parameters.values(), strict=True)
        return torch.cat([_as_pairs(part).reshape(*flat.shape[:-1], like.numel()) for part, like in pairs], -1)

    def unflatten(self, flat: Tensor, /) -> dict[str, Tensor]:
        parts = flat.split([parameter.numel() for parameter in self.parameters.values()], -1)
        named = {}
        for (name, like), part in zip(self.parameters.items(), parts, strict=True):
            shaped = part.reshape((*flat.shape[:-1], *like.shape))
            named[name] = torch.complex(*shaped.unbind(-1)) if self._op.parameters[name].is_complex() else shaped
        return named


def for_both_parts(op: SymmetricOperator, scales: Tree) -> Tree:
    """A complex parameter's scales, where they are real numbers, hold for its imaginary parts too."""
    if not op.dtype.is_complex:
        return scales
    parts = op.unflatten(op.flatten(scales))
    return {name: z * (1 + 1j) if z.is_complex() and not z.imag.any() else z for name, z in parts.items()}


def _as_pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
