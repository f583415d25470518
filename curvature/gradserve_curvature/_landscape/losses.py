"""The loss at many weights, from one pass over the data. Each batch has the same random numbers at all of them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_curvature._errors import DataError
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.metrics import require_same_metrics
from gradserve_curvature._loss.named import Term
from gradserve_curvature._loss.own import OwnLoss
from gradserve_curvature._loss.weights import Weighing
from gradserve_curvature._model_state.buffers import ScratchBuffers
from gradserve_curvature._sweep.sweep import batches_of, prepare_pass
from gradserve_curvature._sweep.totals import mean_over_nothing
from gradserve_curvature._tensors.out_of_memory import is_machines_fault
from gradserve_curvature._tensors.state import State
from gradserve_curvature._tensors.trees import Tree

Point = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""Writes its chosen parameters into the tensors given, and returns any buffers that it has."""


@dataclass(eq=False)
class PointSums(State):
    losses: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    weight: float = 0.0
    is_mean: bool = False
    batches: int = 0

    def value(self) -> "PointSums":
        return self

    def merge(self, later: Any, /) -> None:
        if self.metrics and later.metrics:
            require_same_metrics(self.metrics, later.metrics)
        self.losses += later.losses
        self.metrics |= {name: self.metrics.get(name, 0) + part for name, part in later.metrics.items()}
        self.weight, self.batches = self.weight + later.weight, self.batches + later.batches
        self.is_mean |= later.is_mean


def losses_at(of: DataLoss, points: Sequence[Point], resources: Resources) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss over the data at each point, and an objective's metrics, in float64."""
    sums, division = PointSums(torch.zeros(len(points), dtype=torch.float64, device="cpu")), resources.division
    name = division.of_share("losses")

    def add() -> None:
        if (earlier := division.journal.recall(name)) is not None:
            sums.merge(earlier)
        for index, of_batch in enumerate(_Pass(of, points, resources).batches(sums.batches)):
            if index >= sums.batches:
                sums.merge(of_batch)
                division.journal.offer(name, sums.value)

    def finish() -> tuple[Tensor, dict[str, Tensor]]:
        if not sums.batches:
            raise DataError("The data has no batches.", "Give a list or a DataLoader: a generator is spent.")
        if sums.is_mean and not sums.weight:
            raise mean_over_nothing()
        divisor = sums.weight if sums.is_mean else 1.0
        return sums.losses / divisor, {name: total / divisor for name, total in sums.metrics.items()}

    return division.total("losses", sums, add, finish, is_last=True)


class _Way(Enum):
    """To run the model. The quickest comes first."""

    CHANNELS_LAST = auto()  # a CPU's convolutions then reorder nothing, but a `view` may fail
    NO_GRAPH = auto()
    WITH_GRAPH = auto()  # for a model or a loss that differentiates


class _Pass:
    def __init__(self, of: DataLoss, points: Sequence[Point], resources: Resources) -> None:
        self._of, self._points, self._resources = of, points, resources
        self._modules = list(of.model.modules())
        self._scratch, self._weighed, self._loss = ScratchBuffers(self._modules), of.batch_loss(), of.batch_loss()
        if isinstance(self._loss, OwnLoss):  # only its value is read
            self._loss.weighing, self._loss.is_alone = Weighing(), lambda: True
        kernels = {id(module.weight) for module in self._modules if isinstance(module, nn.Conv2d)}
        self._kernels = [name for name, x in of.parameters.items() if id(x) in kernels and _suits_channels_last(x)]
        self._take(_Way.CHANNELS_LAST if self._kernels else _Way.NO_GRAPH)
        self._has_tried_layout = False

    def batches(self, done: int) -> Iterator[PointSums | None]:
        """The first `done` are only weighed."""
        with ExitStack() as undo:
            prepare_pass(undo, self._of, self._scratch, self._modules, order=1)
            for index, sent in enumerate(batches_of(self._of)):
                try:
                    weighed = self._weigh(sent, index)
                    yield None if index < done else self._batch(sent, index, weighed)
                except DataError as error:
                    error.in_batch(index)
                    raise

    def _weigh(self, sent: Tree, index: int) -> tuple[float, float] | None:
        """The scale and the weight of a loss of the user's are read off its graph, at the model's own weights."""
        if not isinstance(self._weighed, OwnLoss):
            return None
        batch = self._weighed.read(sent)
        self._of.reseed(index)
        term = self._weighed(batch)
        self._scratch.reset()
        return 0.0 if self._weighed.is_mean and not term.weight else term.scale, term.weight

    def _batch(self, sent: Tree, index: int, weighed: tuple[float, float] | None) -> PointSums:
        sums = PointSums(torch.zeros(len(self._points), dtype=torch.float64, device="cpu"), batches=1)
        sums.is_mean = self._weighed.is_mean
        if weighed is not None and not weighed[0]:
            return sums
        if self._way is _Way.CHANNELS_LAST and not self._has_tried_layout:
            self._try_layout(sent, index)
        batches = max(index + 1, length_hint(self._of.batches))
        for number, point in enumerate(self._points):
            term = self._in_some_way(sent, index, point)
            scale, sums.weight = weighed or (term.scale, term.weight)
            sums.losses[number] = scale * term.value.item()
            if number:
                require_same_metrics(sums.metrics, term.metrics)
            for name, value in term.metrics.items():
                sums.metrics.setdefault(name, torch.zeros_like(sums.losses))[number] = scale * value
            self._resources.report("losses", index * len(self._points) + number + 1, batches * len(self._points))
        return sums

    def _try_layout(self, sent: Tree, index: int) -> None:
        """Dropout's masks, for one, follow the layout. At one point alone, a branch of zero weights could hide that."""

        def losses() -> list[float]:
            points = self._points[0], self._points[len(self._points) // 2]
            return [self._in_some_way(sent, index, point).value.item() for point in points]

        self._has_tried_layout, quick = True, losses()
        if self._way is _Way.CHANNELS_LAST:
            self._take(_Way.NO_GRAPH)
            if all(math.isclose(*pair, rel_tol=2e-6) for pair in zip(quick, losses(), strict=True)):
                self._take(_Way.CHANNELS_LAST)

    def _take(self, way: _Way) -> None:
        self._way = way
        self._weights = {name: torch.empty_like(parameter.detach()) for name, parameter in self._of.parameters.items()}
        for name in self._kernels if way is _Way.CHANNELS_LAST else ():
            self._weights[name] = self._weights[name].contiguous(memory_format=torch.channels_last)

    def _in_some_way(self, sent: Tree, index: int, point: Point) -> Term:
        while True:
            try:
                with self._at(point), torch.set_grad_enabled(self._way is _Way.WITH_GRAPH):
                    batch = self._loss.read(sent)
                    self._of.reseed(index)
                    term = self._loss(batch)
                return term._replace(value=term.value.detach(), output=None)
            except Exception as error:
                if self._way is _Way.WITH_GRAPH or is_machines_fault(error):
                    raise
            self._take(_Way(self._way.value + 1))

    @contextmanager
    def _at(self, point: Point) -> Iterator[None]:
        parameters = self._of.parameters
        own = [parameter.data for parameter in parameters.values()]
        try:
            with torch.no_grad():
                for name, values in point(self._weights).items():
                    self._of.model.get_buffer(name).copy_(values)
            for parameter, weights in zip(parameters.values(), self._weights.values(), strict=True):
                parameter.data = weights
            yield
        finally:
            for parameter, data in zip(parameters.values(), own, strict=True):
                parameter.data = data
            self._scratch.reset()


def _suits_channels_last(kernel: Tensor) -> bool:
    return kernel.is_cpu and kernel.dtype is torch.float32
