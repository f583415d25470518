"""The kind `check`."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import LossRequest
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import Returns


class CheckRequest(LossRequest):
    """Whether the model's derivatives are right, against finite differences in float64, and if not, where.

    The loss is optional.
    """

    kind: Literal["check"]

    needs_loss: ClassVar[bool] = False


class CheckReturns(Returns):
    ok: bool = Field(description="Whether there are no findings.")
    findings: list[dict[str, Any]] = Field(
        description="Each is shaped like an error: `code`, `message`, `hint`, `where` and `details`."
    )


KIND = Kind(CheckRequest, CheckReturns, example=WITH_LOSS)
