"""The arguments that a Lightning checkpoint has kept of the call that built its model."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.protocol.models import SourceModel
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.checkpoints.shards import read_checkpoint
from gradserve_worker.sandbox.loading.files.pickles import Stub

_Kind = inspect.Parameter


class _Unbuildable(Exception):
    """A value is of a class that reading a checkpoint does not import."""


def saved_arguments(job: Job[Any], spec: SourceModel, factory: Callable[..., object]) -> dict[str, Any]:
    """Those that the request leaves out. Any factory but a LightningModule gets only those that it must have."""
    try:
        signature = inspect.signature(factory)
        given = signature.bind_partial(*spec.args, **spec.kwargs).arguments.keys() | spec.kwargs.keys()
    except (TypeError, ValueError):  # the call has words for it
        return {}
    named = (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)
    free = {name: arg for name, arg in signature.parameters.items() if arg.kind in named and name not in given}
    required = {name for name, arg in free.items() if arg.default is arg.empty}
    is_lightning = any(cls.__name__ == "LightningModule" for cls in getattr(factory, "__mro__", ()))
    if spec.checkpoint is None or not (is_lightning or required):
        return {}
    takes_any = is_lightning and any(arg.kind is _Kind.VAR_KEYWORD for arg in signature.parameters.values())
    arguments = {}
    for name, value in _saved(read_checkpoint(job, spec.checkpoint, read_only=True), free).items():
        if name in required or (is_lightning and name in free) or (takes_any and name not in given):
            try:
                arguments[name] = _rebuilt(value)
            except _Unbuildable as error:
                _do_without(name, str(error), is_required=name in required)
    return arguments


def _saved(checkpoint: Mapping[str, Any], free: Mapping[str, object]) -> dict[str, Any]:
    saved = checkpoint.get("hyper_parameters")
    if not isinstance(saved, Mapping):
        return {}
    if (holder := checkpoint.get("hparams_name")) in free and holder not in saved:  # one argument held them all
        return {str(holder): _Settings(saved)}
    return {name: value for name, value in saved.items() if isinstance(name, str) and not name.startswith("_")}


class _Settings(dict[str, Any]):
    """The checkpoint does not say whether that argument was a mapping or a namespace, so this is both."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _rebuilt(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict):
        return (_Settings if isinstance(value, _Settings) else dict)(
            {key: _rebuilt(item) for key, item in value.items()}
        )
    if type(value) in (list, tuple):
        return type(value)(map(_rebuilt, value))
    if isinstance(value, Stub) and value.class_name == "argparse.Namespace":
        return Namespace(**_rebuilt(value.state or {}))
    if isinstance(value, Stub) and value.class_name.startswith("pathlib.") and value.arguments:
        return Path(*value.arguments)
    if isinstance(value, Stub) or (isinstance(value, type) and issubclass(value, Stub)):
        raise _Unbuildable(value.class_name)
    return value


def _do_without(name: str, class_name: str, *, is_required: bool) -> None:
    found = f"The checkpoint's hyper_parameters hold a {class_name} as {name!r}, and only plain values are read from it"
    advice = "Give it in the model's kwargs, or name a function that builds the model."
    if is_required:
        raise JobFailure("invalid_model", f"{found}.", advice, name=name)
    warn("unused_weights", f"{found}, so the model has its default. {advice}")
