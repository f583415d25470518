"""An operation in place on a view hides its node, as `Hardsigmoid(inplace=True)` after a `Linear` does.

So in a graph that has one, it is hardsigmoid's backward kernel that is replaced, for as long as a pass makes a graph.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from gradserve_curvature._exact.overriding import autograd_keys, library_of_overrides
from gradserve_curvature._exact.shared import Shared

_has_been_seen = False


def note(is_seen: bool = True) -> None:
    global _has_been_seen
    _has_been_seen = is_seen


def differentiable_backward() -> AbstractContextManager[object]:
    return _replaced if _has_been_seen else nullcontext()


def _hardsigmoid_backward(g: Tensor, x: Tensor) -> Tensor:
    return g * (x.abs() < 3) / 6


@contextmanager
def _replacing() -> Iterator[None]:
    with library_of_overrides() as library:
        for key in autograd_keys():
            library.impl("hardsigmoid_backward", _hardsigmoid_backward, key)
        yield


_replaced = Shared(_replacing)
