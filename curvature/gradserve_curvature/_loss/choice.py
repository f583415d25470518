"""From the options that name a loss to the loss of one batch."""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

from gradserve_curvature._data.batches import BatchReader
from gradserve_curvature._errors import ModelError, listed
from gradserve_curvature._loss.criteria import BY_NAME, Criterion, recognise
from gradserve_curvature._loss.model_loss import ModelLoss
from gradserve_curvature._loss.named import BatchLoss, CriterionLoss, OutputProduct, OutputSum
from gradserve_curvature._loss.own import FunctionLoss, LossFunction, ObjectiveLoss
from gradserve_curvature._loss.tokens import CausalLoss, ClassAxisLoss

NAMES = (*BY_NAME, "sum", "vjp", "model")


def choose_loss(
    reader: BatchReader,
    loss: str | LossFunction | None,
    objective: LossFunction | None,
    loss_args: Mapping[str, Any],
    reduction: str | None,
    output_key: str | None,
) -> BatchLoss:
    if reduction not in (None, "mean", "sum"):
        raise ModelError(f"reduction is {reduction!r}.", "Use 'mean' or 'sum'.")
    takes_reduction = reduction is not None and isinstance(loss, str | FunctionType)  # a module has its own
    criterion = recognise(loss, {"reduction": reduction, **loss_args} if takes_reduction else loss_args)
    if loss_args and criterion is None:
        raise ModelError("loss_args applies only to torch's own losses.", "Bind the arguments with functools.partial.")
    if output_key is not None and (objective is not None or loss == "model"):
        raise ModelError("output_key applies only to a loss that reads the model's output.", "Leave it out.")
    chosen: BatchLoss
    if objective is not None and loss is None:
        chosen = ObjectiveLoss(reader, reduction, objective)
    elif objective is not None or loss is None:
        raise ModelError("Give either loss or objective.", f"A loss is a function, or one of {listed(NAMES)}.")
    elif criterion is not None:
        chosen = _class_for(criterion)(reader, output_key, criterion)
    elif loss in ("sum", "vjp"):
        chosen = (OutputSum if loss == "sum" else OutputProduct)(reader, output_key)
    elif loss == "model":
        chosen = ModelLoss(reader, None, reduction)
    elif isinstance(loss, str | type) or not callable(loss):
        raise ModelError(
            f"{loss!r} is not a loss.", f"Give a function, a module's instance, or one of {listed(NAMES)}."
        )
    else:
        chosen = FunctionLoss(reader, output_key, reduction, loss)
    if reduction is not None and chosen.is_mean != (reduction == "mean"):
        raise ModelError(
            f"reduction={reduction!r} contradicts the loss, which is a {'mean' if chosen.is_mean else 'sum'}.",
            "Leave reduction out, or set it on torch's loss itself, as in nn.MSELoss(reduction='sum').",
        )
    return chosen


def _class_for(criterion: Criterion) -> type[CriterionLoss]:
    if criterion.shifts_labels:
        return CausalLoss
    return CriterionLoss if criterion.class_axis is None else ClassAxisLoss
