"""The kind `solve`."""

from typing import Literal

from pydantic import Field

from gradserve_common.protocol.examples import VECTOR, WITH_LOSS
from gradserve_common.protocol.fields import IterativeRequest
from gradserve_common.protocol.files import Shards
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import MatrixReturns, TensorsByName


class SolveRequest(IterativeRequest):
    """(`matrix` + `damping`·I)⁻¹ times one vector or several."""

    kind: Literal["solve"]
    vector: Shards = Field(
        description="Shaped like the parameters: by name, a list in their order, or flat. Stack several on axis 0."
    )
    damping: float = Field(0.0, description="Adds so much of the identity to the matrix.")
    start: Shards | None = Field(None, description="A guess at the solution, or one for each vector.")
    preconditioner: Shards | None = Field(
        None,
        description="A positive diagonal like the matrix's, or in the SDK an Adam optimizer. It can save products.",
    )


class SolveReturns(MatrixReturns):
    solution: TensorsByName = Field(description="Shaped like the parameters, and stacked as the vectors are.")
    residual: float = Field(description="Of the solve, relative to its right-hand side.")


KIND = Kind(
    SolveRequest,
    SolveReturns,
    example={**WITH_LOSS, "vector": VECTOR, "matrix": "ggn", "damping": 0.1},
    in_pieces=True,
    as_vector="solution",
)
