"""How a kind says what it returns: values, which are JSON in the job's record, and tensors, in its result file."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field


@dataclass(frozen=True)
class InResultFile:
    """Marks tensors. The protocol has no torch, so their type in the SDK is text."""

    sdk_type: str


Tensor = Annotated[Any, InResultFile("Tensor")]
TensorsByName = Annotated[Any, InResultFile("dict[str, Tensor]")]
NestedTensors = Annotated[Any, InResultFile("Any")]


class Returns(BaseModel):
    """A field with a default is one that only some jobs return."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class ModelReturns(Returns):
    """Of a kind that passes over the data."""

    parameters: list[str] = Field(description="The names of the chosen parameters, in order.")
    reports: dict[str, Any] = Field(
        description="Of each `DEQ` and `Reversible` in the model: the worst of the batches."
    )


class SpreadReturns(Returns):
    """Of a kind that takes `spread`."""

    jobs: list[str] = Field([], description="With `spread`: the ids of the jobs that had the batches.")


class LossReturns(ModelReturns):
    """Of a kind that differentiates a loss."""

    loss: float = Field(description="Over all the batches.")
    loss_weight: float | None = Field(description="What the mean divides by, or none for a loss that adds up.")
    metrics: dict[str, float | None] = Field(
        {}, description="If an objective returns any: combined over the batches as the loss is."
    )


class DerivativeReturns(SpreadReturns, LossReturns):
    """Of a kind that differentiates a loss in one pass."""

    loss_parameters: list[str] = Field([], description="Those of `parameters` that the loss holds itself, if any.")
    unreached_parameters: list[str] = Field([], description="Those that the loss does not reach, if any.")


class MatrixReturns(LossReturns):
    """Of a kind that takes many products of a curvature matrix."""

    products: int = Field(description="How many were taken.")
