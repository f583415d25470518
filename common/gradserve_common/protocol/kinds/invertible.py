"""The kind `invertible`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import FreshNoise, LossRequest, Spreading, Tolerance
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.kinds.grad import GradReturns
from gradserve_common.protocol.returns import NestedTensors

SCALE = """import torch

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor([2.0, 0.5]))

    def forward(self, x):
        return x * self.factor

    def inverse(self, y):
        return y / self.factor
"""


class InvertibleRequest(Spreading, LossRequest, FreshNoise):
    """The gradient through a model that has an inverse, with its activations rebuilt instead of stored."""

    kind: Literal["invertible"]
    exact: bool | None = Field(None, description="Rebuild the activations bit for bit, as `Reversible` does with it.")
    tol: Tolerance | None = Field(None, description="The largest relative error of a rebuilt activation.")
    direction: Literal["forward", "inverse"] = Field("forward", description="Which way to run the model.")

    @model_validator(mode="after")
    def _direction_applies(self) -> Self:
        if self.objective is not None and self.direction != "forward":
            raise ValueError("direction does not apply with an objective, which calls model.inverse itself")
        return self


class InvertibleReturns(GradReturns):
    output: NestedTensors = Field(None, description="The model's, with the batches joined on axis 0.")
    reconstruction_error: float | None = Field(description="That of the rebuilt input.")


KIND = Kind(
    InvertibleRequest,
    InvertibleReturns,
    example={**WITH_LOSS, "model": {"format": "source", "source": {"inline": SCALE}, "factory": "Scale"}},
    in_pieces=True,
    row_for_each_sample=True,
)
