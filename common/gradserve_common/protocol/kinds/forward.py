"""The kind `forward`."""

from typing import Literal

from pydantic import Field

from gradserve_common.protocol.examples import WITHOUT_LOSS
from gradserve_common.protocol.fields import FreshNoise, Spreading
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import ModelReturns, NestedTensors, SpreadReturns, TensorsByName


class ForwardRequest(Spreading, FreshNoise):
    """The model's output."""

    kind: Literal["forward"]

    def ignored_fields(self) -> dict[str, str]:
        return {"params": "a forward job takes no derivative"} if self.params else {}


class ForwardReturns(SpreadReturns, ModelReturns):
    output: NestedTensors = Field(description="Nested as the model returns it, with the batches joined on axis 0.")
    buffers: TensorsByName = Field(None, description="In train mode: as a training loop over the batches leaves them.")
    changed_buffers: list[str] = Field([], description="With `buffers`: those that the job changed.")


KIND = Kind(ForwardRequest, ForwardReturns, example=WITHOUT_LOSS, row_for_each_sample=True)
