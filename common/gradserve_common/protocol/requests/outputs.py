"""The kinds that are about the model's output, and have no loss."""

from typing import Literal, Self

from pydantic import model_validator

from gradserve_common.protocol.files import Shards, Tensors
from gradserve_common.protocol.requests.base import FreshNoise, ModelRequest


class ForwardRequest(FreshNoise):
    """The model's output."""

    kind: Literal["forward"]

    def ignored_fields(self) -> dict[str, str]:
        return {"params": "a forward job takes no derivative"} if self.params else {}


class JvpRequest(FreshNoise):
    """The output, and its derivative along a vector."""

    kind: Literal["jvp"]
    vector: Shards | None = None
    input_vector: Tensors | None = None

    @model_validator(mode="after")
    def _has_a_vector(self) -> Self:
        if self.vector is None and self.input_vector is None:
            raise ValueError("give vector for the parameters, input_vector for the input, or both")
        return self

    def ignored_fields(self) -> dict[str, str]:
        return {"params": "with no vector, no parameter moves"} if self.params and self.vector is None else {}


class JacobianRequest(ModelRequest):
    """The derivative of each sample's output by its input."""

    kind: Literal["jacobian"]

    def ignored_fields(self) -> dict[str, str]:
        why = "a Jacobian is with respect to the input. For the parameters, use jvp, or grad with per_sample"
        return {"params": why} if self.params else {}
