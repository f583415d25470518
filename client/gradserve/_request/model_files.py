"""The files that a path stands for: a package's code, a checkpoint's shards."""

import io
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gradserve._request.inputs import FilePath
from gradserve._request.payloads import Payload, from_path, from_pieces
from gradserve.errors import RequestError

SETTINGS_SUFFIXES, MAX_SETTINGS_BYTES = {".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt"}, 2**20
# The first that a folder has. A saved model often lies there in two formats, and beside its optimizer's state.
WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("*.safetensors.index.json", "*.index.json", "*.safetensors", "pytorch_model*.bin"),
)
ANY_WEIGHTS = (*WEIGHTS, "*.pt", "*.pth", "*.bin", "*.ckpt", "*.npz")


def code_file(path: FilePath) -> Payload:
    """A file as it is, or a folder as a zip whose bytes depend only on its files' names and contents."""
    if not is_folder(path):
        return from_path(path)
    folder = absolute(path)
    files = list(code_in(folder))
    if not any(file.suffix == ".py" for file in files):
        raise RequestError(f"The folder {path} has no .py file. Give the folder or the file that holds the code.")
    return zipped(files, folder.parent, folder.name)


def zipped(files: Iterable[Path], root: Path, name: str) -> Payload:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for file in sorted(files):
            member = zipfile.ZipInfo(file.relative_to(root).as_posix())
            member.create_system = 3  # Unix, wherever it is zipped
            archive.writestr(member, b"".join(from_path(file).pieces()))
    return from_pieces(lambda: [buffer.getvalue()], f"{name}.zip")


def shard_paths(path: FilePath, patterns: tuple[str, ...] = ANY_WEIGHTS) -> list[Path]:
    """The weights in a folder, the shards that an index lists, or else the file itself."""
    given = Path(path).expanduser()
    if is_folder(given):
        if patterns is WEIGHTS:
            if (given / "adapter_config.json").exists():
                raise RequestError(
                    f"The folder {path} has a PEFT adapter beside its model, and a worker would leave the adapter out. "
                    "Save the merged model, or load it and send the nn.Module."
                )
            if named := _weights_named_by_config(given):
                return shard_paths(named)
        for pattern in patterns:
            if found := sorted(file for file in given.glob(pattern) if not file.name.startswith(".")):
                return [shard for file in found for shard in shard_paths(file)]
        raise RequestError(f"The folder {path} has no weights, such as model.safetensors. Name the checkpoint's file.")
    if not given.name.endswith(".index.json"):
        return [given]
    index = read_json(given)
    names = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(names, dict) or not names:
        raise RequestError(f"{path} has no weight_map, so it lists no shards. Give the shards themselves.")
    shards = sorted({str(name) for name in names.values()})
    # An index that came with a download must not choose other files of this machine to send.
    if outside := [name for name in shards if Path(name).anchor or ".." in Path(name).parts]:
        raise RequestError(f"{path} lists {outside[0]}, which is outside its folder. Give the shards themselves.")
    if absent := [name for name in shards if not (given.parent / name).exists()]:
        raise RequestError(
            f"{path} lists {len(shards)} shards, and its folder lacks {len(absent)}, such as {absent[0]}. "
            "Download or save the model again."
        )
    return [given.parent / name for name in shards]


def _weights_named_by_config(folder: Path) -> Path | None:
    """`from_pretrained` takes this file before any other."""
    try:
        name = json.loads((folder / "config.json").read_bytes())["transformers_weights"]
    except (OSError, ValueError, TypeError, KeyError):
        return None
    if name and (not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts):
        raise RequestError(f"The config in {folder} names the weights {name}, outside its folder. Give the checkpoint.")
    return folder / name if name else None


def in_natural_order(files: Iterable[Path]) -> list[Path]:
    """By name, with step2 before step10."""
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(30), file.name), file.name))


def read_json(path: FilePath) -> Any:
    try:
        return json.loads(b"".join(from_path(path).pieces()))
    except ValueError as error:
        raise RequestError(f"{path} is not JSON: {error}.") from None


def absolute(path: FilePath) -> Path:
    """Without following links, whose names are those that the code imports."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def is_folder(path: FilePath) -> bool:
    return os.path.isdir(Path(path).expanduser())  # noqa: PTH112 (Path.is_dir raises where reading has words for it)


def code_in(folder: Path) -> Iterator[Path]:
    """Python files and small settings: not data, weights, hidden files or a virtual environment."""
    for place, folders, names in os.walk(folder):
        if {"pyvenv.cfg", "conda-meta"} & {*names, *folders}:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name != "node_modules"]
        for file in (Path(place, name) for name in names if not name.startswith(".")):
            is_settings = file.suffix in SETTINGS_SUFFIXES
            if file.is_file() and (file.suffix == ".py" or (is_settings and file.stat().st_size <= MAX_SETTINGS_BYTES)):
                yield file
