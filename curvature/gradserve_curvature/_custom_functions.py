"""Autograd differentiates a custom backward only as far as it sees it, and takes the rest for a constant.

So each custom `autograd.Function` that a product passes through is tried on its own, once, and refused if its
second derivative would be wrong. A class that sets `twice_differentiable = True` is taken at its word.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._backward_trial import Call, Untried, find_fault
from gradserve_curvature._errors import NotDifferentiableError, warn
from gradserve_curvature._graphs import custom_nodes
from gradserve_curvature._sweep import Step
from gradserve_curvature._torch_internals import function_of, node_class_of

Gradients = Sequence[Tensor | None]


class FunctionAudit:
    def __init__(self) -> None:
        self._passed: set[tuple[type, bool]] = set()

    @contextmanager
    def watching(self, step: Step, *, only_linear: bool = False) -> Iterator[None]:
        """Surrounds the first backward pass. Functions that it does not run have no bearing on the product.

        With `only_linear`, autograd need only see how a backward depends on the incoming gradient, as for J·v.
        """
        nodes = [it for it in custom_nodes(step.loss) if not getattr(function_of(it), "twice_differentiable", False)]
        running: list[type] = []
        ran: dict[type, None] = {}

        def leave(function: type, results: Gradients, given: Gradients) -> None:
            ran[running.pop()] = None
            cut = any(it is not None and not it.requires_grad and bool(it.any()) for it in results)
            if cut and all(it is not None and it.requires_grad for it in given):
                raise _refusal(function, "its backward leaves autograd, as .detach(), .data and NumPy do")

        with ExitStack() as hooks:
            for node in nodes:
                function = function_of(node)
                if function.__name__ == "CheckpointFunction":
                    raise NotDifferentiableError(
                        "A reentrant checkpoint hides its layers from the second derivative.",
                        "Call torch.utils.checkpoint.checkpoint with use_reentrant=False.",
                        operation=function.__name__,
                    )
                hooks.enter_context(node.register_prehook(lambda _, function=function: running.append(function)))
                hooks.enter_context(node.register_hook(functools.partial(leave, function)))
            try:
                yield
            except RuntimeError as error:
                if running and "Tensor that requires grad" in str(error):
                    raise _refusal(running[-1], "its backward leaves autograd for NumPy") from error
                raise
        if untried := [function for function in ran if (function, only_linear) not in self._passed]:
            self._try(untried, step.rerun, only_linear)

    def _try(self, functions: list[type], rerun: Callable[[], object], only_linear: bool) -> None:
        calls: dict[type, dict[str, Call]] = {function: {} for function in functions}
        with ExitStack() as recording:
            for function in functions:
                recording.enter_context(_recorded(function, calls[function]))
            rerun()
        for function in functions:
            try:
                if not calls[function]:
                    raise Untried("it did not run a second time")
                for call in calls[function].values():
                    if fault := find_fault(function, call, only_linear):
                        raise _refusal(function, fault)
            except Untried as reason:
                warn("unchecked", f"The second derivative of {function.__name__} could not be checked: {reason}.")
            self._passed.add((function, only_linear))


@contextmanager
def _recorded(function: Any, calls: dict[str, Call]) -> Iterator[None]:
    """Keep the arguments of the first call of each form. It wraps `forward`, as `apply` is often bound on import."""
    forward, own = function.forward, vars(function).get("forward")

    @functools.wraps(forward)
    def record(*args: Any, **kwargs: Any) -> Any:
        has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        given = args[1:] if has_context else args
        if not has_context or type(args[0]) is node_class_of(function):  # and not a subclass's call
            form = str(
                [
                    it.requires_grad if isinstance(it, Tensor) else it if isinstance(it, bool | str) else None
                    for it in given
                ]
            )
            if form not in calls:
                calls[form] = [
                    it.detach().clone().requires_grad_(it.requires_grad) if isinstance(it, Tensor) else it
                    for it in given
                ]
        return forward(*args, **kwargs)

    function.forward = staticmethod(record)
    try:
        yield
    finally:
        if own is None:
            del function.forward
        else:
            function.forward = own


def _refusal(function: type, fault: str) -> NotDifferentiableError:
    return NotDifferentiableError(
        f"{function.__name__} has no true second derivative: {fault}.",
        "Write its backward with torch operations on the incoming gradient and on inputs or outputs kept with "
        "save_for_backward, without once_differentiable; or replace the Function with plain torch operations.",
        operation=function.__name__,
    )
