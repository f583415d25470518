"""Autograd differentiates a custom backward only as far as it sees it, and takes the rest for a constant.

So each custom `autograd.Function` that is differentiated twice, by us or with the user's own code, is tried on its
own, once, and refused if its second derivative would be wrong. Where it cannot be, the whole batch is tried.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._autograd.backward_trial import Call, Untried, find_fault
from gradserve_curvature._autograd.whole_trial import WholeTrial
from gradserve_curvature._errors import NotDifferentiableError
from gradserve_curvature._exact import mend, needs_audit, take_inner_derivatives
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._torch_internals import function_of, node_class_of

Gradients = Sequence[Tensor | None]
Checks = Sequence[Callable[[WholeTrial], float]]

_HOW_TO_WRITE = (
    "Write its backward with torch operations on the incoming gradient and on inputs or outputs kept with "
    "save_for_backward, without once_differentiable; or replace the Function with plain torch operations."
)


class FunctionAudit:
    def __init__(self) -> None:
        self._passed: set[tuple[type | str, bool]] = set()

    def check_inner(self, step: Step, order: int = 1) -> None:
        """The Functions that the forward pass has itself differentiated through, before `step.loss` is in turn."""
        seen = take_inner_derivatives()
        if not seen.functions and not seen.unfollowed:
            return
        checks = [WholeTrial.of_gradient, *([WholeTrial.of_product] if order > 1 else [])]
        self._try(seen.differentiated_again(step.loss, step.variables), step, checks)
        if names := sorted(name for name in seen.unfollowed if (name, False) not in self._passed):
            _try_whole(
                " or ".join(names), "it is differentiated in forward mode, torch.func or TorchScript", step, checks
            )
            self._passed |= {(name, False) for name in names}

    @contextmanager
    def watching(self, step: Step, *, only_linear: bool = False) -> Iterator[None]:
        """Surrounds the first backward pass. Functions that it does not run have no bearing on the product.

        With `only_linear`, autograd need only see how a backward depends on the incoming gradient, as for J·v.
        """
        self.check_inner(step, order=1 if only_linear else 2)
        nodes = list(filter(needs_audit, mend([step.loss], order=2)))
        running: list[type] = []
        ran: dict[type, None] = {}

        def leave(function: type, results: Gradients, given: Gradients) -> None:
            ran[running.pop()] = None
            cut = any(result is not None and not result.requires_grad and bool(result.any()) for result in results)
            if cut and all(gradient is not None and gradient.requires_grad for gradient in given):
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
        # A backward may start a pass of its own, as an implicit layer's does.
        functions = [*ran, *take_inner_derivatives().functions]
        checks = [WholeTrial.of_transpose if only_linear else WholeTrial.of_product]
        # Those who take J·v of a model's output compare it with the backward pass themselves.
        self._try(dict.fromkeys(functions, only_linear), step, checks if step.moved else [])

    def _try(self, only_linear: Mapping[type, bool], step: Step, checks: Checks) -> None:
        calls: dict[type, dict[str, Call]] = {key[0]: {} for key in only_linear.items() if key not in self._passed}
        if not calls:
            return
        with ExitStack() as recording:
            for function in calls:
                recording.enter_context(_recorded(function, calls[function]))
            step.rerun()
        for function in calls:
            try:
                if not calls[function]:
                    raise Untried("it did not run a second time")
                for call in calls[function].values():
                    if fault := find_fault(function, call, only_linear[function]):
                        raise _refusal(function, fault)
            except Untried as reason:
                _try_whole(function.__name__, str(reason), step, checks)
            self._passed.add((function, only_linear[function]))
        take_inner_derivatives()  # the trials' own


def _try_whole(name: str, reason: str, step: Step, checks: Checks) -> None:
    for check in checks:
        if step.moved is None:
            raise NotDifferentiableError(
                f"The model differentiates through {name}, whose second derivative cannot be checked: {reason}.",
                "Replace the Function with plain torch operations, or set twice_differentiable = True on its class "
                "once torch.autograd.gradgradcheck passes.",
                operation=name,
            )
        if error := check(WholeTrial(step.moved, step.variables)):
            raise NotDifferentiableError(
                f"With {name} differentiated twice, the result is {error:.1%} off finite differences. "
                f"The Function could not be checked alone: {reason}.",
                f"{_HOW_TO_WRITE} If it is written so, use float64, in which differences can pass kinks such as "
                "ReLU's, or set twice_differentiable = True on its class.",
                operation=name,
                error=error,
            )
    take_inner_derivatives()


@contextmanager
def _recorded(function: Any, calls: dict[str, Call]) -> Iterator[None]:
    """Keep the arguments of the first call of each form. It wraps `forward`, as `apply` is often bound on import."""
    forward, own = function.forward, vars(function).get("forward")

    @functools.wraps(forward)
    def record(*args: Any, **kwargs: Any) -> Any:
        has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        given = args[1:] if has_context else args
        if not has_context or type(args[0]) is node_class_of(function):  # and not a subclass's call
            form = str([_form_of(argument) for argument in given])
            if form not in calls:
                calls[form] = [
                    arg.detach().clone().requires_grad_(arg.requires_grad) if isinstance(arg, Tensor) else arg
                    for arg in given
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


def _form_of(argument: object) -> object:
    if isinstance(argument, Tensor):
        return argument.requires_grad
    return argument if isinstance(argument, bool | str) else None


def _refusal(function: type, fault: str) -> NotDifferentiableError:
    return NotDifferentiableError(
        f"{function.__name__} has no true second derivative: {fault}.",
        _HOW_TO_WRITE,
        operation=function.__name__,
    )
