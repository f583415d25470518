"""The results of one job over many checkpoints."""

import math
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, overload

from gradserve._results import summary
from gradserve._results.base import Result
from gradserve._results.plot import Plot
from gradserve.errors import GradserveError, RequestError
from gradserve_common.protocol.plots import MAX_SERIES, Panel, PlotData, Series, label, thinned
from gradserve_common.protocol.registry import KINDS
from gradserve_common.protocol.text import listed, plain

if TYPE_CHECKING:
    from torch import Tensor


class Sweep(Sequence[Any]):
    """What `Client.sweep` gives: a result for each checkpoint, in order. In place of one that failed stands its error.

    Args:
        kind: Of the jobs.
        names: Of the checkpoints.
        outcomes: Each one's result, or its error.

    Examples:
        >>> sweep = client.sweep("eigen", model, data, checkpoints="run/", loss="mse")
        >>> {name: result.eigenvalues[0] for name, result in sweep.results.items()}
    """

    def __init__(self, kind: str, names: Sequence[str], outcomes: Sequence[Result | GradserveError]) -> None:
        self.kind, self.names, self._outcomes = kind, list(names), list(outcomes)

    def __len__(self) -> int:
        return len(self._outcomes)

    @overload
    def __getitem__(self, index: int) -> Any: ...

    @overload
    def __getitem__(self, index: slice) -> "Sweep": ...

    def __getitem__(self, index: int | slice) -> Any:
        outcome = self._outcomes[index]
        return Sweep(self.kind, self.names[index], self._outcomes[index]) if isinstance(index, slice) else outcome

    def __repr__(self) -> str:
        failed = f", of which {len(self.errors)} failed" if self.errors else ""
        return f"<Sweep of {self.kind} over {len(self)} checkpoints{failed}>"

    def __str__(self) -> str:
        width = max(map(len, self.names), default=0)
        lines = [f"  {name:{width}}  {self._line(outcome)}" for name, outcome in self._named()]
        return plain("\n".join([f"{self.kind} over {len(self)} checkpoints", *lines]))

    @property
    def results(self) -> dict[str, Result]:
        """Of the checkpoints that succeeded, by name."""
        return {name: outcome for name, outcome in self._named() if isinstance(outcome, Result)}

    @property
    def errors(self) -> dict[str, GradserveError]:
        """Of those that failed, by name."""
        return {name: outcome for name, outcome in self._named() if not isinstance(outcome, Result)}

    def plot(self, path: str | PathLike[str] | None = None, *, value: str | None = None) -> Plot:
        """The curve over the checkpoints, which shows itself in a notebook.

        Args:
            path: Where to save it too, as SVG, PNG or PDF.
            value: What to show, such as "loss", by default the kind's own answer. A few numbers get a curve each, and
                more are shown as their norm.

        Examples:
            >>> sweep.plot("sharpness.svg")
        """
        value, shown = value or self._usual_value(), list(thinned(list(self._named())))
        curves: dict[str, list[tuple[int, float]]] = {}
        for place, (_, outcome) in enumerate(shown, 1):
            for name, number in _numbers(outcome, value).items() if isinstance(outcome, Result) else ():
                curves.setdefault(name, []).extend([(place, number)] if math.isfinite(number) else [])
        series = [
            Series(label=label(name), x=[x for x, _ in points], y=[y for _, y in points])
            for name, points in list(curves.items())[:MAX_SERIES]
            if points
        ]
        if not series:
            raise RequestError(f"No result of this sweep has a finite {value!r} to show.", code="not_found")
        names, title = [label(name) for name, _ in shown], label(f"{self.kind} over {len(self)} checkpoints")
        panel = Panel(title=title, x_label="checkpoint", y_label=label(value), names=names, series=series)
        plot = Plot(PlotData(version=1, panels=[panel]))
        if path is not None:
            plot.save(path)
        return plot

    def sum_scores(self, weights: Sequence[float] | None = None) -> "Tensor":
        """The sum of the checkpoints' scores. With `method="dot"` and the learning rates as weights, that is TracIn.

        Args:
            weights: One for each checkpoint. By default 1.

        Examples:
            >>> sweep = client.sweep("attribution", model, data, checkpoints="run/", queries=queries, loss="mse")
            >>> sweep.sum_scores()
        """
        if self.errors or not self.results:
            raise RequestError(
                f"The sum would lack {listed(list(self.errors)) or 'every checkpoint'}, which failed. "
                "Run it again, or add up the scores of sweep.results yourself."
            )
        results = list(self.results.values())
        if "scores" not in results[0].tensors:
            raise RequestError(f"A sweep of {self.kind} has no scores. Sweep attribution or self_influence.")
        if "indices" in results[0].tensors:
            raise RequestError("With top_k or bottom_k, each checkpoint keeps other samples' scores. Leave it out.")
        if weights is not None and len(weights) != len(self):
            raise RequestError(f"weights: there are {len(weights)}, for {len(self)} checkpoints.")
        total: Tensor = results[0].scores.new_zeros(results[0].scores.shape)
        for number, result in enumerate(results):
            total.add_(result.scores, alpha=1.0 if weights is None else float(weights[number]))
        return total

    def _named(self) -> Iterator[tuple[str, Result | GradserveError]]:
        return zip(self.names, self._outcomes, strict=True)

    def _usual_value(self) -> str:
        usual = KINDS[self.kind].curve if self.kind in KINDS else "loss"
        first = next(iter(self.results.values()), None)
        return usual if first is None or usual in first._returned() else next(iter(first.tensors or first.values))

    def _line(self, outcome: Result | GradserveError) -> str:
        if not isinstance(outcome, Result):
            return f"{outcome.code}: {outcome.message}"
        value = self._usual_value()
        return "  ".join(f"{name or value} {summary.brief(x)}" for name, x in _numbers(outcome, value).items())


def _numbers(result: Result, name: str) -> dict[str, float]:
    """By what to call each curve."""
    returned = result._returned()
    if name not in returned:
        raise RequestError(f"value: a {result.record.kind} result has no {name!r}. It has: {', '.join(returned)}.")
    value = result.values.get(name, returned[name])
    if isinstance(value, Mapping) and all(isinstance(entry, int | float) for entry in value.values()):
        return {str(key): float(entry) for key, entry in value.items()}
    if isinstance(value, list) and all(isinstance(entry, int | float) for entry in value):
        return {f"#{rank}" if len(value) > 1 else "": float(entry) for rank, entry in enumerate(value, 1)}
    if isinstance(value, int | float):
        return {"": float(value)}
    from gradserve_common.wire.trees import flatten

    norms = [
        float(part.abs().double().norm()) for part in flatten(returned[name])[0].values() if part.dtype.itemsize > 1
    ]
    return {f"norm of {name}": math.hypot(*norms)} if norms else {}
