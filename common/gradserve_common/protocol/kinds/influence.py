"""The kind `influence`."""

from typing import Literal

from pydantic import Field

from gradserve_common.protocol.examples import BATCH, WITH_LOSS
from gradserve_common.protocol.fields import Batch, IterativeRequest, Matrix
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import MatrixReturns, Tensor


class InfluenceRequest(IterativeRequest):
    """For each sample, ∇lossᵢ · (`matrix` + `damping`·I)⁻¹ ∇loss(`query`)."""

    kind: Literal["influence"]
    query: Batch = Field(description="The one batch whose loss the samples influence.")
    matrix: Matrix = Field("ggn", description="Which curvature matrix of the loss.")
    damping: float | None = Field(
        None, description="Adds so much of the identity to the matrix. By default four times its mean eigenvalue."
    )


class InfluenceReturns(MatrixReturns):
    scores: Tensor = Field(description="One for each sample, in order.")
    damping: float = Field(description="As given or chosen.")
    residual: float = Field(description="Of the solve, relative to its right-hand side.")


KIND = Kind(
    InfluenceRequest,
    InfluenceReturns,
    example={**WITH_LOSS, "query": BATCH, "damping": 0.1},
    in_pieces=True,
    row_for_each_sample=True,
)
