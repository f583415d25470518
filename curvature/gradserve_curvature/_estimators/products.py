"""What an estimator needs of a matrix, and the count of its products."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from gradserve_curvature._errors import DataError, ModelError, NonFiniteError
from gradserve_curvature._tensors.journal import NO_JOURNAL, Journal
from gradserve_curvature._tensors.trees import Tree

Progress = Callable[[int, int], None]  # told the products done, and the most there can be

_MOST_ROWS_IN_A_PASS = 32
_MOST_BYTES_IN_A_PASS = 2**28
_ROWS_IN_A_TIMED_PASS = 4  # until one has been timed
COPIES_OF_A_ROW_IN_A_PASS = 4


class SymmetricOperator(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """In the order of a flat vector."""

    def apply(self, rows: Tensor, /) -> Tensor:
        """(k, size) to (k, size), in one pass over the data."""

    def flatten(self, vector: Tree, /) -> Tensor:
        """A vector in any form as (size,), or a stack of them as (k, size)."""

    def unflatten(self, flat: Tensor, /) -> dict[str, Tensor]:
        """By name, with the leading axes kept."""


class Products:
    """Multiplies rows by the matrix, counts them and reports the count."""

    def __init__(
        self,
        op: SymmetricOperator,
        most: int,
        progress: Progress | None,
        memory_budget: int | None = None,
        journal: Journal = NO_JOURNAL,
    ) -> None:
        self.op, self.most, self.done, self._progress, self.journal = op, most, 0, progress, journal
        room = _MOST_BYTES_IN_A_PASS
        if memory_budget is not None:
            room = min(room, memory_budget // 2 // COPIES_OF_A_ROW_IN_A_PASS)
        self._fitting = max(1, min(_MOST_ROWS_IN_A_PASS, room // max(1, row_bytes(op))))
        self._is_timed = math.isfinite(journal.seconds_between_saves)
        self.rows_in_a_pass = min(self._fitting, _ROWS_IN_A_TIMED_PASS) if self._is_timed else self._fitting

    @property
    def left(self) -> int:
        return self.most - self.done

    def go_on_with(self, op: SymmetricOperator, more: int) -> None:
        """For `more` products of the same matrix in another precision, which come on top of the most."""
        self.op, self.most = op, max(self.most, self.done + more)

    def __call__(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """The products, in `out` or a new tensor, which the caller may overwrite."""
        if out is None and len(rows) <= self._fitting:
            images = self._in_one_pass(rows)
            is_shared = images.untyped_storage().data_ptr() == rows.untyped_storage().data_ptr()
            return images.to(rows.dtype, copy=is_shared)
        images = torch.empty_like(rows) if out is None else out
        for first in range(0, len(rows), self._fitting):
            images[first : first + self._fitting] = self._in_one_pass(rows[first : first + self._fitting])
        return images

    def _in_one_pass(self, rows: Tensor) -> Tensor:
        started = time.monotonic()
        images = self.op.apply(rows).detach()
        if not _is_finite(images):
            raise NonFiniteError(
                f"A product with the matrix is NaN or infinite, after {self.done} that were finite.",
                "Look for overflow, which a wider dtype may cure.",
                products=self.done,
            )
        self.done += len(rows)
        if self._is_timed:  # work is saved only between two passes
            in_time = len(rows) * self.journal.seconds_between_saves / 2 / max(time.monotonic() - started, 1e-6)
            self.rows_in_a_pass = max(1, min(self._fitting, int(in_time)))
        if self._progress is not None:
            self._progress(self.done, self.most)
        return images


class Iteration(Protocol):
    """A solver's state. It can be saved between any two steps."""

    @property
    def is_done(self) -> bool: ...

    def step(self, products: Products, /) -> None: ...


_State = TypeVar("_State")
_Iteration = TypeVar("_Iteration", bound=Iteration)


def resumed(start: Callable[[], _State], products: Products) -> _State:
    """The state that the journal has, or else a new one."""
    state: _State
    state, products.done = products.journal.recall(_name_in_journal(products)) or (start(), products.done)
    return state


def offer(state: object, products: Products) -> None:
    products.journal.offer(_name_in_journal(products), lambda: (state, products.done))


def finished(iteration: _Iteration, products: Products) -> _Iteration:
    while not iteration.is_done:
        iteration.step(products)
        offer(iteration, products)
    return iteration


def _name_in_journal(products: Products) -> str:
    return f"iteration in {products.op.dtype}"


def row_bytes(op: SymmetricOperator) -> int:
    return op.size * op.dtype.itemsize


def flatten_finite(op: SymmetricOperator, name: str, vector: Tree) -> Tensor:
    try:
        flat = op.flatten(vector).detach()
    except DataError as error:
        if name == "vector":
            raise
        raise DataError(f"In {name}: {error.message}", error.hint, **error.details) from None
    if not _is_finite(flat):
        count = int((~flat.isfinite()).sum())
        raise NonFiniteError(
            f"The {name} is NaN or infinite in {count} entries.", "Look at how it was computed.", count=count
        )
    return flat


def one_vector(op: SymmetricOperator, name: str, vector: Tree) -> Tensor:
    rows: Tensor = torch.atleast_2d(flatten_finite(op, name, vector))
    if len(rows) != 1:
        raise DataError(f"The {name} is a stack of {len(rows)} vectors.", "Give one, shaped like the parameters.")
    return rows[0]


def check_budget(memory_budget: int | None) -> None:
    if memory_budget is not None:
        check_count("memory_budget", memory_budget, least=0)


def check_count(name: str, value: int, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ModelError(f"{name} is {value!r}.", f"Give a whole number of at least {least}.", option=name)


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())  # the sum is quick, but may itself overflow
