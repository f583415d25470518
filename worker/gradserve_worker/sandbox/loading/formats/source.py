"""The `source` format: the user's file, and a call that builds the model."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.models import SourceModel
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.checkpoints.hyperparameters import saved_arguments
from gradserve_worker.sandbox.loading.code.running import UserCode


def build_model(job: Job[Any], spec: SourceModel, code: UserCode) -> nn.Module:
    factory = code.find(spec.source, spec.factory, default_filename="model.py")
    if isinstance(factory, nn.Module) and not spec.args and not spec.kwargs:
        return factory
    if isinstance(factory, nn.Module) or not callable(factory):
        raise _bad_factory(spec, f"is a {type(factory).__name__} object, not a class or function that builds a model")
    spec = spec.model_copy(update={"kwargs": saved_arguments(job, spec, factory) | spec.kwargs})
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
