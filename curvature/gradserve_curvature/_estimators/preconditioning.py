"""P^-½·M·P^-½ for a positive diagonal P. It has the eigenvalues of P⁻¹M, and is symmetric."""

from torch import Tensor

from gradserve_curvature._errors import DataError, listed
from gradserve_curvature._estimators.products import SymmetricOperator, one_vector
from gradserve_curvature._estimators.real_form import for_both_parts, real_form
from gradserve_curvature._tensors.trees import Tree


def inverse_root(matrix: SymmetricOperator, preconditioner: Tree) -> Tensor:
    """The diagonal of P^-½, as a flat vector of the matrix's real form."""
    real = real_form(matrix)
    flat = one_vector(real, "preconditioner", for_both_parts(matrix, preconditioner))
    if count := int((flat <= 0).sum()):
        names = [name for name, part in real.unflatten((flat <= 0).to(flat)).items() if part.any()]
        raise DataError(
            f"The preconditioner is zero or negative in {count} entries, in {listed(names)}.",
            "Make every entry positive, as Adam does by adding its eps.",
            names=names[:100],
            count=count,
        )
    return flat.rsqrt()


def preconditioned(matrix: SymmetricOperator, preconditioner: Tree) -> SymmetricOperator:
    """In its real form."""
    real = real_form(matrix)
    return real if preconditioner is None else _Scaled(real, inverse_root(matrix, preconditioner))


class _Scaled:
    def __init__(self, op: SymmetricOperator, scaling: Tensor) -> None:
        self._op, self._scaling = op, scaling
        self.size, self.dtype, self.device, self.parameters = op.size, op.dtype, op.device, op.parameters

    def apply(self, rows: Tensor, /) -> Tensor:
        return self._op.apply(rows * self._scaling) * self._scaling

    def flatten(self, vector: Tree, /) -> Tensor:
        return self._op.flatten(vector)

    def unflatten(self, flat: Tensor, /) -> dict[str, Tensor]:
        return self._op.unflatten(flat)
