"""What may stand for a model, a function or data, besides the things themselves."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from gradserve._request.payloads import Payload
from gradserve_common.batches.reading import UnclearData, Use
from gradserve_common.protocol.files import TABLE_BATCH_SIZE

FilePath = str | os.PathLike[str]
Checkpoint = FilePath | Sequence[FilePath] | Mapping[str, Any]


@dataclass(frozen=True)
class Source:
    """Code in a `.py` file, or in a package. As a model it is called; as a loss it is the function itself.

    Args:
        path: The file, or the package as a folder or a zip.
        name: Such as `Net`, or in a package `nets.resnet:build`.
        args: For the call that builds a model.
        kwargs: Likewise.
        checkpoint: The weights: a file, a state dict, or shards as a list, a folder or a `*.index.json`.
        checkpoint_key: Which weights, if the checkpoint has several sets.

    Examples:
        >>> model = gradserve.Source("net.py", "Net", kwargs={"width": 64}, checkpoint="net.pt")
        >>> client.grad(model, "batch.npz", loss=gradserve.Source("net.py", "focal_loss"))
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
    """A model as `torch.save(model)` wrote it.

    Args:
        path: The file.
        source: The file, folder or zip that defines its classes.
        checkpoint_key: Which model, if the file holds several.

    Examples:
        >>> gradserve.Pickled("model.pt", source="net.py")
    """

    path: FilePath
    _: KW_ONLY
    source: FilePath | None = None
    checkpoint_key: str | None = None


@dataclass(frozen=True)
class Layers:
    """A stack of `torch.nn` modules, which needs no code.

    Args:
        layers: Each with its `type`, and any `args`, `kwargs` and `name`; or a JSON file of them.
        checkpoint: The weights: a file, a state dict, or shards as a list, a folder or a `*.index.json`.
        checkpoint_key: Which weights, if the checkpoint has several sets.

    Examples:
        >>> gradserve.Layers([{"type": "Linear", "args": [64, 10]}, {"type": "Tanh"}], checkpoint="net.pt")
    """

    layers: Sequence[Mapping[str, Any]] | FilePath
    _: KW_ONLY
    checkpoint: Checkpoint | None = None
    checkpoint_key: str | None = None


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model, as `save_pretrained` wrote it.

    Args:
        path: The folder, or its `config.json`.
        checkpoint: Weights in place of the folder's.
        architecture: A class of transformers, in place of the one that the config names.

    Examples:
        >>> gradserve.Pretrained("checkpoints/step-500")
    """

    path: FilePath
    _: KW_ONLY
    checkpoint: Checkpoint | None = None
    architecture: str | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """Rows of numbers as batches of `(input, target)`. The worker reads it, so no library is needed here.

    Args:
        path_or_frame: A CSV or Parquet file, or a DataFrame of pandas, Polars or Arrow.
        target: The column to predict, or a list of them. In a file, the header is the first row that holds it.
        batch_size: The rows in each batch.
        columns: The inputs, in the model's order. By default all the other columns.
        decimal: "." or ",", for a file in which every number could be read both ways, as 1,234 can.

    Examples:
        >>> client.grad(model, gradserve.Table("houses.csv", target="price"), loss="mse")
    """

    path_or_frame: Any
    target: str | Sequence[str] | None = None
    batch_size: int = TABLE_BATCH_SIZE
    _: KW_ONLY
    columns: Sequence[str] | None = None
    decimal: Literal[".", ","] | None = None


@dataclass(frozen=True, repr=False)
class Uploaded:
    """Batches that the service has, for any number of jobs. `Client.upload` makes one.

    Index or slice it to use some of them.

    Args:
        payloads: The batches' files.
        doubts: For each use of them, why the data might have been meant otherwise.
        is_shuffled: Whether they came from a loader that shuffles.

    Examples:
        >>> batches = client.upload(loader)
        >>> client.grad(model, batches[:10], loss="mse")
    """

    payloads: tuple[Payload, ...]
    doubts: Mapping[Use, UnclearData] = field(default_factory=dict, compare=False)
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
