"""Notices when the user's own code differentiates, as a PINN, a gradient penalty or a force field does.

What we then ask for is a derivative of a higher order than it seems, and nothing tells how much higher.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from gradserve_curvature._errors import NotDifferentiableError
from gradserve_curvature._exact import in_place_on_views
from gradserve_curvature._exact.engine import starting_own_pass
from gradserve_curvature._exact.fault import ANY_ORDER
from gradserve_curvature._exact.inner import keep_record, note_unfollowed, run_recorded
from gradserve_curvature._exact.mending import mend, mend_once
from gradserve_curvature._exact.nodes import nodes_from, root_of
from gradserve_curvature._exact.overriding import formulas_in_place, take_formulas_out
from gradserve_curvature._exact.shared import Shared
from gradserve_curvature._tensors.trees import leaves
from gradserve_curvature._torch_internals import BACKWARD_ENTRY, TRANSFORM_ENTRY, function_of, in_func_transform


def use_exact_derivatives(undo: ExitStack, modules: Sequence[nn.Module]) -> None:
    """Until `undo` closes, the derivatives that any code takes are right. Then torch is as it was."""
    keep_record(undo, modules)
    undo.enter_context(_entries_watched)


def _wrap(undo: ExitStack, owner: Any, name: str, watched: Callable[[Any], Any]) -> None:
    original = vars(owner)[name]
    undo.callback(setattr, owner, name, original)
    setattr(owner, name, watched(original))


def _watching_entries() -> ExitStack:
    undo = ExitStack()
    undo.callback(_forget)
    _wrap(undo, *BACKWARD_ENTRY, _watched_backward)
    _wrap(undo, *TRANSFORM_ENTRY, _watched_transform)
    _wrap(undo, forward_ad, "enter_dual_level", _watched_level_entry)
    _wrap(undo, forward_ad, "exit_dual_level", _watched_level_exit)
    _wrap(undo, torch.ScriptFunction, "__call__", _watched_script)
    _wrap(undo, torch.ScriptMethod, "__call__", _watched_script)
    return undo


def _forget() -> None:
    _forward_mode.close()
    take_formulas_out()
    in_place_on_views.note(is_seen=False)


_differentiates: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # of TorchScript's functions and methods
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
        if in_func_transform() and any(map(_belongs_to_transform, outputs)):
            note_unfollowed(nodes_from(map(root_of, outputs)))
        elif create_graph:
            return run_recorded(mend(outputs, ANY_ORDER), start)
        else:
            mend_once(outputs, order=1)
        return start()

    return run_backward


def _belongs_to_transform(output: object) -> bool:
    """And not to an ordinary graph, on which vmap may run backward passes too."""
    return isinstance(output, Tensor) and torch.func.debug_unwrap(output, recurse=False) is not output


def _watched_jvp(apply: Callable[..., Any]) -> Callable[..., Any]:
    def apply_jvp(node: Any, *tangents: Any) -> Any:
        function = function_of(node)
        if function.jvp is torch.autograd.Function.jvp:
            raise NotDifferentiableError(
                f"{function.__name__} has no forward-mode derivative.",
                "Give the Function a jvp method, or take that derivative in reverse mode, with torch.autograd.grad.",
                operation=function.__name__,
            )
        note_unfollowed([node])
        return apply(node, *tangents)

    return apply_jvp


def _watched_script(call: Callable[..., Any]) -> Callable[..., Any]:
    def call_script(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if script not in _differentiates:
            graph = script.inlined_graph
            _differentiates[script] = any(graph.findAllNodes(kind) for kind in ("aten::grad", "aten::backward"))
        if not _differentiates[script]:
            return call(script, *args, **kwargs)
        # It starts its backward passes without Python, on its arguments' graphs and on those that it makes.
        note_unfollowed(mend([tensor for _, tensor in leaves((args, kwargs))], ANY_ORDER))
        unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with formulas_in_place, in_place_on_views.differentiable_backward(), unfused:
            return call(script, *args, **kwargs)

    return call_script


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
        _wrap(_forward_mode, BackwardCFunction, "apply_jvp", _watched_jvp)
        return level

    return enter_dual_level


def _watched_level_exit(leave: Callable[..., None]) -> Callable[..., None]:
    def exit_dual_level(**options: Any) -> None:
        leave(**options)
        _forward_mode.close()

    return exit_dual_level
