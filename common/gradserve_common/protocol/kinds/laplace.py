"""The kind `laplace`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gradserve_common.protocol.attribution import SamplesRequest
from gradserve_common.protocol.examples import BATCH, WITH_LOSS
from gradserve_common.protocol.fields import Batch
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import ModelReturns, SpreadReturns, Tensor

Positive = Annotated[float, Field(gt=0)]
LIKELIHOODS = ("cross_entropy", "causal_lm", "nll", "bce_with_logits", "mse")


class LaplaceRequest(SamplesRequest):
    """A Gaussian over the weights: the marginal likelihood, the best prior, and predictions with their variance."""

    kind: Literal["laplace"]
    structure: Literal["ekfac", "diagonal", "full"] = Field("ekfac", description="The form of the GGN.")
    prior_precision: Positive | None = Field(
        None, description="Of the prior N(0, I / precision). By default the one that maximises the marginal likelihood."
    )
    noise: Positive | None = Field(None, description="With `mse`: the targets' standard deviation. By default 1.")
    inputs: Annotated[list[Batch], Field(min_length=1)] | None = Field(None, description="Batches to predict for.")

    @property
    def needs_factors(self) -> bool:
        return False  # `_is_a_likelihood` asks for more, in its own words

    @model_validator(mode="after")
    def _is_a_likelihood(self) -> Self:
        if self.objective is not None or (isinstance(self.loss, str) and self.loss not in LIKELIHOODS):
            raise ValueError(f"a Laplace approximation needs a likelihood as its loss: one of {', '.join(LIKELIHOODS)}")
        if self.noise is not None and isinstance(self.loss, str) and self.loss != "mse":
            raise ValueError("noise applies only to the loss mse")
        return self


class LaplaceReturns(SpreadReturns, ModelReturns):
    log_marginal_likelihood: float = Field(description="Of all the data. Higher is better.")
    prior_precision: float = Field(description="As given, or the best.")
    mean: Tensor = Field(None, description="With `inputs`: the model's output, with the batches joined on axis 0.")
    variance: Tensor = Field(None, description="With `inputs`: of each output, shaped as `mean`, without the noise.")
    probabilities: Tensor = Field(None, description="With `inputs`, of each class, by the probit approximation.")
    log_likelihood: float = Field(description="At the model's weights, summed over the data.")
    noise: float | None = Field(description="As given, or 1; none for a loss of labels.")
    effective_parameters: float = Field(description="How many directions the data decide more than the prior does.")
    samples: int = Field(description="How many it was fitted on.")
    loss: float = Field(description="The mean over those.")
    approximation: str | None = Field(description="How the curvature departs from the GGN, or none with `full`.")


KIND = Kind(
    LaplaceRequest,
    LaplaceReturns,
    example={**WITH_LOSS, "inputs": [{"inline": {"input": BATCH["inline"]["input"]}}]},
    in_pieces=True,
    row_for_each_sample=True,
    uses_shelf=True,
    without_targets=("inputs",),
    curve="log_marginal_likelihood",
)
