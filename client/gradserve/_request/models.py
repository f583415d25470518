"""From what stands for a model to its format in a job."""

import glob
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradserve._request.code import code_and_name
from gradserve._request.files import FileEntry, Files
from gradserve._request.inputs import Checkpoint, FilePath, Layers, Pickled, Pretrained, Source
from gradserve._request.model_files import WEIGHTS, code_file, is_folder, read_json, shard_paths
from gradserve._request.payloads import from_bytes, from_path
from gradserve._request.plain import as_json
from gradserve.errors import RequestError
from gradserve_common.protocol.plots import label


def describe_model(files: Files, model: Any, functions: dict[str, object], sources: list[Source]) -> dict[str, Any]:
    if isinstance(model, str | os.PathLike):
        model = model_at(model)
    if functions and isinstance(model, Source | Pickled | Layers | Pretrained):
        raise RequestError(
            f"{min(functions)}: a Python function travels only with an nn.Module. Beside a {type(model).__name__} "
            "model, give it as Source(FILE, NAME), or use a named loss with loss_args."
        )
    match model:
        case Source():
            return _source(files, model, sources)
        case Pickled():
            return _pickled(files, model)
        case Layers():
            return _layers(files, model)
        case Pretrained():
            return _pretrained(files, model)
    return _module(files, model, functions)


def model_at(path: FilePath) -> Pickled | Layers | Pretrained:
    """What a bare path stands for."""
    given = Path(path).expanduser()
    if not os.path.exists(given):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        raise RequestError(
            f"model: there is no file or folder {path}. If it names a model on the Hugging Face Hub, "
            "download it and give its folder, which huggingface_hub.snapshot_download returns."
        )
    if given.suffix.lower() == ".py":
        raise RequestError(f"model: say what builds it, as in Source('{path}', 'Net') or --model {path}:Net.")
    if is_folder(given) or given.name == "config.json":
        return Pretrained(path)
    if given.suffix.lower() == ".safetensors":
        raise RequestError(
            f"model: {path} holds weights alone. Give the folder that save_pretrained wrote, "
            "or make it the checkpoint of the code that builds the model."
        )
    return Layers(path) if given.suffix.lower() == ".json" else Pickled(path)


def parameter_patterns(model: Any, params: Any) -> Any:
    """`params` with each of the model's own parameters, as `model.fc.parameters()` gives them, replaced by its name."""
    torch = sys.modules.get("torch")
    if torch is None or isinstance(params, str | Mapping) or not isinstance(params, Iterable):
        return params
    named = model.named_parameters() if isinstance(model, torch.nn.Module) else ()
    patterns = {id(parameter): glob.escape(name) for name, parameter in named}
    chosen = [patterns.get(id(entry), entry) for entry in ([params] if isinstance(params, torch.Tensor) else params)]
    for position, entry in enumerate(chosen):
        if isinstance(entry, torch.Tensor):
            raise RequestError(
                f"params[{position}]: this tensor of shape {tuple(entry.shape)} is not a parameter of the model that "
                "is sent. Give that model's own parameters, or patterns of their names, such as 'fc.*'."
            )
    return chosen


def _module(files: Files, model: Any, functions: dict[str, object]) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise RequestError(
            "model: expected an nn.Module, a path, or a gradserve.Source, Pickled, Layers or Pretrained, "
            f"not {_mistaken(model)}."
        )
    from gradserve_common.wire import modules, trees

    try:
        packed = modules.pack(model, functions)
    except trees.Unsendable as error:
        raise RequestError(str(error)) from None
    files.model_tensors = list(packed.tensors.values())
    return {
        "format": "module",
        "version": packed.version,
        "structure": replace(files.add(from_bytes(packed.structure)), name=label(type(model).__name__)),
        "source": files.add(from_bytes(packed.source)),
        "checkpoint": files.shards(packed.tensors, "model"),
    }


def _mistaken(model: object) -> str:
    """What was given in a model's place, and the likely cure."""
    if isinstance(model, type):
        return f"the class {model.__name__}. Build the model first: {model.__name__}(…)"
    if isinstance(model, Mapping):
        return "a mapping. If it is a state dict, load it into the model, or give it as the checkpoint of a Source"
    if callable(model):
        return "a function. Call it in the forward of an nn.Module"
    if isinstance(model, Iterable):
        return f"a {type(model).__name__}. The model comes first, and then the data"
    return f"{model!r:.100}"


def _source(files: Files, model: Source, sources: list[Source]) -> dict[str, Any]:
    code, factory = code_and_name(model, sources)
    return {
        "format": "source",
        "source": files.add(code),
        "factory": factory,
        "args": as_json(model.args, "model"),
        "kwargs": as_json(model.kwargs, "model"),
        "checkpoint": describe_checkpoint(files, model.checkpoint),
        "checkpoint_key": as_json(model.checkpoint_key, "model"),
    }


def _pickled(files: Files, model: Pickled) -> dict[str, Any]:
    return {
        "format": "pickle",
        "checkpoint": files.add(from_path(model.path)),
        "checkpoint_key": as_json(model.checkpoint_key, "model"),
        "source": None if model.source is None else files.add(code_file(model.source)),
    }


def _layers(files: Files, model: Layers) -> dict[str, Any]:
    layers: Any = model.layers
    if isinstance(layers, str | os.PathLike):
        content = read_json(layers)
        layers = content.get("layers") if isinstance(content, Mapping) else content
        if not isinstance(layers, list):
            raise RequestError(
                f'model: {model.layers} is not a list of layers, such as [{{"type": "Linear", "args": [64, 10]}}].'
            )
    return {
        "format": "layers",
        "layers": as_json(layers, "model"),
        "checkpoint": describe_checkpoint(files, model.checkpoint),
        "checkpoint_key": as_json(model.checkpoint_key, "model"),
    }


def _pretrained(files: Files, model: Pretrained) -> dict[str, Any]:
    config = Path(model.path).expanduser()
    if is_folder(config):
        config /= "config.json"
        if not config.exists():
            advice = "Give the folder that save_pretrained wrote. For code, use Source or --model FOLDER:NAME."
            if config.with_name("adapter_config.json").exists():
                advice = "It holds a PEFT adapter: save the merged model, or load it and send the nn.Module."
            raise RequestError(f"model: the folder {model.path} has no config.json. {advice}")
    described, generation = files.add(from_path(config)), config.with_name("generation_config.json")
    weights = shard_paths(config.parent, WEIGHTS) if model.checkpoint is None else model.checkpoint
    return {
        "format": "transformers",
        "config": described,
        "generation_config": files.add(from_path(generation)) if generation.is_file() else None,
        "checkpoint": describe_checkpoint(files, weights),
        "architecture": as_json(model.architecture, "model"),
    }


def describe_checkpoint(files: Files, checkpoint: Checkpoint | None) -> FileEntry | dict[str, Any] | None:
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = [checkpoint]
    if not isinstance(checkpoint, Sequence):
        return None if checkpoint is None else files.shards(checkpoint, "checkpoint")
    paths = [shard for path in checkpoint for shard in shard_paths(path)]
    if len(paths) == 1:
        return files.shards(paths[0], "checkpoint")
    return {"shards": [files.add(from_path(path)) for path in paths]}
