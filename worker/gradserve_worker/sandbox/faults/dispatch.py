"""Looking at each operator that torch runs, in the forward pass and the backward, on any of the engine's threads."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, UntypedStorage

from gradserve_worker.sandbox.torch_internals import DispatchMode

Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class EachOperator(DispatchMode):
    """Has `call` run each one."""

    supports_higher_order_operators = True

    def __init__(self, call: Call) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})


def tensors_in(tree: object) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(item)


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # sparse tensors and the wrappers of torch.func have none
        return None
