"""The cheapest solver that makes headway: no single one is best for every cell, or for every sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from gradserve_layers._deq.solvers.anderson import Anderson
from gradserve_layers._deq.solvers.broyden import Broyden
from gradserve_layers._deq.solvers.fixed_point import FixedPoint
from gradserve_layers._deq.solvers.interface import Iterate, Rule, Task
from gradserve_layers._deq.solvers.single import Single

BUDGET_OF_ONE = 200  # what a solver gets by default when it is chosen alone
_LONGEST_WAIT = 100


@dataclass(frozen=True)
class Stage:
    """A rule keeps its turn while every `patience` steps shrink its best residual by the factor `gain`.

    Samples that are within the tolerance stay where they are. The others go on from `start`.
    """

    rule: Callable[[], Rule]
    patience: int
    gain: float
    start: Literal["latest", "best", "z0"]
    as_one_system: bool = False
    follows_the_flow: bool = False  # of plain iteration, so it is worth waiting for


def _stages(task: Task) -> list[Stage]:
    anderson = partial(Anderson, task.ranks)
    periodic = partial(anderson, memory=8, period=4, keeps_stable=not task.is_adjoint)
    if task.is_adjoint:
        quick = [Stage(periodic, 12, 0.6, "best"), Stage(anderson, 24, 0.7, "best"), Stage(Broyden, 32, 0.6, "best")]
    else:
        quick = [
            Stage(periodic, 30, 0.6, "latest", follows_the_flow=True),
            Stage(periodic, 30, 0.6, "latest", follows_the_flow=True, as_one_system=True),
            Stage(Broyden, 40, 0.6, "z0"),  # the best iterate may be a trap
            Stage(anderson, 24, 0.7, "best"),
        ]
    return [
        Stage(FixedPoint, 2, 0.4, "latest"),
        *quick,
        # Weights for each sample fail on a cell that mixes the samples, such as a graph network.
        Stage(anderson, 32, 0.6, "best", as_one_system=True),
        # Last, each from z0 with the budget that it has alone, if the stages above stall in time to leave that much.
        *(Stage(rule, BUDGET_OF_ONE, 1e-3, "z0") for rule in (Broyden, FixedPoint, anderson)),
    ]


class Auto:
    def __init__(self, task: Task) -> None:
        self._task, self._stages = task, _stages(task)
        self._z0: Tensor | None = None
        self._begin(0)

    def step(self, at: Iterate) -> Tensor:
        if self._z0 is None:
            self._z0, self._latest, self._best = at.z, at, at
        before, self._latest = self._latest, at
        if at.residual < self._best.residual:
            self._best = at
        stage, lows = self._stages[self._index], self._lows
        lows.append(min([at.residual, *lows[-1:]]))
        self._steps += 1
        if len(lows) > stage.patience and lows[-1] > stage.gain * lows[-1 - stage.patience]:
            if not self._is_on_its_way(before, at):
                return self.retreat()
            lows.clear()
        return self._solver.step(replace(at, settled=at.within(self._task.tol)) if self._index > 1 else at)

    def retreat(self) -> Tensor:
        assert self._z0 is not None
        self._begin(self._index + 1 if self._index + 1 < len(self._stages) else 1)
        start, latest = self._stages[self._index].start, self._latest
        if start == "latest" or (start == "best" and self._best is latest):
            return self._solver.step(latest)
        restart = self._z0 if start == "z0" else self._best.z
        return restart if self._task.mixes_samples else torch.where(latest.within(self._task.tol), latest.z, restart)

    def _begin(self, index: int) -> None:
        stage = self._stages[index]
        self._index, self._steps = index, 0
        self._solver = Single(stage.rule, as_one_system=stage.as_one_system or self._task.mixes_samples)
        self.name = self._solver.name
        self._lows: list[float] = []

    def _is_on_its_way(self, before: Iterate, at: Iterate) -> bool:
        """A sample that leaves an unstable point has a residual that grows for a while, in one steady direction."""
        task = self._task
        if not self._stages[self._index].follows_the_flow or self._steps > min(_LONGEST_WAIT, task.max_iter // 8):
            return False
        is_steady = torch.cosine_similarity(before.r, at.r, dim=1, eps=torch.finfo(at.r.dtype).tiny) > 0.9
        return task.ranks.any(bool((is_steady & ~at.within(task.tol)[:, 0]).any()))
