"""The kind `diagonal`."""

from typing import Annotated, Literal

from pydantic import Field

from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import FEW_PRODUCTS, MatrixRequest
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import MatrixReturns, TensorsByName


class DiagonalRequest(MatrixRequest):
    """The diagonal of `matrix`. That of the GGN is exact if a sample has at most `max_products` outputs."""

    kind: Literal["diagonal"]
    max_products: Annotated[int, Field(ge=4), FEW_PRODUCTS] = Field(100, description="The most products to spend.")


class DiagonalReturns(MatrixReturns):
    diagonal: TensorsByName = Field(description="Shaped like the parameters.")
    method: Literal["exact", "sketch", "probes"] = Field(
        description="With no error; estimated from a sketch; or estimated from plain probes."
    )


KIND = Kind(
    DiagonalRequest,
    DiagonalReturns,
    example={**WITH_LOSS, "max_products": 20},
    in_pieces=True,
    uses_shelf=True,
    as_vector="diagonal",
)
