"""The whole model's gradient against finite differences, with any of the suspects taken out."""

import math
from collections.abc import Callable, Mapping, Set
from functools import partial

from torch import Tensor

from gradserve_worker.messages import Code
from gradserve_worker.sandbox.checking.differences import Noise, Verdict, confirmed, judge, magnitude, products
from gradserve_worker.sandbox.checking.graphs import nodes_behind
from gradserve_worker.sandbox.checking.subject import Gradients, Subject
from gradserve_worker.sandbox.checking.tracing import Trace
from gradserve_worker.sandbox.diagnosis.retracing import is_faulty

TOLERANCE = 2e-6
Exposure = Callable[[Trace], list[Tensor]]


class Comparison:
    def __init__(self, subject: Subject, code: Mapping[str, Code], on_trial: Callable[[], None]) -> None:
        self.subject, self._code, self._on_trial = subject, code, on_trial
        self._point = {name: variable.detach().clone() for name, variable in subject.variables.items()}
        self.overwritten: list[str] = []  # by the forward pass, so that they cannot be moved
        self.has_dropped_nans = False

    def move_off_kinks(self) -> None:
        sent, noise = self._point, Noise(self.subject.seed + 1)
        self._point = {name: noise.near(value) for name, value in sent.items()}
        try:
            is_usable = not is_faulty(self.evaluate())
        except (RuntimeError, ValueError, AssertionError):  # the model insists on some constraint
            is_usable = False
        if not is_usable:
            self._point = sent
            self.evaluate()
        self.overwritten = [
            name for name, variable in self.subject.variables.items() if not variable.equal(self._point[name])
        ]

    def evaluate(self, out: Set[object] = frozenset()) -> Tensor:
        trace = Trace(self.subject.model, self._code, out)
        with trace.installed():
            return self._forward(trace, {}, 0.0)

    def trace(self) -> tuple[Trace, Tensor, Gradients]:
        trace = Trace(self.subject.model, self._code)
        with trace.installed():
            value = self._forward(trace, {}, 0.0)
            return trace, value, self._gradients(value)

    def compare(self, out: Set[object], exposure: Exposure = lambda _: [], *, at_borders: bool = False) -> Verdict:
        """Of a random projection of the exposed tensors, plus the loss unless they are those at borders."""
        self._on_trial()
        first, noise = (
            Trace(self.subject.model, self._code, out, copies_borders=at_borders),
            Noise(self.subject.seed + 2),
        )
        with first.installed():
            loss = self._forward(first, {}, 0.0)
            size = magnitude(loss)
            weights = [
                noise.like(part) * size / magnitude(part) / math.sqrt(part.numel() or 1) for part in exposure(first)
            ]

            def total(loss: Tensor, trace: Trace) -> Tensor:
                pairs = zip(weights, exposure(trace), strict=False)
                terms = (products(w, part).nan_to_num(0, 0, 0).sum() for w, part in pairs if w.shape == part.shape)
                return sum(terms, loss.new_zeros(()) if at_borders else loss)

            value = total(loss, first)
            gradients = self._gradients(value)

        def value_at(directions: dict[str, Tensor], step: float) -> float:
            trace = Trace(self.subject.model, self._code, out, first, copies_borders=at_borders)
            with trace.installed():
                return total(self._forward(trace, directions, step), trace).item()

        def trial(attempt: int) -> Verdict:
            directions = self._directions(first, attempt)
            terms = (
                products(gradient, directions[name]) for name, gradient in gradients.items() if gradient is not None
            )
            return judge(partial(value_at, directions), value.item(), terms, TOLERANCE, size * math.sqrt(len(weights)))

        return confirmed(trial)

    def gradients_near(self, held: Set[object], step: float) -> Gradients:
        """A step along one fixed direction, with these cuts giving the values that they have at the point."""
        first = Trace(self.subject.model, self._code, held)
        with first.installed():
            self._forward(first, {}, 0.0)
        trace = Trace(self.subject.model, self._code, held, first)
        with trace.installed():
            return self._gradients(self._forward(trace, self._directions(first, 0), step))

    def _directions(self, trace: Trace, attempt: int) -> dict[str, Tensor]:
        noise, directions = Noise(self.subject.seed + 3 + attempt), {}
        for name, variable in self.subject.variables.items():
            directions[name] = noise.direction(self._point[name]) * (name not in self.overwritten)
            for table, row in trace.padding:  # that row is a constant by design
                if table is variable:
                    directions[name][row] = 0
        return directions

    def _forward(self, trace: Trace, directions: dict[str, Tensor], step: float) -> Tensor:
        for name, variable in self.subject.variables.items():
            variable.data.copy_(self._point[name])
            if directions:
                variable.data.add_(directions[name], alpha=step)
        with trace:
            value = self.subject.evaluate()
        trace.finish()
        return value

    def _gradients(self, value: Tensor) -> Gradients:
        """A NaN in the backward pass is a finding of its own. It is dropped, so that it hides no other."""
        gradients = self.subject.gradients(value)
        if not any(gradient is not None and is_faulty(gradient) for gradient in gradients.values()):
            return gradients
        self.has_dropped_nans = True
        for node in nodes_behind([value]):
            node.register_hook(
                lambda results, _: tuple(result if result is None else result.nan_to_num(0, 0, 0) for result in results)
            )
        return self.subject.gradients(value)
