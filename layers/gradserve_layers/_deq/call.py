"""The way of one call: solve, record the cell at the fixed point, and attach the implicit derivative."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_layers._deq.adjoint import Product, phantom_adjoint, solve_adjoint
from gradserve_layers._deq.buffers import Buffers, writers
from gradserve_layers._deq.cell import SteadyCell
from gradserve_layers._deq.implicit import System, fixed_point
from gradserve_layers._deq.layout import Layout
from gradserve_layers._deq.options import Options
from gradserve_layers._deq.precision import autocast_eps, without_autocast
from gradserve_layers._deq.ranks import Ranks
from gradserve_layers._deq.recording import record
from gradserve_layers._deq.refusals import refuse_several_gradients
from gradserve_layers._deq.report import DEQReport
from gradserve_layers._deq.saved import hidden_from_hooks, unpacked_together
from gradserve_layers._deq.solvers import Task
from gradserve_layers._deq.solving import solve
from gradserve_layers._deq.verdict import judge
from gradserve_layers._rehearsal import rehearsal

State = Sequence[Tensor]


@dataclass(frozen=True)
class Recorded:
    """A call's graph, for the questions that may follow it."""

    system: System
    arguments: list[Tensor]  # the fixed point, and then what it depends on
    ranks: Ranks


class Call:
    def __init__(self, layer: nn.Module, cell: SteadyCell, x: Any, options: Options) -> None:
        self._layer: Any = layer
        self._cell, self._x, self._options = cell, x, options
        self.recorded: Recorded | None = None

    def run(self, z0: State, states_at: Sequence[int]) -> list[State]:
        """The intermediate states, and then the fixed point."""
        cell, x = self._cell, self._x
        with cell.held():
            first = cell.first(z0, x)
            dtypes = [torch.promote_types(a.dtype, b.dtype) for a, b in zip(z0, first, strict=True)]
            layout = Layout([part.to(dtype) for part, dtype in zip(z0, dtypes, strict=True)])
            task, start = self._task(layout), layout.join(z0)
            point = self._solve(layout, start, layout.join(first), task)
            cell.steady(point, x)
            states = self._plain_iterates(layout.split(start), states_at) if states_at else []
            if torch.is_grad_enabled():
                point = self._differentiable(point, layout, task)
            elif cell.ranks.any(bool(states) or cell.buffers.would_change()):
                cell.final(point, x)
        return [*states, point]

    def _task(self, layout: Layout) -> Task:
        options, cell = self._options, self._cell
        return Task(
            solver=options.solver,
            tol=options.tol,
            max_iter=options.max_iter,
            is_adjoint=False,
            widths=layout.widths,
            mixes_samples=cell.mixes_samples,
            ranks=cell.ranks,
            eps=max(autocast_eps(layout.device), *(torch.finfo(dtype).eps for dtype in layout.dtypes)),
            overflows_early=False,
        )

    def _solve(self, layout: Layout, z0: Tensor, first: Tensor, task: Task) -> State:
        with torch.no_grad(), without_autocast(layout.device), rehearsal():
            solution = solve(lambda z: layout.join(self._cell.rehearse(layout.split(z), self._x)), z0, first, task)
        self._layer.report = DEQReport(forward=solution.report)
        judge(solution, task, warn=self._options.on_unconverged == "warn", layer=self._layer)
        return [part.detach() for part in layout.split(solution.z)]

    def _plain_iterates(self, z0: State, counts: Sequence[int]) -> list[State]:
        """The states after so many evaluations. With phantom gradients, each has the graph of only its last few."""
        if (kept := self._options.phantom_steps) is None:
            return self._iterated(z0, counts)
        skipped = [max(count - kept, 0) for count in counts]
        with torch.no_grad():
            starts = self._iterated(z0, skipped)
        return [self._iterated(z, [count - done])[0] for z, done, count in zip(starts, skipped, counts, strict=True)]

    def _iterated(self, z: State, counts: Sequence[int]) -> list[State]:
        states = []
        for done, count in pairwise([0, *counts]):
            for _ in range(count - done):
                z = self._cell.rehearse(z, self._x)
            states.append(z)
        return states

    def _differentiable(self, point: State, layout: Layout, forward: Task) -> State:
        cell, options = self._cell, self._options
        task = replace(
            forward,
            solver=options.backward_solver,
            tol=options.backward_tol,
            max_iter=options.backward_max_iter,
            is_adjoint=True,
            overflows_early=torch.float16 in {*cell.reads.dtypes, *layout.dtypes},
        )
        adjoint = _Adjoint(self._layer, writers(cell.buffers.latest), task, options)
        with unpacked_together():
            recording = record(cell, point, self._x)
            system = System(recording.graph, layout, adjoint, recording.complete)
            if recording.dependencies or not recording.complete:
                point = fixed_point(system, point, recording.dependencies, recording.outputs)
        self.recorded = Recorded(system, [*point, *recording.dependencies], cell.ranks)
        if cell.keeps_tensors:
            with hidden_from_hooks(), rehearsal():  # only what the loss reads of it counts
                cell.final(point, self._x)
        return point


class _Adjoint:
    """The layer holds its latest graph, so the graph holds modules weakly: Python cannot collect such a cycle."""

    def __init__(self, layer: nn.Module, with_statistics: set[nn.Module], task: Task, options: Options) -> None:
        self._layer, self._with_statistics = weakref.ref(layer), weakref.WeakSet(with_statistics)
        self._task, self._options = task, options

    def __call__(self, product: Product, g: Tensor) -> Tensor:
        layer: Any = self._layer()
        refuse_several_gradients(g, layer)
        steps = self._options.phantom_steps
        # A checkpoint inside the cell runs its part again for each product.
        with without_autocast(g.device), Buffers(self._with_statistics).copied():
            if steps is None:
                solution = solve_adjoint(product, g, self._task)
            else:
                solution = phantom_adjoint(product, g, steps, self._task)
        if layer is not None:
            layer.report = replace(layer.report, backward=solution.report)
        judge(solution, self._task, warn=self._options.on_unconverged == "warn", layer=layer)
        return solution.z
