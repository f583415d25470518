"""The `pickle` format: what `torch.save(model)` wrote, with the source of the classes that it names."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from torch import nn

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.protocol.files import File
from gradserve_common.protocol.models import PickleModel
from gradserve_common.protocol.text import listed
from gradserve_common.wire.modules.wrappers import Uncompiled, Undistributed
from gradserve_curvature import is_out_of_memory
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.code.running import UserCode
from gradserve_worker.sandbox.loading.files.pickles import Stub, is_old_torch_file, is_torch_zip
from gradserve_worker.sandbox.loading.files.reading import read_tensors
from gradserve_worker.sandbox.loading.files.sniffing import start_of, zip_members

_SCRIPTS = ("__main__", "__mp_main__")
_MAX_DEPTH = 8


class _CompilerPart(Stub):
    """What `torch.compile` keeps beside its model. Rebuilding the real thing would start the compiler."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


class _Uncompiled(Uncompiled):
    """Built as torch's wrapper is unpickled."""

    def __init__(self, model: nn.Module, _compiler: object) -> None:
        super().__init__()
        self._orig_mod = model


_WRAPPERS = {
    ("torch._dynamo.eval_frame", "OptimizedModule"): _Uncompiled,
    ("torch.nn.parallel.distributed", "DistributedDataParallel"): Undistributed,
}


def unpickle_model(job: Job[Any], spec: PickleModel, code: UserCode) -> nn.Module:
    with job.host.open(spec.checkpoint) as stream:
        is_pickle = is_old_torch_file(start_of(stream)) or is_torch_zip(zip_members(stream) or ())
    if not is_pickle:  # it holds no model: either reading it or looking for one says what it is
        return _model_in(read_tensors(job, spec.checkpoint, what="the pickled model", code="invalid_model"), spec)
    if spec.source is not None:
        code.open(spec.source, "model.py")
    with job.host.open(spec.checkpoint) as stream:
        return _model_in(_load(stream, spec.source, code), spec)


def _load(stream: BinaryIO, source: File | None, code: UserCode) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) in _WRAPPERS:
                return _WRAPPERS[module, name]
            if f"{module}.{name}".startswith(("torch._dynamo.", "torch._TorchCompile")):
                return _CompilerPart
            if module not in _SCRIPTS and not code.is_file_named(module):
                try:
                    return super().find_class(module, name)
                except ModuleNotFoundError as error:
                    if not f"{module}.".startswith(f"{error.name}."):
                        raise
                except AttributeError:
                    pass
            return _users_class(module, name, source, code)

    loader = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    try:
        # The old format compares each class's source with a copy in the file, and warns of any difference.
        with warnings.catch_warnings(action="ignore", category=torch.serialization.SourceChangeWarning):
            warnings.filterwarnings("ignore", "Couldn't retrieve source code")
            return torch.load(stream, map_location="cpu", weights_only=False, pickle_module=loader)
    except Exception as error:
        if isinstance(error, JobFailure | ModuleNotFoundError) or is_out_of_memory(error) or code.raised(error):
            raise
        reason = str(error).partition("\n")[0].rstrip(".")
        raise JobFailure(
            "invalid_model",
            f"The pickled model cannot be loaded: {type(error).__name__}: {reason}.",
            f"Check that the file is whole and loads with torch {torch.__version__}, which the worker has. "
            "Or send its state_dict with format 'source'.",
        ) from error


def _users_class(module: str, name: str, source: File | None, code: UserCode) -> Any:
    where = "the script that saved it" if module in _SCRIPTS else f"the module {module}"
    hint = "Send the .py file or the package that defines it as the model's `source` (--source)."
    if module not in _SCRIPTS:
        hint += f" If {module.partition('.')[0]} is a library, install the version that saved it where the worker runs."
    problem = "no source was sent"
    if source is not None:
        try:
            found = code.find(source, name, default_filename="model.py")
        except JobFailure as failure:
            if failure.details.get("name") is None:
                raise
            problem = f"the source does not provide it. {failure.message.rstrip('.')}"
        else:
            home = str(getattr(found, "__module__", module))
            if source.name and module not in _SCRIPTS and home.split(".")[-1].rstrip("_") != module.split(".")[-1]:
                warn("other_code", f"The pickled model names {module}.{name}; {home}.{name} was used for it.")
            return found
    message = f"The pickled model needs {name} from {where}, and {problem}."
    raise JobFailure("invalid_model", message, hint, module=module, name=name)


def _model_in(saved: Any, spec: PickleModel) -> nn.Module:
    models, key = dict(_models(saved, ())), spec.checkpoint_key
    if isinstance(saved, Stub):
        message = f"The file holds a {saved.class_name}, but is compressed or was not written by torch.save."
        raise JobFailure("invalid_model", message, "Send the file that torch.save(model, path) writes, as it is.")
    if not models:
        raise JobFailure(
            "invalid_model",
            f"The file holds a {type(saved).__name__} with no model in it, such as a state_dict: weights alone.",
            "Send it as the checkpoint of the code that builds the model: format 'source', "
            "gradserve.Source(FILE, NAME, checkpoint=…), or --model net.py:Net --checkpoint FILE.",
        )
    if key is None:
        # A training checkpoint often keeps its criterion beside the model.
        weighty = {id(model): name for name, model in models.items() if next(model.parameters(), None) is not None}
        names = list(weighty.values()) or list(models)
        if len(names) == 1:
            return models[names[0]]
        message = f"The file holds several models: {listed(names)}."
    elif key in models:
        return models[key]
    else:
        names = list(models)
        message = f"The file has no model under {key!r}. It has one under {listed(names) or 'no key'}."
    hint = f'Pick one, as in checkpoint_key="{names[0]}".' if names[0] else "Leave checkpoint_key out."
    raise JobFailure("invalid_model", message, hint, keys=names[:100])


def _models(saved: Any, path: tuple[str, ...]) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(saved, nn.Module):
        yield ".".join(path), saved
    elif isinstance(saved, Mapping | list | tuple) and len(path) < _MAX_DEPTH:
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _models(value, (*path, str(key)))
