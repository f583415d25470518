"""The gradient through an invertible model, whose activations are rebuilt instead of stored."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from typing import Any

from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.kinds.invertible import InvertibleRequest
from gradserve_layers import Reversible, ReversibleReport
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes.merging import in_shares
from gradserve_worker.sandbox.passes.through_layer import gradient_through
from gradserve_worker.sandbox.torch_internals import (
    backward_hook_tables,
    child_table,
    forward_hooks,
    forward_pre_hooks,
)


class _Chain(Reversible):
    """Networks one after another. No tape spans two of them, so each is held to its own settings alone."""

    @property
    def report(self) -> ReversibleReport:  # type: ignore[override]
        reports = [stage.report for stage in self if isinstance(stage, Reversible)]
        return max(
            reports, key=lambda report: -1 if report.reconstruction_error is None else report.reconstruction_error
        )

    def forward(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _in_turn(list(self), x, args, kwargs)

    def inverse(self, y: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _in_turn([stage.inverse for stage in reversed(self.blocks)], y, args, kwargs)


class _Inverted(_Chain):
    def forward(self, y: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.inverse(y, *args, **kwargs)


class _Hooked(_Chain):
    """Calls a Sequential, so that its hooks run, with `network` in the place of its `forward`."""

    def __init__(self, sequential: nn.Module, network: Reversible) -> None:
        super().__init__(network)
        self._hooked = (sequential,)  # in a tuple, or it would become a block

    def forward(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        (sequential,) = self._hooked
        vars(sequential)["forward"] = super().forward
        try:
            return sequential(x, *args, **kwargs)
        finally:
            del vars(sequential)["forward"]


def _in_turn(stages: list[Any], x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    total = 0
    for stage in stages:
        x = stage(x, *args, **kwargs)
        if kwargs.get("logdet"):
            x, logdet = x
            total = total + logdet
    return (x, total) if kwargs.get("logdet") else x


@in_shares
def run(job: Job[InvertibleRequest]) -> Outcome:
    request, loss = job.request, load_loss(job, wrt=None)
    options = request.model_dump(include={"exact", "tol"}, exclude_none=True)
    with ExitStack() as undo:
        layer = _network(loss.model, "", options, undo)
        outcome = gradient_through(job, loss, layer if request.direction == "forward" else _Inverted(layer))
    outcome.values["reconstruction_error"] = outcome.values["reports"]["reversible"]["reconstruction_error"]
    return outcome


def _network(module: nn.Module, name: str, options: dict[str, Any], undo: ExitStack) -> Reversible:
    """A Reversible runs as itself. Its settings hold where the job gives none."""
    if isinstance(module, Reversible):
        for option, value in options.items():
            undo.callback(setattr, module, option, getattr(module, option))
            setattr(module, option, value)
        return module
    stages: list[Reversible] = []
    parts = _children(module, name) if _is_bare_sequence(module) else [(name, _checked(module, name))]
    for stands_alone, group in groupby(parts, lambda part: _stands_alone(part[1])):
        if stands_alone:
            stages += [_network(part, path, options, undo) for path, part in group]
        else:
            stages.append(Reversible(**options))
            child_table(stages[-1]).update({path or "0": part for path, part in group})  # errors use the model's names
    network = _Chain(*stages) if len(stages) > 1 else stages[0] if stages else Reversible(**options)
    return _Hooked(module, network) if _is_bare_sequence(module) and _has_hooks(module) else network


def _children(sequence: Any, name: str) -> Iterator[tuple[str, nn.Module]]:
    # Not `children()`, which skips a block that is used twice.
    for key, child in zip(child_table(sequence), sequence, strict=False):
        path = f"{name}.{key}".lstrip(".")
        if not _is_bare_sequence(child):
            yield path, _checked(child, path)
        elif _has_hooks(child):
            yield path, child
        else:
            yield from _children(child, path)


def _stands_alone(part: nn.Module) -> bool:
    return isinstance(part, Reversible) or _is_bare_sequence(part)


def _is_bare_sequence(module: nn.Module) -> bool:
    """It calls its children in turn, and has no `inverse` of its own."""
    in_turn = getattr(getattr(module, "forward", None), "__func__", None) is nn.Sequential.forward
    return in_turn and not callable(getattr(module, "inverse", None))


def _has_hooks(module: nn.Module) -> bool:
    tables = (forward_hooks(module), forward_pre_hooks(module), *backward_hook_tables(module))
    return any(tables) or type(module).__call__ is not nn.Module.__call__


def _checked(module: nn.Module, name: str) -> nn.Module:
    if not callable(getattr(module, "inverse", None)):
        raise JobFailure(
            "invalid_model",
            f"{f'The block {name}' if name else 'The model'} ({type(module).__name__}) has no method `inverse`.",
            "Send a module with `inverse`, or a Sequential of such. To mix in other layers, put a "
            "gradserve_layers.Reversible inside your model, and use the kind `grad`.",
            block=name,
        )
    return module
