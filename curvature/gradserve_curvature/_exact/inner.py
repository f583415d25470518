"""A record of the custom Functions that the user's own code has differentiated through. It holds no graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from gradserve_curvature._exact.nodes import needs_audit, nodes_behind, nodes_from
from gradserve_curvature._torch_internals import function_of

_RESULT = "gradserve.inner_derivative"  # in the metadata of a result's node


@dataclass
class _Use:
    first_pass: int
    leaves: set[int] = field(default_factory=set)  # the ids of those that the Function's inputs depend on
    has_varying_gradient: bool = False


class InnerDerivatives:
    def __init__(self) -> None:
        self.unfollowed: set[str] = set()
        """The names of those that forward mode, `torch.func` or TorchScript differentiated, which we cannot follow."""
        self._uses: dict[type, _Use] = {}
        self._passes = 0
        self._has_untraceable_result = False

    @property
    def functions(self) -> list[type]:
        return list(self._uses)

    def note_pass(self, ran: Mapping[Any, bool], results: Sequence[Tensor | None]) -> None:
        """One with `create_graph`. For each custom node that it ran, `ran` says whether its gradient has a graph."""
        self._passes += 1
        for function in dict.fromkeys(map(function_of, ran)):
            use = self._uses.setdefault(function, _Use(self._passes))
            nodes = [node for node in ran if function_of(node) is function]
            use.leaves |= {id(node.variable) for node in nodes_from(nodes) if hasattr(node, "variable")}
            use.has_varying_gradient |= any(ran[node] for node in nodes)
        if self._uses:
            ends: list[Any] = [result.grad_fn for result in results if result is not None]
            self._has_untraceable_result |= not ends or None in ends
            for node in filter(None, ends):
                node.metadata[_RESULT] = True

    def differentiated_again(self, loss: Tensor, variables: Iterable[Tensor]) -> dict[type, bool]:
        """The Functions whose backward a derivative of `loss` goes through, and whether only by way of its gradient."""
        if not self._uses:
            return {}
        if not self._has_untraceable_result and not any(_RESULT in node.metadata for node in nodes_behind([loss])):
            return {}
        chosen, found = set(map(id, variables)), {}
        for function, use in self._uses.items():
            if use.leaves & chosen or use.first_pass < self._passes:
                found[function] = False
            elif use.has_varying_gradient:
                found[function] = True
        return found


class _Record:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.seen, self.thread, self.modules = InnerDerivatives(), get_ident(), modules


_records: list[_Record] = []  # one for each pass over data that is under way


def keep_record(undo: ExitStack, modules: Sequence[nn.Module]) -> None:
    record = _Record(modules)
    _records.append(record)
    undo.callback(_records.remove, record)


def running_modules() -> list[nn.Module]:
    return [module for record in _records if record.thread == get_ident() for module in record.modules]


def take_inner_derivatives() -> InnerDerivatives:
    """Those since this thread's pass last asked."""
    record = next((record for record in reversed(_records) if record.thread == get_ident()), None) or _Record(())
    seen, record.seen = record.seen, InnerDerivatives()
    return seen


def run_recorded(custom_nodes: list[Any], run: Callable[[], Any]) -> Any:
    ran: dict[Any, bool] = {}

    def note(node: Any, given: Sequence[Tensor | None]) -> None:
        ran[node] = any(gradient is not None and gradient.requires_grad for gradient in given)

    with ExitStack() as hooks:
        for node in filter(needs_audit, custom_nodes):
            hooks.enter_context(node.register_prehook(partial(note, node)))
        results = run()
    for record in _records:
        record.seen.note_pass(ran, results or ())
    return results


def note_unfollowed(nodes: Iterable[Any]) -> None:
    names = {function_of(node).__name__.removesuffix("Generated") for node in filter(needs_audit, nodes)}
    for record in _records:
        record.seen.unfollowed |= names
