"""What may stand for a model, a function or data, besides the things themselves."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from gradserve._request.payloads import Payload
from gradserve_common.batches.reading import UnclearData, Use

FilePath = str | os.PathLike[str]
Checkpoint = FilePath | Sequence[FilePath] | Mapping[str, Any]


@dataclass(frozen=True)
class Source:
    """`name` in a `.py` file, or in a package: a folder or a zip.

    As a model it is called with `args` and `kwargs`, and given `checkpoint`: a file, a state dict, or shards as a list,
    a folder or a `*.index.json`.
    As a `loss` or an `objective` it is the function itself.
    """

    path: FilePath
    name: str
    _: KW_ONLY
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    checkpoint_key: str | None = None


@dataclass(frozen=True)
class Pickled:
    """The file that `torch.save(model)` wrote. `source` is the file, folder or zip that defines its classes."""

    path: FilePath
    _: KW_ONLY
    source: FilePath | None = None
    checkpoint_key: str | None = None


@dataclass(frozen=True)
class Layers:
    """A stack of `torch.nn` modules, such as `[{"type": "Linear", "args": [64, 10]}]`, or a JSON file of one."""

    layers: Sequence[Mapping[str, Any]] | FilePath
    _: KW_ONLY
    checkpoint: Checkpoint | None = None
    checkpoint_key: str | None = None


@dataclass(frozen=True)
class Pretrained:
    """The folder that `save_pretrained` wrote, or its `config.json`.

    `checkpoint` replaces the folder's weights, and `architecture` the class that the config names.
    """

    path: FilePath
    _: KW_ONLY
    checkpoint: Checkpoint | None = None
    architecture: str | None = None


@dataclass(frozen=True, repr=False)
class Uploaded:
    """Batches that the service has, for any number of jobs. Index or slice it to use some of them."""

    payloads: tuple[Payload, ...]
    doubts: Mapping[Use, UnclearData] = field(default_factory=dict, compare=False)
    """For each use of them, why the data might have been meant otherwise."""
    is_shuffled: bool = False

    def __len__(self) -> int:
        return len(self.payloads)

    def __getitem__(self, index: int | slice) -> "Uploaded":
        chosen = self.payloads[index] if isinstance(index, slice) else (self.payloads[index],)
        return Uploaded(chosen, is_shuffled=self.is_shuffled)

    def __iter__(self) -> Iterator["Uploaded"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<Uploaded: {len(self)} batches, {sum(payload.size for payload in self.payloads):,} bytes>"
