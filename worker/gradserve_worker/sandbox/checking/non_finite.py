"""The first operation to give a NaN or an infinity that reaches the loss or a gradient."""

import math

import torch

from gradserve_common.protocol.text import listed
from gradserve_worker.sandbox.checking.findings import Findings, Site
from gradserve_worker.sandbox.checking.graphs import Layers, operation_of
from gradserve_worker.sandbox.checking.subject import Subject, floats_in
from gradserve_worker.sandbox.diagnosis.retracing import NonFiniteTracker, is_faulty
from gradserve_worker.sandbox.faults.dispatch import EachOperator

FORWARD_HINT = (
    "Keep its argument in range: clamp it or add a small epsilon before log, sqrt or a division, use logsumexp or "
    "log_softmax in place of exp, and leave no row of a softmax fully masked."
)
BACKWARD_HINT = (
    "Its slope is infinite or undefined there, as that of sqrt is at 0: clamp its argument, or add a small epsilon. "
    "torch.where or a mask after it is no cure, since 0 times infinity is NaN: make the argument safe before it."
)
DISCARDED_HINT = (
    "torch.where or a mask hides it from the loss, but not from the gradient, since 0 times NaN is NaN. Make the "
    "argument safe before the operation, as in torch.where(x > 0, x, 1).sqrt(), and select again after it."
)


def find_non_finite(subject: Subject, findings: Findings) -> None:
    """For a subject whose loss or gradient is known to be so."""
    tracker, layers = NonFiniteTracker(math.inf), Layers(subject.model)
    with torch.autograd.set_detect_anomaly(True, check_nan=False), EachOperator(tracker.call):
        with layers.following():
            value = subject.evaluate()
        results = {"the loss": value} if is_faulty(value) else subject.gradients(value)
    faulty = {
        name: tracker.origin(result) for name, result in results.items() if result is not None and is_faulty(result)
    }
    # The tracker cannot follow a sparse gradient, which only seems to go wrong as it is made dense.
    origins = {
        id(found.frames): found for found in faulty.values() if found is not None and "_to_dense" not in found.operator
    }
    for origin in origins.values():
        names = [name for name, found in faulty.items() if found is not None and found.frames is origin.frames]
        if origin.node is None:
            operation, direction, hint = origin.operator.split(".")[:2][-1], "forward", FORWARD_HINT
            culprit, layer = f"The operation {operation}", layers.at(origin.made_at)
        else:
            operation, direction, hint = operation_of(origin.node), "backward", BACKWARD_HINT
            culprit, layer = f"The backward of {operation}", layers.site_of(origin.node).layer
        if origin.node is None and not is_faulty(value):
            hint = DISCARDED_HINT
        reached = "the loss" if is_faulty(value) else f"the gradient of {listed(names)}"
        message = f"{culprit}{{at}} is the first to give NaN or infinity, which reaches {reached}."
        site = Site(origin.frames, layer)
        findings.add("non_finite", message, hint, site, operation=operation, direction=direction, batch=subject.index)
    if not origins:
        _blame_what_was_sent(subject, findings)


def _blame_what_was_sent(subject: Subject, findings: Findings) -> None:
    subject.restore()
    state = [*subject.model.named_parameters(), *subject.model.named_buffers()]
    names = [f"batch {subject.index}"] if any(map(is_faulty, floats_in(subject.batch))) else []
    names += [name for name, tensor in state if is_faulty(tensor)]
    if names:
        message = f"NaN or infinity in {listed(names)} reaches the loss or its gradient."
        in_data = names[0] == f"batch {subject.index}"
        hint = "Take those values out of the batch." if in_data else "Send weights and buffers that are finite."
    else:
        message = f"The loss or its gradient is NaN or infinite on batch {subject.index}, but no operation made it so."
        hint = "Look for a constant such as float('inf'), and for code outside torch, such as NumPy's."
    findings.add("non_finite", message, hint, Site(), sources=names, batch=subject.index)
