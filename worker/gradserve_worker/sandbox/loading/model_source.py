"""The `source` format: the user's file, a call that builds the model, and a checkpoint."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.models import SourceModel
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.checkpoints import load_checkpoint
from gradserve_worker.sandbox.loading.code import UserCode
from gradserve_worker.sandbox.loading.model_moving import Mover


def build_model(job: Job[Any], spec: SourceModel, code: UserCode, mover: Mover) -> nn.Module:
    module = _call_factory(code.find(spec.source, spec.factory, default_filename="model.py"), spec)
    # Before the checkpoint, so that float64 weights do not pass through float32.
    mover.move(module, code.namespaces())
    if spec.checkpoint is not None:
        load_checkpoint(job, module, spec.checkpoint, spec.checkpoint_key)
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
            raise JobFailure(
                "invalid_model",
                f"The parameter {name} has no values: it is lazy, or on the meta device.",
                "Have the factory return a model whose parameters exist, for example by running a batch through it.",
                key=name,
            )
    return module


def _call_factory(factory: Any, spec: SourceModel) -> nn.Module:
    if isinstance(factory, nn.Module) and not spec.args and not spec.kwargs:
        return factory
    if isinstance(factory, nn.Module) or not callable(factory):
        raise _bad_factory(spec, f"is a {type(factory).__name__} object, not a class or function that builds a model")
    try:
        module = factory(*spec.args, **spec.kwargs)
    except TypeError as error:
        if mismatch := _mismatch(factory, spec):
            hint = "Give the factory's arguments in model.args and model.kwargs."
            raise JobFailure("invalid_model", mismatch, hint, factory=spec.factory) from error
        raise
    if not isinstance(module, nn.Module):
        raise _bad_factory(spec, f"returned a {type(module).__name__}, not a torch.nn.Module")
    return module


def _mismatch(factory: Callable[..., object], spec: SourceModel) -> str | None:
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return None
    try:
        signature.bind(*spec.args, **spec.kwargs)
    except TypeError as error:
        return f"The factory {spec.factory}{signature} cannot be called with the arguments given: {error}."
    return None


def _bad_factory(spec: SourceModel, problem: str) -> JobFailure:
    hint = "Name a subclass of torch.nn.Module, or a function that returns one."
    return JobFailure("invalid_model", f"The factory {spec.factory} {problem}.", hint, factory=spec.factory)
