"""How a layer tells `Taps` what its own evaluations and backward passes are for.

A rehearsal is work on the way to an answer: a solver's evaluation of a cell, or a product with its Jacobian. What
flows through a watched tensor then is no gradient. Both marks also serve as decorators.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Depths(threading.local):
    rehearsals = 0
    real_passes = 0


_depths = _Depths()


@contextmanager
def rehearsal() -> Iterator[None]:
    """Nothing in the block counts, not even a `real_pass`."""
    _depths.rehearsals += 1
    try:
        yield
    finally:
        _depths.rehearsals -= 1


@contextmanager
def real_pass() -> Iterator[None]:
    """An `autograd.grad` in the block carries a part of the running pass's gradient, as far as private inputs."""
    _depths.real_passes += 1
    try:
        yield
    finally:
        _depths.real_passes -= 1


def is_rehearsal() -> bool:
    return _depths.rehearsals > 0


def is_real_pass() -> bool:
    return _depths.real_passes > 0 and not is_rehearsal()
