"""The kind `grad`."""

from typing import Literal

from pydantic import Field

from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import FreshNoise, Resuming, Spreading, WrtRequest
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import DerivativeReturns, NestedTensors, Tensor, TensorsByName


class GradRequest(Resuming, Spreading, WrtRequest, FreshNoise):
    """The gradient of the loss over the data."""

    kind: Literal["grad"]
    per_sample: bool = Field(False, description="Stack on a new first axis the gradient of each sample's own loss.")


class GradReturns(DerivativeReturns):
    grad: TensorsByName = Field(None, description="With respect to each parameter, unless `wrt` is `input`.")
    input_grad: NestedTensors = Field(None, description="Nested like the input, unless `wrt` is `params`.")
    losses: Tensor = Field(None, description="With `per_sample`: each sample's own loss.")
    buffers: TensorsByName = Field(None, description="In train mode: as a training loop over the batches leaves them.")
    changed_buffers: list[str] = Field([], description="With `buffers`: those that the job changed.")


KIND = Kind(GradRequest, GradReturns, example=WITH_LOSS, in_pieces=True, as_vector="grad")
