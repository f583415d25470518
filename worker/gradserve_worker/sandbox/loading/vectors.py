"""Parameter-shaped and input-shaped values, such as the vector of a product."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.files import Shards, Tensors
from gradserve_common.wire.trees import Tree, flatten, rebuild
from gradserve_curvature import Curvature, count_samples
from gradserve_worker.sandbox.faults.dispatch import tensors_in
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.loading.files.reading import read_tensors

FLAT_NAMES = frozenset({"arr_0", "flat", "tensor", "v", "vector"})


def read_vector(job: Job[Any], file: Tensors | None, field: str, parameters: Collection[str] = ()) -> Tree:
    """The tree in the request's `field`, with its shards merged by key."""
    if file is None:
        return None
    if not isinstance(file, Shards) or file.shards is None:
        return _unnamed(read_tensors(job, file, what=f"the {field}", code="invalid_data"), parameters)
    merged: dict[str, Tree] = {}
    for index, shard in enumerate(file.shards):
        entries = read_tensors(job, shard, what=f"shard {index} of the {field}", code="invalid_data")
        if shard.key is not None:
            entries = {shard.key: entries}
        elif len(file.shards) == 1:
            return _unnamed(entries, parameters)
        if not isinstance(entries, Mapping):
            message = f"Shard {index} of the {field} has no names to be merged by."
            raise JobFailure("invalid_data", message, "Key every shard by the parameters' names.", shard=index)
        if repeated := sorted(map(str, merged.keys() & entries.keys())):
            message = f"Shard {index} of the {field} repeats {repeated[0]!r} from an earlier shard."
            raise JobFailure("invalid_data", message, "Put each name in one shard only.", shard=index, key=repeated[0])
        merged.update(entries)
    return merged


def read_preconditioner(job: Job[Any], matrix: Curvature) -> Tree:
    """It may be an optimizer's, and so have entries for parameters that `params` leaves out."""
    vector = read_vector(job, job.request.preconditioner, "preconditioner", matrix.parameters)
    if not isinstance(vector, Mapping):
        return vector
    left_out = {name for name, _ in matrix.of.model.named_parameters()} - matrix.parameters.keys()
    return {name: part for name, part in vector.items() if name not in left_out}


def read_input_vector(job: Job[Any]) -> Tree:
    """Of a share, only its own rows. The pass checks them against its batches, so a wrong count cannot go unseen."""
    vector = read_vector(job, job.request.input_vector, "input_vector")
    if vector is None or job.share is None:
        return vector
    batches, (parts, layout) = Batches(job), flatten(vector)
    first = sum(map(count_samples, batches.before_share()))
    rows = slice(first, None if job.share.is_last else first + sum(map(count_samples, batches)))
    samples = {(tensor.ndim, tensor.shape[1:]) for tensor in tensors_in(next(iter(batches)))}
    is_stack = any(part.ndim > 1 and (part.ndim, part.shape[1:]) not in samples for part in parts.values())
    return rebuild(
        {name: part[:, rows] if is_stack else torch.atleast_1d(part)[rows] for name, part in parts.items()}, layout
    )


def _unnamed(tree: Tree, parameters: Collection[str]) -> Tree:
    """Drop the names that a file format forces on a flat tensor or a list, such as `numpy.savez`'s `arr_0`."""
    if isinstance(tree, Mapping) and len(tree) == 1 and (name := next(iter(tree))) in FLAT_NAMES - set(parameters):
        return tree[name]
    if isinstance(tree, Mapping) and len(tree) > 1 and tree.keys() == {f"arr_{at}" for at in range(len(tree))}:
        return [tree[f"arr_{at}"] for at in range(len(tree))]
    return tree
