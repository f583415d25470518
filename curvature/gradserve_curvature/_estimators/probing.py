"""The three ways to a trace or a diagonal, and which of them fits: every column, a sketch, or plain probes."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from gradserve_curvature._estimators.precision import Widenable
from gradserve_curvature._estimators.products import (
    Products,
    Progress,
    SymmetricOperator,
    check_budget,
    check_count,
    finished,
    resumed,
    row_bytes,
)
from gradserve_curvature._estimators.room import SURELY_FITS, make_room
from gradserve_curvature._estimators.sketch import SketchState
from gradserve_curvature._estimators.vectors import Draws, stacked
from gradserve_curvature._tensors.free_memory import free_memory
from gradserve_curvature._tensors.journal import Journal
from gradserve_curvature._tensors.spilling import Spill
from gradserve_curvature._tensors.state import State

Method = Literal["exact", "sketch", "probes"]
_MOST_SPILLED_BYTES = 2**32  # factoring a sketch reads it dozens of times, which is quick only from the page cache


@dataclass(eq=False)
class ColumnsState(State):
    """The exact diagonal, from one product for each column."""

    diagonal: Tensor
    filled: int = 0

    @property
    def is_done(self) -> bool:
        return self.filled == len(self.diagonal)

    def step(self, products: Products) -> None:
        first, size = self.filled, len(self.diagonal)
        units = self.diagonal.new_zeros(min(products.rows_in_a_pass, size - first), size)
        units.diagonal(first).fill_(1)
        self.diagonal[first : first + len(units)] = products(units).diagonal(first)
        self.filled += len(units)


@dataclass(eq=False)
class ProbesState(State):
    """For random signs ω, the mean of ω ⊙ Mω is the diagonal (Hutchinson, 1989; Bekas, Kokiopoulou and Saad, 2007)."""

    count: int
    seed: int
    total: Tensor | None  # of ω ⊙ Mω, if the diagonal is wanted
    by_parameter: list[Tensor] = field(default_factory=list)  # its sums, for each probe
    done: int = 0

    @property
    def is_done(self) -> bool:
        return self.done == self.count

    def step(self, products: Products) -> None:
        op, numbers = products.op, range(self.done, min(self.count, self.done + products.rows_in_a_pass))
        signs = stacked([Draws(op, self.seed).signs(number) for number in numbers])
        shares = products(signs).mul_(signs)
        if self.total is None:
            parts = shares.split([parameter.numel() for parameter in op.parameters.values()], 1)
            self.by_parameter.append(torch.stack([part.sum(1) for part in parts], 1).cpu().double())
        else:
            for row in shares:
                self.total += row
        self.done = numbers.stop


Probing = ColumnsState | SketchState | ProbesState
METHODS: dict[type, Method] = {ColumnsState: "exact", SketchState: "sketch", ProbesState: "probes"}


def with_least_noise(op: SymmetricOperator) -> AbstractContextManager[None]:
    """What a matrix can leave out off its diagonal changes only an estimate's error."""
    return op.for_its_diagonal() if isinstance(op, Widenable) else nullcontext()


def probed(
    op: SymmetricOperator,
    wanted: Literal["trace", "diagonal"],
    max_products: int,
    memory_budget: int | None,
    seed: int,
    progress: Progress | None,
    spill: Spill | None,
    journal: Journal,
) -> tuple[Probing, int]:
    """The finished state, and the products that it took. A sketch takes two for each probe, and needs two probes."""
    check_count("max_products", max_products, least=min(4, op.size))
    check_budget(memory_budget)
    count = op.size if max_products >= op.size else max_products // 2 * 2
    products, asked = (
        Products(op, count, progress, memory_budget, journal),
        f"{wanted} with max_products={max_products:,}",
    )

    def start() -> Probing:
        if count == op.size:
            return ColumnsState(torch.empty(op.size, dtype=op.dtype, device=op.device))
        probes, draws = count // 2, Draws(op, seed)
        long_bytes, small_bytes = 3 * probes * row_bytes(op), 8 * 8 * probes**2  # Ω, Q and Z; R and its like
        draw = draws.normal if wanted == "trace" else draws.signs
        if _fits(long_bytes + small_bytes, op, memory_budget):
            make_room(op, asked, "Lower max_products", vectors=2 * probes, host_bytes=small_bytes)
            return SketchState.start(products, draw, None)
        if spill and long_bytes <= min(spill.bytes, _MOST_SPILLED_BYTES) and _fits(small_bytes, op, memory_budget):
            return SketchState.start(products, draw, spill)
        make_room(op, asked, "Allow more memory", vectors=3)
        total = torch.zeros(op.size, dtype=op.dtype, device=op.device) if wanted == "diagonal" else None
        return ProbesState(count, seed, total)

    return finished(resumed(start, products), products), products.done


def _fits(needed: int, op: SymmetricOperator, memory_budget: int | None) -> bool:
    if memory_budget is not None:
        return needed <= memory_budget
    return needed <= SURELY_FITS or needed <= free_memory(op.device) // 2
