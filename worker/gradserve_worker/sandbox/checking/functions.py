"""A custom `autograd.Function` whose backward is wrong, for which input, or cannot be differentiated again."""

from functools import partial
from inspect import signature
from typing import Any

import torch

from gradserve_worker.sandbox.checking.differences import Verdict, confirmed
from gradserve_worker.sandbox.checking.findings import Findings, Site
from gradserve_worker.sandbox.checking.function_trials import Trial
from gradserve_worker.sandbox.checking.subject import Subject, has_floats
from gradserve_worker.sandbox.checking.tracing import Call
from gradserve_worker.sandbox.checking.underivable import is_a_finding
from gradserve_worker.sandbox.diagnosis.retracing import definition_of
from gradserve_worker.sandbox.faults.sendable import text_of

WRONG_HINT = (
    "Return the incoming gradient times the derivative with respect to that input, with one result for each "
    "argument of forward, in their order; or drop the Function and let autograd do it."
)
MEANT_HINT = (
    "This may be meant, as in quantisation, gradient reversal or a stop-gradient. If so, gradients and Hessians "
    "through it are those of that surrogate. If not, return the true derivative."
)
SECOND_HINT = (
    "Gradients are not affected, but Hessians and gradient penalties are. Write backward with torch operations on the "
    "incoming gradient and on inputs or outputs kept with save_for_backward: no once_differentiable, NumPy, detach "
    "or saved intermediate."
)
ALONE_HINT = "Give it all that it reads as arguments of apply, and let it be called more than once."
NOISY_HINT = (
    "The usual causes are code outside torch that rounds to float32 or less, and a solver with a loose tolerance: "
    "let it follow its input's dtype, or tighten the tolerance."
)


def check_function(call: Call, subject: Subject, findings: Findings) -> tuple[bool, bool]:
    """Whether its first derivative holds, and its second."""
    with Trial(call, subject) as trial:
        return _check(trial, findings)


def _check(trial: Trial, findings: Findings) -> tuple[bool, bool]:
    call, name = trial.call, trial.call.function.__name__
    site = Site([*definition_of(call.function.backward, findings.code), *call.site.frames], call.site.layer)
    is_right = True
    for at in (at for at, argument in enumerate(call.arguments) if has_floats(argument) and argument.numel()):
        try:
            verdict = confirmed(partial(trial.first, at))
        except Exception as error:
            if not is_a_finding(error):
                raise
            if at in trial.needed:
                message = f"{name}{{at}} was not checked, as it does not run on its own: {text_of(error)}"
                findings.add_unchecked(message, ALONE_HINT, site, function=name)
                return is_right, is_right
            continue
        # A Function owes no gradient to an input that needs none, but one that it gives must be right.
        if verdict.outcome == "wrong" and (at in trial.needed or verdict.claimed):
            is_right &= at not in trial.needed
            _report(trial, at, verdict, site, findings)
        elif verdict.outcome == "unclear" and at in trial.needed:
            message = f"Finite differences are too noisy to judge {name}{{at}} for {_argument(call.function, at)}"
            findings.add_unchecked(
                f"{message}: {verdict}.", NOISY_HINT, site, function=name, input=at, **verdict.figures
            )
    if not is_right or not trial.needed:
        return is_right, is_right
    try:
        verdict = confirmed(trial.second)
        if verdict.outcome == "unclear":
            message = f"Finite differences are too noisy to judge the second derivative of {name}{{at}}: {verdict}."
            findings.add_unchecked(message, NOISY_HINT, site, function=name, **verdict.figures)
        if verdict.outcome != "wrong":
            return True, True
        fault, figures = f"gives a wrong second derivative, and no error: {verdict}", verdict.figures
    except Exception as error:
        if not is_a_finding(error):
            raise
        fault, figures = f"cannot be differentiated again: {text_of(error)}", {}
    details: dict[str, Any] = {"function": name, **figures}
    findings.add("no_second_derivative", f"The backward of {name}{{at}} {fault}", SECOND_HINT, site, **details)
    return True, False


def _report(trial: Trial, at: int, verdict: Verdict, site: Site, findings: Findings) -> None:
    function = trial.call.function
    start, argument = f"The backward of {function.__name__}{{at}}", _argument(function, at)
    ratio = verdict.claimed / verdict.measured if verdict.measured else None
    is_identity, passes_through = trial.shortcuts(at)
    if is_identity and not verdict.claimed:
        code, hint, fault = "gradient_cut", MEANT_HINT, f"stops the gradient of {argument}"
    elif ratio is None or passes_through:
        code, hint, fault = "straight_through", MEANT_HINT, f"is a straight-through estimator for {argument}"
    elif is_identity and ratio < 0:
        code, hint, fault = "straight_through", MEANT_HINT, f"reverses the gradient of {argument}"
    else:
        code, hint, fault = "wrong_backward", WRONG_HINT, f"is wrong for {argument}"
    details: dict[str, Any] = {"function": function.__name__, "input": at, "ratio": ratio, **verdict.figures}
    findings.add(code, f"{start} {fault}: {verdict}.", hint, site, **details)


def _argument(function: Any, at: int) -> str:
    has_context = function.setup_context is torch.autograd.Function.setup_context
    parameters = list(signature(function.forward).parameters.values())[has_context:]
    is_named = at < len(parameters) and parameters[at].kind is parameters[at].POSITIONAL_OR_KEYWORD
    return f"input {at} ({parameters[at].name})" if is_named else f"input {at}"
