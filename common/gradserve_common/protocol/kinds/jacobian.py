"""The kind `jacobian`."""

from typing import Literal

from pydantic import Field

from gradserve_common.protocol.examples import WITHOUT_LOSS
from gradserve_common.protocol.fields import ModelRequest, Spreading
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import ModelReturns, NestedTensors, SpreadReturns


class JacobianRequest(Spreading, ModelRequest):
    """The derivative of each sample's output with respect to its input, or to the parameters."""

    kind: Literal["jacobian"]
    wrt: Literal["input", "params"] = Field("input", description="What the derivative is with respect to.")

    def ignored_fields(self) -> dict[str, str]:
        why = "this Jacobian is with respect to the input. For the parameters, give wrt='params'"
        return {"params": why} if self.params and self.wrt == "input" else {}


class JacobianReturns(SpreadReturns, ModelReturns):
    jacobian: NestedTensors = Field(
        description="Of shape (samples, *output, *input), or by name of (samples, *output, *parameter)."
    )


KIND = Kind(JacobianRequest, JacobianReturns, example=WITHOUT_LOSS, row_for_each_sample=True, curve="jacobian")
