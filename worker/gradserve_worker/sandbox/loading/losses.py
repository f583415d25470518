"""A request's model and loss, as the curvature library takes them."""

from collections.abc import Callable
from functools import partial
from typing import Literal, TypedDict, cast

import torch

from gradserve_common.protocol.attribution import SamplesRequest
from gradserve_common.protocol.errors import warn
from gradserve_common.protocol.fields import LossRequest, MatrixRequest, ModelRequest, WrtRequest
from gradserve_common.protocol.models import Function
from gradserve_common.wire.trees import Tree
from gradserve_curvature import DataLoss
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.loading.model import LoadedModel, load_model


class PassOptions(TypedDict):
    """The arguments that `DataLoss` and `DataOutput` share."""

    seed: int
    first_batch: int
    keep_generators: bool
    device: torch.device
    dtype: torch.dtype | None
    autocast: torch.dtype | None


def load_loss(
    job: Job[LossRequest],
    wrt: Literal["params", "input", "both"] | None = "params",
    default_loss: Callable[..., torch.Tensor] | None = None,
    model: LoadedModel | None = None,
) -> DataLoss:
    """With `wrt=None` it is a function of the parameters, or of the input if the model has none to train.

    `default_loss` is summed over the batches, if the request has neither a loss nor an objective. `model` is the
    job's, if it has been loaded.
    """
    request, model, batches = job.request, model or load_model(job), Batches(job)
    is_curvature = isinstance(request, MatrixRequest | SamplesRequest)
    loss = model.function(request.loss) if isinstance(request.loss, Function) else request.loss
    objective = None if request.objective is None else model.function(request.objective)
    reduction = request.reduction
    if loss is None and objective is None and default_loss is not None:
        loss, reduction = default_loss, "sum"
    if wrt is None:
        is_frozen = request.params is None and not any(weight.requires_grad for weight in model.module.parameters())
        wrt = "input" if is_frozen else "params"
    return DataLoss(
        model.module,
        batches,
        loss,
        objective=objective,
        loss_args=None if request.loss_args is None else request.loss_args.model_dump(exclude_none=True),
        reduction=reduction,
        output_key=request.output_key,
        params=request.params,
        wrt=wrt,
        share_of=first_of_all(batches),
        on_first_draw=partial(_warn_of_noise, request.seed) if is_curvature else None,
        **pass_options(job),
    )


def load_loss_in_full_precision(job: Job[LossRequest]) -> DataLoss:
    """A model in half precision is loaded again in float32, unless the request has chosen its precision."""
    loss, request = load_loss(job), job.request
    is_half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in loss.parameters.values())
    if not is_half or request.dtype or request.autocast:
        return loss
    del loss
    return load_loss(job.in_dtype("float32"))


def first_of_all(batches: Batches) -> Tree:
    """If the batches are a share of a data set, its first batch."""
    request = batches.job.request
    if isinstance(request, WrtRequest) and request.share_of:
        return batches.first(request.share_of)
    return None if batches.job.share is None else batches.first(request.data[0])


def batches_of(loss: DataLoss) -> Batches:
    return cast(Batches, loss.batches)


def _warn_of_noise(seed: int) -> None:
    warn(
        "dropout",
        f"The model draws random numbers, as dropout does in train mode, so this is the curvature of one draw, from "
        f'seed {seed}. For the model without dropout, call model.eval() first, or pass mode="eval".',
    )


def pass_options(job: Job[ModelRequest]) -> PassOptions:
    request = job.request
    return PassOptions(
        seed=request.noise_seed,
        first_batch=request.first_batch + (0 if job.share is None else job.share.batches.start),
        keep_generators=False,  # the next job seeds them anew
        device=job.device,
        dtype=None if request.dtype is None else getattr(torch, request.dtype),
        autocast=None if request.autocast is None else getattr(torch, request.autocast),
    )
