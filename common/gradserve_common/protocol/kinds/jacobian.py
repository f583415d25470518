"""The kind `jacobian`."""

from typing import Literal

from pydantic import Field

from gradserve_common.protocol.examples import WITHOUT_LOSS
from gradserve_common.protocol.fields import ModelRequest, Spreading
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import ModelReturns, NestedTensors, SpreadReturns


class JacobianRequest(Spreading, ModelRequest):
    """The derivative of each sample's output with respect to its input."""

    kind: Literal["jacobian"]

    def ignored_fields(self) -> dict[str, str]:
        why = "a Jacobian is with respect to the input. For the parameters, use jvp, or grad with per_sample"
        return {"params": why} if self.params else {}


class JacobianReturns(SpreadReturns, ModelReturns):
    jacobian: NestedTensors = Field(description="Of shape (samples, *output, *input).")


KIND = Kind(JacobianRequest, JacobianReturns, example=WITHOUT_LOSS, row_for_each_sample=True)
