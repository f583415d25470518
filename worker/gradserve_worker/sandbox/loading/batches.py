"""A job's batches, each read from its file only when its turn comes."""

from collections.abc import Sequence
from typing import Any, overload

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.requests import Request
from gradserve_common.wire.trees import Tree
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.tensor_files import read_tensors
from gradserve_worker.sandbox.loading.torch_files import Stub


class Batches(Sequence[Tree]):
    """Keeps none of them, so memory does not grow with their number."""

    def __init__(self, job: Job[Request]) -> None:
        self._job = job

    def __len__(self) -> int:
        return len(self._job.request.data)

    @overload
    def __getitem__(self, index: int) -> Tree: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tree]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        batch = read_tensors(self._job, self._job.request.data[index], what=f"batch {index}", code="invalid_data")
        _refuse_objects(batch, index)
        return batch


def _refuse_objects(node: Tree, index: int) -> None:
    if isinstance(node, Stub):
        raise JobFailure(
            "invalid_data",
            f"Batch {index} holds a pickled {node.class_name}, which is not a tensor.",
            "Save a batch as a tensor, as (input, target) or as a dict of tensors.",
            batch=index,
        )
    if isinstance(node, dict | tuple | list):
        for item in node.values() if isinstance(node, dict) else node:
            _refuse_objects(item, index)
