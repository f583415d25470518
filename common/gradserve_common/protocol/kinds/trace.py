"""The kind `trace`."""

from typing import Annotated, Literal

from pydantic import Field

from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import FEW_PRODUCTS, SpectrumRequest
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import MatrixReturns, NestedTensors


class TraceRequest(SpectrumRequest):
    """An estimate of the trace of `matrix`, with its standard error."""

    kind: Literal["trace"]
    max_products: Annotated[int, Field(ge=4), FEW_PRODUCTS] = Field(
        100, description="The most products to spend, on the whole or on each group."
    )


class TraceReturns(MatrixReturns):
    trace: float = Field(description="The estimate.")
    std_error: float = Field(description="Its standard error.")
    per_parameter: dict[str, float] = Field(description="Each parameter's part of it.")
    per_parameter_std_error: dict[str, float] = Field(description="The standard error of each part.")
    method: Literal["exact", "sketch", "probes"] = Field(
        description="With no error; from a sketch; or, where that did not fit the job's memory, from plain probes."
    )
    groups: NestedTensors = Field(
        None, description="With `groups`: by each one's name, its block's `trace`, `std_error` and so on."
    )


KIND = Kind(
    TraceRequest,
    TraceReturns,
    example={**WITH_LOSS, "max_products": 20},
    in_pieces=True,
    uses_shelf=True,
    curve="trace",
)
