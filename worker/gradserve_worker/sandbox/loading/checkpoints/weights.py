"""Loads weights into a model, from a checkpoint as people save them."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.files import Shards
from gradserve_common.protocol.text import listed
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.checkpoints import misfits
from gradserve_worker.sandbox.loading.checkpoints.keys import Match, find_weights
from gradserve_worker.sandbox.loading.checkpoints.shards import read_checkpoint
from gradserve_worker.sandbox.loading.files.mapped import ReleasingCopies, are_equal, holds_read_only_files
from gradserve_worker.sandbox.torch_internals import weight_loaders

_CHECK_THE_MODEL = "Check that the model, or its factory and its arguments, is the one that was saved."


def load_checkpoint(
    job: Job[Any], module: nn.Module, checkpoint: Shards, key: str | None, *, keeps_frozen: bool = False
) -> None:
    """With `keeps_frozen` the module has weights already, and the checkpoint may have only those that train."""
    own = module.state_dict(keep_vars=True)
    match = _matched(
        job,
        own,
        checkpoint,
        key,
        "checkpoint_key",
        read_only=all(map(_only_copies, module.modules())),
        keeps_frozen=keeps_frozen,
    )
    # Copied and never assigned, which would untie tied weights. Modules may rename older keys as they load.
    with ReleasingCopies() if holds_read_only_files() else nullcontext():
        outcome = module.load_state_dict(match.weights | match.others, strict=False)
    absent = set(outcome.missing_keys)
    missing = [tie[0] for tie in _ties(own) if absent.issuperset(tie)]
    if keeps_frozen:
        missing = [name for name in missing if not _is_frozen(own[name])] or ([] if match.weights else missing)
    misfits.refuse_missing(missing, outcome.unexpected_keys, among="the model's weights", hint=_CHECK_THE_MODEL)
    misfits.warn_of_unused([*outcome.unexpected_keys, *match.beside], model="the model")


def read_weights(
    job: Job[Any], module: nn.Module, checkpoint: Shards, key: str | None, key_field: str
) -> dict[str, Tensor]:
    """Those of the module's that a checkpoint has, under each of their names. They must not be written to."""
    own = module.state_dict(keep_vars=True)
    match, weights, missing = (
        _matched(job, own, checkpoint, key, key_field, read_only=True, keeps_frozen=True),
        dict[str, Tensor](),
        [],
    )
    for tie in _ties(own):
        if saved := [match.weights[name] for name in tie if name in match.weights]:
            weights |= dict.fromkeys(tie, saved[0])
        elif not _is_frozen(own[tie[0]]):
            missing.append(tie[0])
    misfits.refuse_missing(missing, list(match.others), among="the model's weights", hint=_CHECK_THE_MODEL)
    return weights


def _matched(
    job: Job[Any],
    own: Mapping[str, Any],
    checkpoint: Shards,
    key: str | None,
    key_field: str,
    *,
    read_only: bool,
    keeps_frozen: bool,
) -> Match:
    ties = _ties(own)
    needed = [tie for tie in ties if not (keeps_frozen and _is_frozen(own[tie[0]]))] or ties
    match = find_weights(read_checkpoint(job, checkpoint, read_only=read_only), own, needed, key, key_field)
    misshapen = [(name, match.weights[name].shape, own[name].shape) for name in match.misshapen(own)]
    misfits.refuse_misshapen(misshapen, where="in the model", hint=_CHECK_THE_MODEL)
    _check_values(match, own)
    _check_ties(match, ties)
    if job.request.dtype is None:
        pairs = ((name, saved, own[name]) for name, saved in match.weights.items())
        dtypes = ((name, a.dtype, b.dtype) for name, a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor))
        misfits.warn_of_rounding(dtypes, whose="the model's")
    return match


def _is_frozen(weight: object) -> bool:
    return isinstance(weight, nn.Parameter) and not weight.requires_grad


def _only_copies(module: nn.Module) -> bool:
    """Whether only torch's own code loads it. Any other might change the checkpoint's tensors, or keep them."""
    return all(str(getattr(loader, "__module__", "")).startswith("torch.nn.") for loader in weight_loaders(module))


def _ties(own: Mapping[str, Any]) -> list[list[str]]:
    """The names of each weight: a checkpoint needs one of them."""
    names: dict[object, list[str]] = {}
    for name, value in own.items():
        if not name.endswith("num_batches_tracked"):  # BatchNorm does without it
            names.setdefault(id(value) if isinstance(value, Tensor) else name, []).append(name)
    return list(names.values())


def _check_values(match: Match, own: Mapping[str, Any]) -> None:
    for name, saved in match.weights.items():
        if isinstance(own[name], nn.Parameter):
            misfits.refuse_meta(name, saved)
            if own[name].is_floating_point():
                misfits.refuse_quantized(name, saved, built=str(own[name].dtype))


def _check_ties(match: Match, ties: Iterable[list[str]]) -> None:
    for tie in ties:
        given = [name for name in tie if name in match.weights]
        if not all(are_equal(match.weights[given[0]], match.weights[name]) for name in given[1:]):
            message = f"{listed(given)} are one tied weight in the model, but differ in the checkpoint."
            raise JobFailure("invalid_model", message, _CHECK_THE_MODEL, keys=given)
