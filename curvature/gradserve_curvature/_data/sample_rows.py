"""Which rows are a sample's: axis 0 holds the samples in order, each with equally many rows."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass

from torch import Tensor

from gradserve_curvature._data.batches import Batch, lengths
from gradserve_curvature._data.cuts import count_samples
from gradserve_curvature._errors import ModelError
from gradserve_curvature._tensors.trees import Tree, leaves, map_leaves


def sample_count(batch: Batch) -> int:
    sizes = lengths(batch.input)
    return 0 if sizes and not any(sizes) else count_samples(batch.sent)


def by_sample(tensor: Tensor, count: int, role: str) -> Tensor:
    """Shaped (samples, rows of each, …)."""
    if not _has_rows(tensor, count):
        raise ModelError(
            f"The batch has {count} samples, but the {role} has shape {tuple(tensor.shape)}, "
            "whose first axis cannot be shared out among them.",
            "Put the samples on axis 0 of the input and the output, as batch_first=True does, with equally many rows "
            "for each; or send batches of one sample.",
            samples=count,
            shape=list(tensor.shape),
        )
    return tensor.reshape(count, len(tensor) // count, *tensor.shape[1:])


def rows_of_samples(output: Tensor, count: int) -> Tensor:
    """Shaped (samples, entries of each)."""
    return output.reshape(1, -1) if count == 1 else by_sample(output, count, "output").flatten(1)


def samples_of(tree: Tree, count: int) -> Iterator[Tree]:
    """Each sample's rows, as a batch of one. A tensor that has no such rows goes whole to every sample."""
    rows = {path: leaf.split(len(leaf) // count) for path, leaf in leaves(tree) if _has_rows(leaf, count) and len(leaf)}
    if not rows and tree is not None:
        raise ModelError(
            f"The batch has {count} samples, but the loss reads something with no tensor that has rows for each.",
            "Return tensors, alone or in tuples and mappings, with the samples on axis 0; or set output_key.",
            samples=count,
        )

    def take(sample: int) -> Tree:
        return _rebuilt(tree, map_leaves(lambda path, tensor: rows[path][sample] if path in rows else tensor, tree))

    return map(take, range(count))


def _rebuilt(original: Tree, plain: Tree) -> Tree:
    """A mapping that is also a dataclass, as Hugging Face's outputs are, is read by attribute too."""
    return type(original)(**plain) if isinstance(original, Mapping) and is_dataclass(original) else plain


def _has_rows(tensor: Tensor, count: int) -> bool:
    return tensor.ndim > 0 and len(tensor) % count == 0
