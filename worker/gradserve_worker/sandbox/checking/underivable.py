"""An operation at which a backward pass raises, the first or the second."""

import re
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from gradserve_curvature import is_out_of_memory
from gradserve_worker.sandbox.checking.findings import Findings, Site
from gradserve_worker.sandbox.checking.graphs import Layers, forward_node, nodes_behind, operation_of
from gradserve_worker.sandbox.checking.subject import Subject
from gradserve_worker.sandbox.diagnosis.retracing import definition_of
from gradserve_worker.sandbox.faults.sendable import text_of
from gradserve_worker.sandbox.torch_internals import function_of

MISSING = re.compile(r"not implemented|not supported|double backward|differentiate twice", re.IGNORECASE)


def is_a_finding(error: Exception) -> bool:
    """And not the end of the job, as a lack of memory is, or an error of one of our layers or guards."""
    is_ours = type(error).__module__.startswith("gradserve")
    return not (is_ours or is_out_of_memory(error) or isinstance(error, torch.AcceleratorError))


def report_failed_backward(subject: Subject, error: Exception, findings: Findings) -> None:
    operation, site = _failing(subject, subject.evaluate, findings)
    said = text_of(error).partition(" Hint:")[0]
    if "inplace operation" in said:
        hint = "A later step overwrites a tensor that this one needs: write `x = x + y` for `x += y`, or clone it."
    else:
        hint = "Mend that backward, or write the step with other torch operations."
    message = f"The backward of {operation}{{at}} raises {type(error).__name__}: {said}"
    findings.add("backward_fails", message, hint, site, operation=operation)


def check_double_backward(subject: Subject, evaluate: Callable[[], Tensor], findings: Findings) -> None:
    variables = list(subject.variables.values())

    def summed_gradient() -> Tensor:
        value = evaluate()
        if not value.requires_grad:
            return value
        gradients = torch.autograd.grad(value, variables, create_graph=True, allow_unused=True)
        return sum(
            (gradient.to_dense().real.sum() for gradient in gradients if gradient is not None), value.new_zeros(())
        )

    try:
        subject.gradients(summed_gradient())
    except Exception as error:
        if is_out_of_memory(error):
            raise
        said = text_of(error).strip().partition("\n")[0]
        if not is_a_finding(error) or not MISSING.search(said):
            if not findings.as_list():  # or that fault may well be the cause
                hint = getattr(error, "hint", "") or "Gradients are not affected, but an hvp job may raise the same."
                findings.add_unchecked(f"The model's second derivative was not checked, as it raises: {said}", hint)
            return
        operation, site = _failing(subject, summed_gradient, findings)
        findings.add(
            "no_second_derivative",
            f"Torch cannot differentiate {operation}{{at}} twice: {said}",
            "Gradients are not affected. For Hessians and gradient penalties, write that step with other operations.",
            site,
            operation=operation,
        )


def _failing(subject: Subject, evaluate: Callable[[], Tensor], findings: Findings) -> tuple[str, Site]:
    """Runs it again, to see which node raises."""
    layers, started = Layers(subject.model), []
    try:
        with torch.autograd.set_detect_anomaly(True, check_nan=False), warnings.catch_warnings(action="ignore"):
            with layers.following():
                value = evaluate()
            for node in nodes_behind([value]):
                node.register_prehook(lambda _, node=node: started.append(node))
            subject.gradients(value)
    except Exception as error:
        if is_out_of_memory(error):
            raise
    if not started:
        return "an operation", Site()
    node = forward_node(started[-1])
    site, function = layers.site_of(started[-1]), function_of(node)
    own = definition_of(function.backward, findings.code) if function else []
    return operation_of(node), site._replace(frames=[*own, *site.frames])
