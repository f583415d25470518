"""The `transformers` format: what `save_pretrained` wrote, built by the library's own loader.

That loader knows the names that older checkpoints use. It builds on the meta device and adopts the checkpoint's
tensors, so nothing is initialised only to be overwritten, and the weights are held once.
"""

import difflib
import json
import tempfile
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.protocol.models import TransformersModel
from gradserve_common.protocol.text import listed
from gradserve_common.wire.modules.missing import missing_library
from gradserve_common.wire.wrapper_names import PRIVATE_WRAPPERS, unwrapped
from gradserve_curvature import is_out_of_memory
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.as_loaded import Converting
from gradserve_worker.sandbox.loading.checkpoints import misfits
from gradserve_worker.sandbox.loading.checkpoints.shards import read_checkpoint
from gradserve_worker.sandbox.loading.files.mapped import are_equal

_SEND_THE_MODULE = "load the model yourself and give the nn.Module to the SDK, or send its code with format 'source'"
_CHECK_THE_FOLDER = "Send the config and every shard of one saved model."


def load_pretrained(job: Job[Any], spec: TransformersModel, placement: Converting) -> nn.Module:
    dtype = placement.dtype
    settings = _read_config(job, spec)
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise missing_library(error) from error
    config_class = _config_class(transformers, settings)
    model_class = _model_class(transformers, config_class, settings, spec.architecture)
    weights = _read_weights(job, spec)
    _check_values(weights)
    saved_dtypes = {name: weight.dtype for name, weight in weights.items()}
    generator = torch.get_rng_state()
    try:
        load = partial(
            model_class.from_pretrained,
            None,
            config=_config(job, model_class.config_class or config_class, settings),
            generation_config=_generation_config(job, spec, transformers, settings, model_class),
            dtype=dtype or "auto",
            experts_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,  # so that they are in the report
            output_loading_info=True,
        )
        module, report = load(state_dict=dict(weights))
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, ModuleNotFoundError):
            raise
        reason = " ".join(str(error).split()).rstrip(".")
        message = f"transformers {transformers.__version__} cannot build this {model_class.__name__}: {reason}."
        raise JobFailure("invalid_model", message, f"{_CHECK_THE_FOLDER} Or {_SEND_THE_MODULE}.") from error
    _check_report(report, model_class.__name__)
    if not torch.equal(generator, torch.get_rng_state()) and _excuses_weights(module):
        _warn_of_drawn(module, load(state_dict=weights)[0])
    if dtype is None:
        _warn_of_rounding(saved_dtypes, module)
    else:
        placement.converted.update(
            saved for saved in saved_dtypes.values() if saved.is_floating_point and saved != dtype
        )
    return cast(nn.Module, module)


def _read_config(job: Job[Any], spec: TransformersModel) -> dict[str, Any]:
    hint = "Send the config.json that save_pretrained wrote."
    with job.host.open(spec.config) as stream:
        try:
            settings = json.load(stream)
        except (ValueError, RecursionError) as error:
            raise JobFailure("invalid_model", f"The config is not JSON: {error}.", hint) from None
    if isinstance(settings, dict) and "peft_type" in settings:
        message = "The config is that of a PEFT adapter, which does not hold its base model."
        raise JobFailure("invalid_model", message, f"Save the merged model, or {_SEND_THE_MODULE}.")
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        message = "The config has no model_type, so it does not describe a model of transformers."
        raise JobFailure("invalid_model", message, f"{hint} For another library's model, {_SEND_THE_MODULE}.")
    if settings.get("quantization_config"):
        message = "The config is that of a quantized model, whose weights have no derivatives."
        raise JobFailure("invalid_model", message, "Send the model that it was made from, or dequantize and save it.")
    return settings


def _config(job: Job[Any], config_class: Any, settings: dict[str, Any]) -> Any:
    """Through a file, since only the library's reader knows how it writes infinity, or finds a part of a composite."""
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=job.host.scratch) as file:
        json.dump(_with_our_kernels(settings), file)
        file.flush()
        return config_class.from_pretrained(file.name, local_files_only=True)


def _generation_config(
    job: Job[Any], spec: TransformersModel, transformers: Any, settings: dict[str, Any], model_class: Any
) -> Any:
    """What `generate` goes by. Older folders keep it in the config."""
    if not model_class.can_generate():
        return None
    if spec.generation_config is None:
        return transformers.GenerationConfig.from_dict(dict(settings), _from_model_config=True)
    with job.host.open(spec.generation_config) as stream:
        return transformers.GenerationConfig.from_dict(json.load(stream))


def _with_our_kernels(settings: dict[str, Any]) -> dict[str, Any]:
    """The machine that saved the model may have had kernels that are absent here, or have no second derivative."""
    kept: dict[str, Any] = {}
    for name, value in settings.items():
        if name.lstrip("_") == "attn_implementation" and value not in ("eager", "sdpa"):
            if value and settings.get("attn_logit_softcapping"):  # which the default kernel leaves out
                kept[name] = "eager"
        elif name.lstrip("_") not in ("experts_implementation", "configuration_files"):
            kept[name] = _with_our_kernels(value) if isinstance(value, dict) else value
    return kept


def _config_class(transformers: Any, settings: dict[str, Any]) -> Any:
    model_type = settings["model_type"]
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    if "auto_map" in settings:
        raise _remote_code(model_type)
    raise JobFailure(
        "invalid_model",
        f"The worker's transformers {transformers.__version__} does not know the model_type {model_type!r}.",
        f"Upgrade transformers where the worker runs, or {_SEND_THE_MODULE}.",
        model_type=model_type,
    )


def _model_class(transformers: Any, config_class: Any, settings: dict[str, Any], chosen: str | None) -> Any:
    saved = settings.get("architectures")
    name = chosen or (str(saved[0]) if isinstance(saved, list) and saved else None)
    is_remote = chosen is None and any(key.startswith("AutoModel") for key in settings.get("auto_map") or ())
    found = getattr(transformers, name, None) if name else None
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        if is_remote:
            warn("other_code", f"The config names remote code (auto_map); the library's own {name} ran.")
        return found
    if is_remote:
        raise _remote_code(name or settings["model_type"])
    family = config_class.__name__.removesuffix("Config")
    own = [
        known for known in dir(transformers) if known.startswith(family) and ("For" in known or known.endswith("Model"))
    ]
    near = difflib.get_close_matches(
        name or f"{family}Model", [known for known in own if "PreTrained" not in known], 5, 0
    )
    problem = f"transformers {transformers.__version__} has no model class {name}"
    raise JobFailure(
        "invalid_model",
        f"{problem}." if name else "The config does not say which class was saved: it has no `architectures`.",
        f"Name the class in the model's `architecture`, such as {listed(near)}. If it is your own, {_SEND_THE_MODULE}.",
        architecture=name,
    )


def _remote_code(name: str) -> JobFailure:
    return JobFailure(
        "invalid_model",
        f"The config of {name} asks for remote code (auto_map), which a worker does not fetch.",
        f"With trust_remote_code=True, {_SEND_THE_MODULE}.",
    )


def _read_weights(job: Job[Any], spec: TransformersModel) -> dict[str, Tensor]:
    entries = read_checkpoint(job, spec.checkpoint)
    # A training checkpoint may have tensors at its top too, such as `loss`, but none with a weight's dotted name.
    if not any(isinstance(value, Tensor) and "." in str(key) for key, value in entries.items()):
        sets = {key: value for key, value in entries.items() if _is_state_dict(value)}
        if len(sets) > 1:
            message = f"The checkpoint holds several sets of weights: {listed([*map(str, sets)])}."
            raise JobFailure("invalid_model", message, "Save one of them, or the model with save_pretrained.")
        entries = next(iter(sets.values()), entries)
    return {
        unwrapped(str(key), PRIVATE_WRAPPERS).removeprefix("module."): value
        for key, value in entries.items()
        if isinstance(value, Tensor)
    }


def _is_state_dict(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(item, Tensor) for item in value.values())


def _check_values(weights: dict[str, Tensor]) -> None:
    """The loader would keep a meta tensor, and cast integers. Only masks, under other names, are rightly bytes."""
    for name, saved in weights.items():
        misfits.refuse_meta(name, saved)
        if name.endswith("weight"):
            misfits.refuse_quantized(name, saved, built="floating point")


def _check_report(report: dict[str, Any], architecture: str) -> None:
    missing, unused = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    hint = f"{_CHECK_THE_FOLDER} To start a new head, load the model yourself and give the nn.Module to the SDK."
    misfits.refuse_missing(missing, unused, among=f"the weights of {architecture}", hint=hint)
    misfits.refuse_misshapen(sorted(report["mismatched_keys"]), where="by the config", hint=_CHECK_THE_FOLDER)
    misfits.warn_of_unused(unused, model=architecture)


def _excuses_weights(module: nn.Module) -> bool:
    """Whether the loader may leave a missing weight out of its report."""
    return any(getattr(part, "_keys_to_ignore_on_load_missing", None) for part in module.modules())


def _warn_of_drawn(module: nn.Module, again: nn.Module) -> None:
    """Many classes draw values only to overwrite them. Those that stay differ in a second load."""
    second = again.state_dict()
    if drawn := [name for name, value in module.state_dict().items() if not are_equal(value, second[name])]:
        message = f"{type(module).__name__} drew values that are not in the checkpoint from the seed: {listed(drawn)}."
        warn("random_weights", message)


def _warn_of_rounding(saved: dict[str, torch.dtype], module: Any) -> None:
    """A weight that the loader renamed is taken to have kept its dtype, if any of the model's has that dtype."""
    prefix = f"{module.base_model_prefix}."
    built = {name.removeprefix(prefix): weight.dtype for name, weight in module.state_dict().items()}
    kept, usual = set(built.values()), module.dtype
    dtypes = (
        (name, dtype, built.get(name.removeprefix(prefix), dtype if dtype in kept else usual))
        for name, dtype in saved.items()
    )
    misfits.warn_of_rounding(dtypes, whose="the config's")
