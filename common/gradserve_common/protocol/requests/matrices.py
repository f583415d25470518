"""The kinds that are about a curvature matrix."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.files import Shards, Tensors
from gradserve_common.protocol.requests.base import Count, LossRequest, Tolerance, WrtRequest

Matrix = Literal["hessian", "ggn", "fisher", "empirical_fisher"]
FEW_PRODUCTS = AtMost(1_000_000)


class MatrixRequest(LossRequest):
    """The fields of the kinds that are about a curvature matrix."""

    matrix: Matrix = "hessian"

    @model_validator(mode="after")
    def _matrix_applies(self) -> Self:
        if self.matrix in ("ggn", "fisher") and (self.objective is not None or self.loss == "model"):
            raise ValueError(
                f"matrix: {self.matrix} needs the model's output apart from its loss, which an objective or "
                "loss='model' hides. Name a loss, or use matrix='hessian'"
            )
        return self


class HvpRequest(WrtRequest, MatrixRequest):
    """A curvature matrix, times one vector or several."""

    kind: Literal["hvp"]
    vector: Shards | None = None
    input_vector: Tensors | None = None
    damping: float = 0.0

    @model_validator(mode="after")
    def _vectors_apply(self) -> Self:
        if self.wrt == "params" and self.input_vector is not None:
            raise ValueError("input_vector needs wrt='input' or wrt='both'")
        if self.wrt == "input" and self.vector is not None:
            raise ValueError("vector does not apply with wrt='input': give input_vector")
        if self.vector is None and self.input_vector is None:
            raise ValueError(f"{'input_vector' if self.wrt == 'input' else 'vector'} is required")
        return self


class IterativeRequest(MatrixRequest):
    """The fields of the kinds that multiply until a relative residual is below `tol`."""

    tol: Tolerance = 1e-4
    max_products: Annotated[Count, FEW_PRODUCTS] = 1000
    on_unconverged: Literal["raise", "warn"] = "raise"


class EigenRequest(IterativeRequest):
    """The most extreme eigenvalues, and their eigenvectors."""

    kind: Literal["eigen"]
    k: Annotated[Count, AtMost(10_000)] = 1
    which: Literal["largest", "smallest", "magnitude"] = "largest"
    preconditioner: Shards | None = None
    start: Shards | None = None
    eigenvectors: bool = True


class TraceRequest(MatrixRequest):
    """An estimate of the trace, with its standard error."""

    kind: Literal["trace"]
    max_products: Annotated[int, Field(ge=4), FEW_PRODUCTS] = 100


class DiagonalRequest(MatrixRequest):
    """An estimate of the diagonal."""

    kind: Literal["diagonal"]
    max_products: Annotated[int, Field(ge=4), FEW_PRODUCTS] = 100


class DensityRequest(MatrixRequest):
    """An estimate of the density of the eigenvalues."""

    kind: Literal["density"]
    steps: Annotated[Count, AtMost(100_000)] = 64
    probes: Annotated[Count, AtMost(10_000)] = 4


class SolveRequest(IterativeRequest):
    """(M + damping·I)⁻¹ times one vector or several."""

    kind: Literal["solve"]
    vector: Shards
    damping: float = 0.0


class InfluenceRequest(IterativeRequest):
    """For each sample, ∇lossᵢ · (M + damping·I)⁻¹ ∇loss(query)."""

    kind: Literal["influence"]
    query: Tensors
    matrix: Matrix = "ggn"
    damping: float = 0.0
