"""A request's model and loss, as the arguments that the curvature library takes."""

from functools import partial
from typing import Any

import torch

from gradserve_common.protocol.errors import warn
from gradserve_common.protocol.fields import LossRequest, MatrixRequest, ModelRequest, WrtRequest
from gradserve_common.protocol.models import Function
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.loading.model import load_model
from gradserve_worker.sandbox.passes.pieces import refuse_spent_pieces


def load_loss(job: Job[LossRequest]) -> dict[str, Any]:
    """The arguments of `DataLoss`, and of the matrices built on it, all but the data."""
    if job.pieces > 1:  # before the model is built, since that may be what does not fit
        refuse_spent_pieces(job)
    request, model = job.request, load_model(job)

    def load(named: str | Function | None) -> Any:
        return model.function(named) if isinstance(named, Function) else named

    return pass_options(job, model.module) | {
        "loss": load(request.loss),
        "objective": load(request.objective),
        "loss_args": request.loss_args and request.loss_args.model_dump(exclude_none=True),
        "reduction": request.reduction,
        "output_key": request.output_key,
        "share_of": Batches(job).first(request.share_of)
        if isinstance(request, WrtRequest) and request.share_of
        else None,
        "on_first_draw": partial(_warn_of_noise, request.seed) if isinstance(request, MatrixRequest) else None,
    }


def _warn_of_noise(seed: int) -> None:
    warn(
        "dropout",
        f"The model draws random numbers, as dropout does in train mode, so this is the curvature of one draw, from "
        f'seed {seed}. For the model without dropout, call model.eval() first, or pass mode="eval".',
    )


def pass_options(job: Job[ModelRequest], model: torch.nn.Module) -> dict[str, Any]:
    """The arguments that `DataLoss` and `DataOutput` share, all but the data."""
    request = job.request
    return {
        "model": model,
        "params": request.params,
        "seed": request.noise_seed,
        "first_batch": request.first_batch,
        "keep_generators": False,  # the next job seeds them anew
        "device": job.device,
        "dtype": None if request.dtype is None else getattr(torch, request.dtype),
        "autocast": None if request.autocast is None else getattr(torch, request.autocast),
    }
