"""Notices when the user's own code differentiates, as a PINN, a gradient penalty or a force field does.

What we then ask for is a derivative of a higher order than it seems, and nothing tells how much higher.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from gradserve_curvature._errors import NotDifferentiableError
from gradserve_curvature._exact import in_place_on_views
from gradserve_curvature._exact.engine import starting_own_pass
from gradserve_curvature._exact.fault import ANY_ORDER
from gradserve_curvature._exact.inner import InnerDerivatives
from gradserve_curvature._exact.mending import mend, mend_once
from gradserve_curvature._exact.nodes import needs_audit, nodes_from, root_of
from gradserve_curvature._exact.overriding import formulas_in_place
from gradserve_curvature._exact.shared import Shared
from gradserve_curvature._torch_internals import BACKWARD_ENTRY, TRANSFORM_ENTRY, function_of, in_func_transform


class _Watch:
    def __init__(self) -> None:
        self.seen, self.thread = InnerDerivatives(), get_ident()


_watches: list[_Watch] = []


def use_exact_derivatives(undo: ExitStack, modules: Sequence[nn.Module]) -> None:
    """Until `undo` closes, the derivatives that any code takes are right. Then torch is as it was."""
    watch = _Watch()
    _watches.append(watch)
    undo.callback(_watches.remove, watch)
    undo.enter_context(_entries_watched)
    if any(map(_differentiates_in_script, modules)):  # which starts its backward passes without Python
        undo.enter_context(formulas_in_place)
        undo.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]


def take_inner_derivatives() -> InnerDerivatives:
    """Those since this thread's pass last asked."""
    watch = next((watch for watch in reversed(_watches) if watch.thread == get_ident()), None) or _Watch()
    seen, watch.seen = watch.seen, InnerDerivatives()
    return seen


def _differentiates_in_script(module: nn.Module) -> bool:
    if not isinstance(module, torch.jit.ScriptModule):
        return False
    graph = getattr(module, "inlined_graph", None) if hasattr(module, "forward") else None
    return graph is not None and any(graph.findAllNodes(kind) for kind in ("aten::grad", "aten::backward"))


@contextmanager
def _watching_entries() -> Iterator[None]:
    entries: list[tuple[Any, str, Callable[[Any], Any]]] = [
        (*BACKWARD_ENTRY, _watched_backward),
        (*TRANSFORM_ENTRY, _watched_transform),
        (forward_ad, "enter_dual_level", _watched_level_entry),
        (forward_ad, "exit_dual_level", _watched_level_exit),
        (BackwardCFunction, "apply_jvp", _watched_jvp),
    ]
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in entries]
    try:
        for owner, name, watched in entries:
            setattr(owner, name, watched(getattr(owner, name)))
        yield
    finally:
        for owner, name, original in originals:
            setattr(owner, name, original)
        _forward_mode.close()
        in_place_on_views.note(is_seen=False)


_entries_watched = Shared(_watching_entries)
# The formulas are in place only while a level is open: a checkpoint made outside it must run again as it first did.
_forward_mode = ExitStack()  # torch has one level of it at a time


def _watched_backward(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        create_graph = args[2] if len(args) > 2 else kwargs.get("create_graph")

        def start() -> Any:
            with in_place_on_views.differentiable_backward() if create_graph else nullcontext():
                return run(outputs, *args, **kwargs)

        if starting_own_pass():
            return start()
        if in_func_transform():
            _note_unfollowed(nodes_from(map(root_of, outputs)))
        elif create_graph:
            return _recorded(mend(outputs, ANY_ORDER), start)
        else:
            mend_once(outputs, order=1)
        return start()

    return run_backward


def _recorded(custom_nodes: list[Any], run: Callable[[], Any]) -> Any:
    ran: dict[Any, bool] = {}

    def note(node: Any, given: Sequence[Tensor | None]) -> None:
        ran[node] = any(gradient is not None and gradient.requires_grad for gradient in given)

    with ExitStack() as hooks:
        for node in filter(needs_audit, custom_nodes):
            hooks.enter_context(node.register_prehook(partial(note, node)))
        results = run()
    for watch in _watches:
        watch.seen.note_pass(ran, results or ())
    return results


def _note_unfollowed(nodes: Iterable[Any]) -> None:
    names = {function_of(node).__name__.removesuffix("Generated") for node in filter(needs_audit, nodes)}
    for watch in _watches:
        watch.seen.unfollowed |= names


def _watched_jvp(apply: Callable[..., Any]) -> Callable[..., Any]:
    def apply_jvp(node: Any, *tangents: Any) -> Any:
        function = function_of(node)
        if function.jvp is torch.autograd.Function.jvp:
            raise NotDifferentiableError(
                f"{function.__name__} has no forward-mode derivative.",
                "Give the Function a jvp method, or take that derivative in reverse mode, with torch.autograd.grad.",
                operation=function.__name__,
            )
        _note_unfollowed([node])
        return apply(node, *tangents)

    return apply_jvp


def _watched_transform(level: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: level() if torch.compiler.is_compiling() else _with_formulas(level)


@contextmanager
def _with_formulas(level: Callable[[], Any]) -> Iterator[int]:
    with formulas_in_place, level() as number:
        yield number


def _watched_level_entry(enter: Callable[[], int]) -> Callable[[], int]:
    def enter_dual_level() -> int:
        level = enter()
        _forward_mode.enter_context(formulas_in_place)
        return level

    return enter_dual_level


def _watched_level_exit(leave: Callable[..., None]) -> Callable[..., None]:
    def exit_dual_level(**options: Any) -> None:
        leave(**options)
        _forward_mode.close()

    return exit_dual_level
