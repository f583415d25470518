"""What our layers inside a model have to say: their reports, and which of them an error comes from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.reports import worse
from gradserve_curvature.hosting import Journal
from gradserve_layers import DEQ, LayerError, Reversible


class LayerReports:
    """By each layer's name in the model. One that is the model, or wraps it, is `deq` or `reversible`."""

    def __init__(self, model: nn.Module, wrapper: nn.Module | None = None) -> None:
        modules = list(model.named_modules())
        if wrapper is not None:
            inside = set(model.modules()) - {wrapper}
            modules += [("", layer) for layer in wrapper.modules() if layer not in inside]
        self._names = {
            layer: name or ("deq" if isinstance(layer, DEQ) else "reversible")
            for name, layer in modules
            if isinstance(layer, DEQ | Reversible)
        }
        self.done = 0
        self.worst: dict[str, Any] = {}

    def carry_on(self, journal: Journal) -> None:
        """From the batches of an earlier run, and into a later one."""
        if self._names:
            self.worst.update(journal.noted("layers' reports") or {})
            journal.note("layers' reports", self.worst)

    def after_batch(self, done: int) -> None:
        self.done = done
        for layer, name in self._names.items():
            self.worst[name] = worse(self.worst.get(name), asdict(layer.report))

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except LayerError as error:
            name = next((name for layer, name in self._names.items() if layer is error.layer), None)
            place = f"Batch {self.done}" + (f", layer {name}" if name else "")
            details = error.details | {"batch": self.done} | ({"layer": name} if name else {})
            raise JobFailure(error.code, f"{place}: {error.message}", error.hint, **details) from error


def take_residuals(reports: dict[str, Any]) -> dict[str, list[float]]:
    """Removes each solve's residuals, which are too many for a record, and returns them by layer and direction."""
    taken = {}
    for layer, report in reports.items():
        for direction, solve in report.items():
            if isinstance(solve, dict) and (residuals := solve.pop("residuals", None)):
                taken[f"{layer}, {direction}"] = residuals
    return taken
