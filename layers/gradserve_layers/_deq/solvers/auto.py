"""The cheapest solver that makes headway: no single one is best for every cell."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from gradserve_layers._deq.solvers.anderson import Anderson
from gradserve_layers._deq.solvers.broyden import Broyden
from gradserve_layers._deq.solvers.fixed_point import FixedPoint
from gradserve_layers._deq.solvers.interface import Iterate, Solver


@dataclass(frozen=True)
class Stage:
    """A solver keeps its turn while every `patience` steps shrink its best residual by the factor `gain`."""

    solver: Callable[[], Solver]
    patience: int
    gain: float
    as_one_system: bool = False


STAGES = (
    Stage(FixedPoint, patience=2, gain=0.4),
    Stage(partial(Anderson, memory=8, period=4), patience=12, gain=0.6),
    Stage(Anderson, patience=24, gain=0.7),
    Stage(Broyden, patience=32, gain=0.6),
    # Weights for each sample fail on a cell that mixes the samples, such as a graph network.
    Stage(Anderson, patience=32, gain=0.6, as_one_system=True),
)


class Auto:
    name = "auto"

    def __init__(self) -> None:
        self._best: Iterate | None = None
        self._begin(0)

    def step(self, at: Iterate) -> Tensor:
        if self._best is None or at.residual < self._best.residual:
            self._best = at
        stage, lows = STAGES[self._index], self._lows
        lows.append(min([at.residual, *lows[-1:]]))
        if len(lows) > stage.patience and lows[-1] > stage.gain * lows[-1 - stage.patience]:
            return self.retreat()
        return self._step(at)

    def retreat(self) -> Tensor:
        assert self._best is not None
        self._begin(self._index + 1 if self._index + 1 < len(STAGES) else 1)
        return self._step(self._best)

    def _begin(self, index: int) -> None:
        self._index, self._solver = index, STAGES[index].solver()
        self.name = self._solver.name
        self._lows: list[float] = []

    def _step(self, at: Iterate) -> Tensor:
        return self._solver.step(at.as_one_system() if STAGES[self._index].as_one_system else at).reshape_as(at.z)
