"""The kind `jvp`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from gradserve_common.protocol.examples import VECTOR, WITHOUT_LOSS
from gradserve_common.protocol.fields import FreshNoise, Spreading
from gradserve_common.protocol.files import Shards, Tensors
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.kinds.forward import ForwardReturns
from gradserve_common.protocol.returns import NestedTensors


class JvpRequest(Spreading, FreshNoise):
    """The output, and its derivative along `vector`, `input_vector` or both."""

    kind: Literal["jvp"]
    vector: Shards | None = Field(
        None,
        description="Shaped like the parameters: by name, a list in their order, or flat. Stack several on axis 0.",
    )
    input_vector: Tensors | None = Field(None, description="Shaped like the input.")

    @model_validator(mode="after")
    def _has_a_vector(self) -> Self:
        if self.vector is None and self.input_vector is None:
            raise ValueError("give vector for the parameters, input_vector for the input, or both")
        return self

    def ignored_fields(self) -> dict[str, str]:
        return {"params": "with no vector, no parameter moves"} if self.params and self.vector is None else {}


class JvpReturns(ForwardReturns):
    jvp: NestedTensors = Field(description="Nested like `output`.")
    vectors: int = Field(1, description="If several vectors were stacked, how many.")


KIND = Kind(JvpRequest, JvpReturns, example={**WITHOUT_LOSS, "vector": VECTOR}, row_for_each_sample=True)
