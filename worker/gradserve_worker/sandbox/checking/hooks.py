"""Backward hooks, on tensors, parameters and modules, which may change the gradients that pass them."""

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

from torch import nn

from gradserve_common.wire.torch_internals import hook_table
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.checking.differences import Verdict
from gradserve_worker.sandbox.checking.findings import Findings, Layer, Site
from gradserve_worker.sandbox.diagnosis.retracing import definition_of
from gradserve_worker.sandbox.torch_internals import accumulation_hook_table, backward_hook_tables

HINT = (
    "This may be meant, as in clipping or scaling. If not, have the hook return None and leave its argument as it is. "
    "To clip, call clip_grad_norm_ after the backward pass."
)


class Hooks:
    def __init__(self, model: nn.Module, code: Mapping[str, Code], out: Set[object]) -> None:
        self._model, self._code, self._out = model, code, out
        self.sites: dict[object, Site] = {}

    def seen(self, hook: Any, site: Site) -> Any:
        """The hook to run in its place."""
        function = getattr(hook, "func", None) or getattr(hook, "hook", hook)  # within a partial, or torch's wrapper
        key = "hook", getattr(function, "__code__", type(function))
        self.sites.setdefault(key, site._replace(frames=[*definition_of(function, self._code), *site.frames]))
        return (lambda *_: None) if key in self._out else hook

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Takes in those that were there before the forward pass."""
        held = []
        for name, module in self._model.named_modules():
            site = Site((), Layer(name, type(module).__name__))
            tables: list[Any] = [*backward_hook_tables(module)]
            for parameter in module.parameters(recurse=False):
                tables += [hook_table(parameter), accumulation_hook_table(parameter)]
            for table in filter(None, tables):
                held.append((table, dict(table)))
                table.update({key: self.seen(hook, site) for key, hook in table.items()})
        try:
            yield
        finally:
            for table, hooks in reversed(held):
                table.update({key: hook for key, hook in hooks.items() if key in table})


def report_hook(site: Site, verdict: Verdict, findings: Findings) -> None:
    message = f"A backward hook{{at}} changes the gradient: {verdict}."
    findings.add("hook_changes_gradient", message, HINT, site, "", **verdict.figures)
