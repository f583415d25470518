"""The recording's saved tensors, inside a checkpoint or under any other `saved_tensors_hooks`.

The adjoint solve reads them in many backward passes, and a checkpoint would run the whole layer again for each.
"""

import weakref
from collections import deque
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradserve_layers._torch_internals import saved_tensor_hooks


class _Saved:
    tensor: Tensor | None = None

    def __init__(self, packed: object) -> None:
        self.packed = packed


def unpacked_together() -> AbstractContextManager[object]:
    """The hooks still pack each tensor. The first that is needed brings all back, while the graph lasts."""
    if (hooks := saved_tensor_hooks()) is None:
        return nullcontext()
    their_pack, their_unpack = hooks
    waiting: deque[weakref.ref[_Saved]] = deque()

    def pack(tensor: Tensor) -> _Saved:
        saved = _Saved(their_pack(tensor))
        waiting.append(weakref.ref(saved))
        return saved

    def unpack(wanted: _Saved) -> Tensor:
        while waiting:
            if (saved := waiting[0]()) is not None:
                saved.tensor = their_unpack(saved.packed).detach()
            waiting.popleft()
        assert wanted.tensor is not None
        return wanted.tensor

    return saved_tensors_hooks(pack, unpack)


def hidden_from_hooks() -> AbstractContextManager[object]:
    """For what a second run may not repeat, such as filling a cache. A checkpoint expects the same tensors again."""
    return nullcontext() if saved_tensor_hooks() is None else saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
