"""The kind `eigen`."""

from typing import Annotated, Literal

from pydantic import Field

from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import Count, IterativeRequest, SpectrumRequest
from gradserve_common.protocol.files import Shards
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import MatrixReturns, NestedTensors, Tensor, TensorsByName


class EigenRequest(IterativeRequest, SpectrumRequest):
    """The `k` most extreme eigenvalues of `matrix`, with their eigenvectors."""

    kind: Literal["eigen"]
    k: Annotated[Count, AtMost(10_000)] = Field(1, description="How many eigenvalues.")
    which: Literal["largest", "smallest", "magnitude"] = Field("largest", description="Which end of the spectrum.")
    start: Shards | None = Field(None, description="The first Lanczos vector, shaped like the parameters.")
    eigenvectors: bool = Field(True, description="Whether to return them.")


class EigenReturns(MatrixReturns):
    eigenvalues: Tensor = Field(description="The most extreme first. The record has them too.")
    residuals: Tensor = Field(description="One for each eigenvalue. The record has them too.")
    eigenvectors: TensorsByName = Field(None, description="Stacked on a new first axis, if they were asked for.")
    groups: NestedTensors = Field(
        None, description="With `groups`: by each one's name, its block's `eigenvalues` and so on."
    )


KIND = Kind(
    EigenRequest,
    EigenReturns,
    example={**WITH_LOSS, "k": 2},
    in_pieces=True,
    uses_shelf=True,
    as_vector="eigenvectors",
    curve="eigenvalues",
)
