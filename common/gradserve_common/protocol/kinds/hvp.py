"""The kind `hvp`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from gradserve_common.protocol.examples import VECTOR, WITH_LOSS
from gradserve_common.protocol.fields import MatrixRequest, Spreading, WrtRequest
from gradserve_common.protocol.files import Shards, Tensors
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import DerivativeReturns, NestedTensors, TensorsByName


class HvpRequest(Spreading, WrtRequest, MatrixRequest):
    """The Hessian of the loss, or another `matrix`, times one vector or several."""

    kind: Literal["hvp"]
    vector: Shards | None = Field(
        None,
        description="Shaped like the parameters: by name, a list in their order, or flat. Stack several on axis 0.",
    )
    input_vector: Tensors | None = Field(None, description="Shaped like the input.")
    damping: float = Field(0.0, description="Adds so much of the identity to the matrix.")

    @model_validator(mode="after")
    def _vectors_apply(self) -> Self:
        if self.wrt == "params" and self.input_vector is not None:
            raise ValueError("input_vector needs wrt='input' or wrt='both'")
        if self.wrt == "input" and self.vector is not None:
            raise ValueError("vector does not apply with wrt='input': give input_vector")
        if self.vector is None and self.input_vector is None:
            raise ValueError(f"{'input_vector' if self.wrt == 'input' else 'vector'} is required")
        return self


class HvpReturns(DerivativeReturns):
    hvp: TensorsByName = Field(None, description="The part for each parameter, unless `wrt` is `input`.")
    input_hvp: NestedTensors = Field(None, description="Nested like the input, unless `wrt` is `params`.")
    vectors: int = Field(1, description="If several vectors were stacked, how many.")


KIND = Kind(
    HvpRequest,
    HvpReturns,
    example={**WITH_LOSS, "vector": VECTOR},
    in_pieces=True,
    as_vector="hvp",
)
