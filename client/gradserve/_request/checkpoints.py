"""The checkpoints of a training run: a folder of them, or a list."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gradserve._request.inputs import Checkpoint
from gradserve._request.model_files import ANY_WEIGHTS, in_natural_order, is_folder, shard_paths
from gradserve.errors import RequestError

# What lies beside checkpoints. Any other file is taken for one, and so fails by name if it is not.
_OTHER_FILES = (
    *(f"*.{suffix}" for suffix in ("json", "jsonl", "yaml", "yml", "toml", "ini", "cfg", "txt", "log", "out", "err")),
    *(f"*.{suffix}" for suffix in ("md", "csv", "tsv", "py", "ipynb", "sh", "png", "jpg", "svg", "pdf", "jinja")),
    *(
        "*tfevents*",
        "training_args.bin",
        "optimizer.*",
        "scheduler.pt",
        "scaler.pt",
        "rng_state*",
        "tokenizer.*",
        "spiece.model",
    ),
    *("readme*", "thumbs.db"),
)


class Named(NamedTuple):
    name: str
    checkpoint: Checkpoint


def checkpoints_in(given: Any, field: str) -> list[Named]:
    if isinstance(given, str | os.PathLike):
        return [Named(path.name, path) for path in _in_folder(Path(given).expanduser(), field)]
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise RequestError(
            f"{field}: expected a folder, or a list of paths or state dicts, not a {type(given).__name__}."
        )
    named = (_named(number, item, field) for number, item in enumerate(given))
    found = [copy.deepcopy(entry) for entry in named] if isinstance(given, Iterator) else list(named)  # it may train on
    _refuse_shared_memory(found, field)
    if not found:
        raise RequestError(f"{field}: the list is empty.")
    if len({name for name, _ in found}) < len(found):  # as in a/model.pt and b/model.pt
        return [Named(f"{number}-{name}", checkpoint) for number, (name, checkpoint) in enumerate(found)]
    return found


def _named(number: int, item: Any, field: str) -> Named:
    if isinstance(item, str | os.PathLike):
        return Named(Path(item).name, item)
    if hasattr(item, "state_dict"):
        return Named(str(number), item.state_dict())
    is_shards = isinstance(item, list | tuple) and item and all(isinstance(shard, str | os.PathLike) for shard in item)
    if not (isinstance(item, Mapping) or is_shards):
        raise RequestError(f"{field}[{number}]: expected a path or a state dict, not a {type(item).__name__}.")
    return Named(str(number), item)


def _refuse_shared_memory(found: list[Named], field: str) -> None:
    """`state_dict()` copies nothing, so those of a run would all have its last weights."""
    first: dict[tuple[int, ...], Named] = {}
    for entry in found:
        addresses = tuple(_addresses(entry.checkpoint))
        if addresses and (earlier := first.setdefault(addresses, entry)).checkpoint is not entry.checkpoint:
            raise RequestError(
                f"{field}: items {earlier.name} and {entry.name} share their memory, so they are the same weights. "
                "Keep copy.deepcopy(model.state_dict()) at each step."
            )


def _addresses(node: Any) -> Iterator[int]:
    if isinstance(node, Mapping):
        for item in node.values():
            yield from _addresses(item)
    elif hasattr(node, "data_ptr") and not node.is_sparse:
        yield node.data_ptr()


def _in_folder(folder: Path, field: str) -> list[Path]:
    if not is_folder(folder):
        raise RequestError(f"{field}: {folder} is not a folder. Give the folder of the checkpoints, or a list of them.")
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise RequestError(f"{field}: cannot read {folder}: {error.strerror}.") from None
    indexes = [entry for entry in entries if entry.name.endswith(".index.json")]
    shards = {shard for index in indexes for shard in shard_paths(index)}
    found = [*indexes, *(entry for entry in entries if entry not in shards and _is_checkpoint(entry))]
    if not found:
        raise RequestError(f"{field}: the folder {folder} has no checkpoints, such as epoch1.pt or checkpoint-100/.")
    return in_natural_order(found)


def _is_checkpoint(entry: Path) -> bool:
    if is_folder(entry):
        return any(next(entry.glob(pattern), None) for pattern in ANY_WEIGHTS)
    return not any(map(Path(entry.name.lower()).match, _OTHER_FILES))
