"""The job's model, built afresh, whichever format it came in."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.protocol.fields import FreshNoise, ModelRequest
from gradserve_common.protocol.models import (
    Function,
    LayersModel,
    ModuleModel,
    PickleModel,
    SourceModel,
    TransformersModel,
    Whole,
)
from gradserve_common.wire.torch_internals import AnyRunningNorm
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.as_loaded import AsLoaded, Converting, remember
from gradserve_worker.sandbox.loading.checkpoints.weights import load_checkpoint
from gradserve_worker.sandbox.loading.code.forgetting import after_job, forget_user_code
from gradserve_worker.sandbox.loading.code.running import UserCode
from gradserve_worker.sandbox.loading.formats.layers import build_stack
from gradserve_worker.sandbox.loading.formats.module import unpack_model
from gradserve_worker.sandbox.loading.formats.pickled import unpickle_model
from gradserve_worker.sandbox.loading.formats.pretrained import load_pretrained
from gradserve_worker.sandbox.loading.formats.source import build_model
from gradserve_worker.sandbox.loading.moving import Mover

# Their layers keep their state in themselves. `kernels` is how transformers names some of its functions.
LAYER_LIBRARIES = (
    *("torch.nn.", "torch._C._nn.", "torch.distributions.", "torchvision.", "torchaudio.", "timm."),
    *("transformers.", "peft.", "kernels.", "gradserve_layers.", "gradserve_common.wire.calls."),
    "gradserve_common.wire.modules.wrappers.",
)


class LoadedModel:
    """A model on the job's device, in the request's dtype and mode, and the functions that go with it."""

    def __init__(self, module: nn.Module, packed: dict[str, Any], code: UserCode, mover: Mover) -> None:
        self.module = module
        self._packed, self._code, self._mover = packed, code, mover

    def function(self, spec: Function) -> Callable[..., Any]:
        if spec.source is not None:
            found = self._code.find(spec.source, spec.name, default_filename="loss.py")
            self._mover.move(found, self._code.namespaces())
        elif spec.name in self._packed:
            found = self._packed[spec.name]
        else:
            raise JobFailure(
                "invalid_model",
                f"No function named {spec.name!r} was packed with the model; it has {sorted(self._packed) or 'none'}.",
                "Give the function's `source`, or pass the function itself to the SDK.",
                name=spec.name,
            )
        if not callable(found) or (isinstance(found, type) and issubclass(found, nn.Module)):
            kind = "a class" if isinstance(found, type) else f"a {type(found).__name__}"
            hint = "Name a function, or an instance of a loss module."
            raise JobFailure("invalid_model", f"{spec.name} is {kind}, not a function.", hint, name=spec.name)
        return cast(Callable[..., Any], found)


def load_model(job: Job[ModelRequest]) -> LoadedModel:
    request, code = job.request, UserCode(job.host)
    placement = Converting(job.device, getattr(torch, request.dtype) if request.dtype else None)
    mover = Mover(placement)
    if job.kept_call is not None:
        return LoadedModel(job.kept_call, {}, code, mover)
    forget_user_code()
    if isinstance(request.model, ModuleModel):
        module, packed = unpack_model(job, request.model, placement)
        mode = request.mode
    else:
        module, packed = _build(job, request.model, code, placement), {}
        # Before the checkpoint, so that float64 weights do not pass through float32.
        mover.move(module, code.namespaces())
        if isinstance(request.model, SourceModel | LayersModel):
            if request.model.checkpoint is not None:
                load_checkpoint(job, module, request.model.checkpoint, request.model.checkpoint_key)
            elif next(module.parameters(), None) is not None:
                warn(
                    "no_checkpoint",
                    "The model has no checkpoint, so it has the weights that it was built with, and any random ones "
                    f"are from seed {request.seed}. For trained weights, give its checkpoint.",
                )
        _check_values_exist(module)
        mode = request.mode or "eval"
    if isinstance(request.model, Whole) and request.model.weights is not None:
        load_checkpoint(job, module, request.model.weights, request.model.weights_key, keeps_frozen=True)
    if mode is not None:
        module.train(mode == "train")
    if job.share is not None and isinstance(request, FreshNoise):
        _refuse_running_statistics(module)
    if job.device.type == "cuda":
        for part in module.modules():
            if isinstance(part, nn.RNNBase):
                part.flatten_parameters()  # as `Module.to` does, for cuDNN
    remember(AsLoaded(module, job, placement.converted))
    after_job.callback(id, module)  # so that the files which it holds are still there to be counted as the job answers
    return LoadedModel(module, packed, code, mover)


def changes_buffers(names: list[str]) -> JobFailure:
    return JobFailure(
        "invalid_model",
        f"This job changes buffers, such as {names[0]}, and shares that run side by side cannot pass them from batch "
        "to batch.",
        'Use mode="eval", or leave devices and spread out.',
        buffers=names[:100],
    )


def _refuse_running_statistics(module: nn.Module) -> None:
    """Before the pass, which would show any other buffer."""
    for name, layer in module.named_modules():
        if isinstance(layer, AnyRunningNorm) and layer.track_running_stats and layer.training:
            raise changes_buffers([f"{name}.running_mean".lstrip(".")])


def _build(
    job: Job[Any],
    spec: SourceModel | PickleModel | LayersModel | TransformersModel,
    code: UserCode,
    placement: Converting,
) -> nn.Module:
    match spec:
        case SourceModel():
            return build_model(job, spec, code)
        case PickleModel():
            return unpickle_model(job, spec, code)
        case LayersModel():
            return build_stack(spec.layers)
        case TransformersModel():
            return load_pretrained(job, spec, placement)


def _check_values_exist(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
            raise JobFailure(
                "invalid_model",
                f"The parameter {name} has no values: it is lazy, or on the meta device.",
                "Give a lazy layer its size or a checkpoint, or run a batch through the model when you build it.",
                key=name,
            )
