"""The kind `density`."""

from typing import Annotated, Literal

from pydantic import Field

from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import Count, SpectrumRequest
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import MatrixReturns, NestedTensors, Tensor


class DensityRequest(SpectrumRequest):
    """An estimate of the density of the eigenvalues of `matrix`, from `steps` times `probes` products."""

    kind: Literal["density"]
    steps: Annotated[Count, AtMost(100_000)] = Field(64, description="Of Lanczos, for each probe.")
    probes: Annotated[Count, AtMost(10_000)] = Field(4, description="How many random vectors to start from.")


class DensityReturns(MatrixReturns):
    grid: Tensor = Field(description="Where the density is given.")
    density: Tensor = Field(description="On `grid`, smoothed from `nodes` and `weights`.")
    nodes: Tensor = Field(description="Of the quadrature.")
    weights: Tensor = Field(description="One for each node.")
    groups: NestedTensors = Field(
        None, description="With `groups`: by each one's name, its block's `grid`, `density` and so on."
    )


KIND = Kind(DensityRequest, DensityReturns, example={**WITH_LOSS, "steps": 4, "probes": 2}, in_pieces=True)
