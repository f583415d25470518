"""The kind `landscape`."""

from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import LossRequest, Resuming, Spreading
from gradserve_common.protocol.files import Shards
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.models import Checkpoint
from gradserve_common.protocol.returns import ModelReturns, SpreadReturns, Tensor, TensorsByName
from gradserve_common.protocol.roles import Role


def _form(value: object) -> str:
    return "<list>" if isinstance(value, list) else "<vector>" if isinstance(value, dict | Shards) else "<name>"


Directions = Annotated[
    Annotated[Literal["random", "eigen"], Tag("<name>")]
    | Annotated[list[Shards], Field(min_length=1, max_length=2), Tag("<list>")]
    | Annotated[Shards, Tag("<vector>")],
    Discriminator(_form),
    Role.DIRECTIONS,
]
Path = Annotated[list[Checkpoint], Field(min_length=2), AtMost(1000, "Take every other one"), Role.CHECKPOINTS]


class LandscapeRequest(Resuming, Spreading, LossRequest):
    """The loss along a line or over a plane of weights, from forward passes alone."""

    kind: Literal["landscape"]
    directions: Directions = Field(
        "random",
        description="`random`, with each filter as long as the model's own; the Hessian's top `eigen` vectors; or one "
        "or two vectors shaped like the parameters, which are used as given.",
    )
    span: Annotated[float, Field(gt=0, le=1e30)] = Field(1.0, description="How far to go each way, in directions.")
    points: Annotated[int, Field(ge=2), AtMost(1001)] = Field(21, description="On each axis.")
    axes: Annotated[int, Field(ge=1, le=2)] | None = Field(
        None, description="1 for a line. By default a plane, unless the vectors or the path are a line."
    )
    path: Path | None = Field(
        None,
        description="In place of `directions`, checkpoints in order, or their folder. Two lie at −1 and 1 on the line "
        "between them. More are drawn on their principal plane.",
    )
    path_key: str | None = Field(None, description="Which weights, if the checkpoints of `path` have several sets.")
    return_directions: bool = Field(True, description="Whether to return those that the job has made.")

    @model_validator(mode="after")
    def _has_one_plane(self) -> Self:
        if self.path is not None and self.directions != "random":
            raise ValueError("give directions or path, not both")
        if self.path_key is not None and self.path is None:
            raise ValueError("path_key needs a path")
        if self.directions == "eigen" and self.spread is not None:
            raise ValueError(
                "directions='eigen' passes over the data many times, so it cannot be spread. Use devices, or give the "
                "result of an eigen job as directions"
            )
        return self


class LandscapeReturns(SpreadReturns, ModelReturns):
    losses: Tensor = Field(description="With an axis for each direction, which runs from −`span` to `span`.")
    coordinates: Tensor = Field(description="Of the points on each axis.")
    min_loss: float = Field(description="The least of the losses.")
    max_loss: float = Field(description="The greatest that is finite.")
    metrics: TensorsByName = Field(None, description="If an objective returns any: each shaped as `losses`.")
    directions: TensorsByName = Field(None, description="Stacked on a new first axis, unless they were given.")
    eigenvalues: Tensor = Field(None, description="With `eigen`: one for each direction.")
    origin: TensorsByName = Field(None, description="With `path`: the weights at the middle of the grid.")
    path_coordinates: Tensor = Field(None, description="With `path`: (checkpoints, axes), of their projections.")
    path_losses: Tensor = Field(None, description="With `path`: of the checkpoints themselves.")
    explained: Tensor = Field(None, description="With `path`: each axis's share of the checkpoints' variance.")


KIND = Kind(
    LandscapeRequest, LandscapeReturns, example={**WITH_LOSS, "points": 5}, as_vector="directions", curve="max_loss"
)
