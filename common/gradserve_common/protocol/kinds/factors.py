"""The kind `factors`."""

from typing import Literal

from pydantic import Field

from gradserve_common.protocol.attribution import SamplesRequest
from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import SampleCount
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import ModelReturns, NestedTensors, SpreadReturns


class FactorsRequest(SamplesRequest):
    """Fits EKFAC, an approximation of the GGN with a block for each layer, for later jobs to use."""

    kind: Literal["factors"]
    max_samples: SampleCount | None = Field(None, description="Fit on only so many, drawn from all over the data.")


class FactorsReturns(SpreadReturns, ModelReturns):
    factors: NestedTensors = Field(description="What `gradserve_curvature.Factors.from_state_dict` takes.")
    samples: int = Field(description="How many they were fitted on.")
    loss: float = Field(description="Over those samples.")
    mean_eigenvalue: float = Field(description="Of the curvature. A damping is large or small beside this.")


KIND = Kind(FactorsRequest, FactorsReturns, example=WITH_LOSS, in_pieces=True, stays_on_service=True, uses_shelf=True)
