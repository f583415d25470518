"""The batches in what someone pickled: one or a list of them, with tensors or plain lists of numbers."""

from contextlib import suppress

import numpy as np
import torch
from torch.utils.data import default_collate

from gradserve_common.batches.reading import Use, batches_in, names_a_target
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire.trees import Tree
from gradserve_curvature import is_out_of_memory


def batches_in_file(saved: Tree, what: str, use: Use) -> list[Tree]:
    """An objective gets each batch as it was saved."""
    if not isinstance(saved, tuple | list) or not _holds_tensor(saved):
        batches = [saved]
    elif isinstance(saved, list) and all(isinstance(item, dict | tuple | list) and _is_sample(item) for item in saved):
        batches = [_stacked(saved, what)]
    else:
        batches = list(batches_in(saved, use))
    return batches if use is Use.OBJECTIVE else [_with_tensors(batch, what) for batch in batches]


def _is_sample(item: Tree) -> bool:
    """As `list(dataset)` gives: its target is one number, with no axis of samples."""
    targets = [value for key, value in item.items() if names_a_target(key)] if isinstance(item, dict) else item[1:2]
    return any(
        isinstance(target, int | float) or (isinstance(target, torch.Tensor) and target.ndim == 0) for target in targets
    )


def _stacked(samples: list[Tree], what: str) -> Tree:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        message = f"{what.capitalize()} is a list of single samples that cannot be stacked: {error}."
        raise JobFailure("invalid_data", message, "Pad them to one shape, or save batches.", file=what) from None


def _holds_tensor(node: Tree) -> bool:
    if isinstance(node, dict | tuple | list):
        return any(map(_holds_tensor, node.values() if isinstance(node, dict) else node))
    return isinstance(node, torch.Tensor)


def _with_tensors(batch: Tree, what: str) -> Tree:
    """Lists of numbers become tensors in the target, and everywhere in a batch that has no tensor at all.

    Elsewhere `forward` may want the list itself.
    """
    everywhere = not _holds_tensor(batch)
    if isinstance(batch, dict):
        batch = {key.decode("latin1") if isinstance(key, bytes) else key: item for key, item in batch.items()}
        return {
            key: _tensor(item, what, repr(key)) if everywhere or names_a_target(key) else item
            for key, item in batch.items()
        }
    if isinstance(batch, tuple | list) and len(batch) == 2:
        if not everywhere:
            return batch[0], _tensor(batch[1], what, "target")
        if isinstance(batch, tuple):  # a list of two lists may as well be two samples
            return _tensor(batch[0], what, "input"), _tensor(batch[1], what, "target")
    return batch


def _tensor(item: Tree, what: str, name: str) -> Tree:
    if not isinstance(item, list) or _holds_tensor(item):
        return item
    with suppress(ValueError):
        array = np.array(item)
        return torch.from_numpy(array) if array.dtype.kind in "bif" else item
    message = f"{what.capitalize()} has rows of different lengths in its {name}."
    raise JobFailure("invalid_data", message, "Pad them to one length, or put them in different batches.", file=what)
