"""The kind `attribution`."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from gradserve_common.protocol.attribution import Damping, WithFactorsRequest
from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.examples import BATCH, WITH_LOSS
from gradserve_common.protocol.fields import Batch, SampleCount, name_or_function
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.models import Function
from gradserve_common.protocol.returns import ModelReturns, SpreadReturns, Tensor

Measure = Annotated[
    Annotated[Literal["loss", "margin"], Tag("<name>")] | Annotated[Function, Tag("<function>")],
    Discriminator(name_or_function),
]


class AttributionRequest(WithFactorsRequest):
    """How much each training sample helps each query. `data` is the training set, or the result of an `index` job."""

    kind: Literal["attribution"]
    queries: list[Batch] = Field(min_length=1, description="Batches, each of whose samples is one query.")
    method: Literal["ekfac", "dot"] = Field(
        "ekfac", description="`ekfac` approximates the GGN's inverse. `dot` gives the plain products of gradients."
    )
    refine: Annotated[int, Field(ge=0), AtMost(1000)] = Field(
        0, description="Steps of preconditioned CG on the true GGN. Each costs a product for each query."
    )
    damping: Damping | None = Field(
        None,
        description="Adds so much of the identity to the curvature. By default a tenth of its mean eigenvalue, "
        "or with `refine` four times it.",
    )
    measure: Measure = Field(
        "loss", description="What is explained: the loss, the margin, or your own `measure(output, target)`."
    )
    top_k: SampleCount | None = Field(None, description="Keep only each query's so many highest scores, highest first.")
    bottom_k: SampleCount | None = Field(None, description="Keep only the lowest, lowest first.")
    per: Literal["sample", "token", "parameter"] = Field(
        "sample", description="Split each score by token or by parameter, on a last axis that adds up to it."
    )

    @property
    def needs_factors(self) -> bool:
        return self.method == "ekfac"

    def functions(self) -> Iterator[tuple[str, Function]]:
        yield from super().functions()
        if isinstance(self.measure, Function):
            yield "measure", self.measure

    def ignored_fields(self) -> dict[str, str]:
        curvature = {"factors": self.factors, "refine": self.refine, "damping": self.damping}
        given = [name for name, value in curvature.items() if value]
        if self.result_as_data is None:
            return dict.fromkeys(given, "method 'dot' uses no curvature") if self.method == "dot" else {}
        usual = {"method": "ekfac", "per": "sample", "devices": 1, "spread": None}
        given += [name for name, value in usual.items() if getattr(self, name) != value]
        why = (
            "an index gives EKFAC's score of each whole sample, with its own factors and damping. "
            "For anything else, give the samples as data, and the index as factors"
        )
        return dict.fromkeys(given, why)

    @model_validator(mode="after")
    def _keeps_one_end(self) -> Self:
        if self.top_k is not None and self.bottom_k is not None:
            raise ValueError("give top_k or bottom_k, not both")
        if self.refine and self.spread is not None:
            raise ValueError("refine passes over the data at every step, so it cannot be spread. Use devices")
        return self


class AttributionReturns(SpreadReturns, ModelReturns):
    scores: Tensor = Field(
        description="(queries, samples), or (queries, k), with a last axis for `per`. A positive score helps: the "
        "sample lowers the loss or the function, or raises the margin."
    )
    indices: Tensor = Field(None, description="With `top_k` or `bottom_k`: which samples those are.")
    labels: Tensor = Field(
        None,
        description="With `per='token'`: each token's label, or -100. Shaped as one query's `scores`, or with "
        "`indices` as all of them.",
    )
    samples: int = Field(description="How many were scored.")
    damping: float | None = Field(description="As given or chosen, or none with `dot`.")
    approximation: str | None = Field(description="How the scores depart from the exact ones, or none with `dot`.")
    ranking_change: float | None = Field(
        None,
        description="With `refine`: 1 − the rank correlation of the scores before and after the last step, for the "
        "worst query.",
    )


KIND = Kind(
    AttributionRequest,
    AttributionReturns,
    example={**WITH_LOSS, "queries": [BATCH]},
    in_pieces=True,
    row_for_each_sample=True,
    uses_shelf=True,
    curve="scores",
)
