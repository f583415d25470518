"""What the kinds that rest on EKFAC's factors share."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from gradserve_common.protocol.fields import LossRequest, Resuming, Spreading
from gradserve_common.protocol.files import Stored

Damping = Annotated[float, Field(gt=0)]


class SamplesRequest(Resuming, Spreading, LossRequest):
    """The fields of the kinds that take each sample's gradient, layer by layer."""

    @property
    def needs_factors(self) -> bool:
        return True

    @model_validator(mode="after")
    def _loss_shows_output(self) -> Self:
        if self.needs_factors and (self.objective is not None or self.loss == "model"):
            raise ValueError(
                "EKFAC needs the model's output apart from its loss, which an objective or loss='model' hides. "
                "Name a loss, such as causal_lm for a language model, or give your own loss(output, target)"
            )
        return self


class WithFactorsRequest(SamplesRequest):
    """The fields of the kinds that use factors."""

    factors: Stored | None = Field(
        None, description="The result of a `factors` or an `index` job. Without it, they are fitted now."
    )
    damping: Damping | None = Field(
        None, description="Adds so much of the identity to the curvature. By default a tenth of its mean eigenvalue."
    )
