"""One ordinary pass over all the data, in the model's own precision, which also picks what to look at closely."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from gradserve_common.protocol.text import listed
from gradserve_common.wire.torch_internals import pytree
from gradserve_common.wire.trees import Tree
from gradserve_curvature import DataLoss, count_samples
from gradserve_worker.sandbox.checking.findings import Findings
from gradserve_worker.sandbox.checking.non_finite import find_non_finite
from gradserve_worker.sandbox.checking.subject import Subject
from gradserve_worker.sandbox.checking.underivable import is_a_finding, report_failed_backward
from gradserve_worker.sandbox.diagnosis.retracing import is_faulty
from gradserve_worker.sandbox.faults.dispatch import tensors_in

FEW_SAMPLES, SMALL_BATCH_NUMBERS = 8, 4096
MAX_CLOSE_LOOKS, MAX_NON_FINITE_BATCHES = 16, 3


@dataclass
class Survey:
    unreached: list[str] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)
    chosen: dict[int, Tree] = field(default_factory=dict)  # the first batch, and each that reaches more parameters


def survey(loss: DataLoss, batches: Iterable[Tree], findings: Findings, on_batch: Callable[[], None]) -> Survey:
    found, faulty = Survey(), 0
    fallback: dict[int, Tree] = {}
    left_out: list[str] = []
    for index, batch in enumerate(batches):
        subject = Subject(loss, batch, index)
        subject.hold_state()
        value = subject.evaluate()
        try:
            gradients = {name: gradient for name, gradient in subject.gradients(value).items() if gradient is not None}
        except Exception as error:
            if not is_a_finding(error):
                raise
            report_failed_backward(subject, error, findings)
            return Survey()
        if any(map(is_faulty, (value, *gradients.values()))) and (faulty := faulty + 1) <= MAX_NON_FINITE_BATCHES:
            find_non_finite(subject, findings)
        if is_faulty(value):
            fallback = fallback or {index: batch}
        elif not found.chosen or (gradients.keys() - found.reached and len(found.chosen) < MAX_CLOSE_LOOKS):
            found.chosen[index] = _few_samples(loss, subject, set(gradients))
        elif new := [name for name in gradients if name not in found.reached]:
            left_out += new
        subject.restore()  # a NaN would stay in BatchNorm's statistics
        found.reached.update(gradients)
        on_batch()
    if left_out:
        findings.add_unchecked(
            f"The gradient of {listed(left_out)} was not checked: none of the {MAX_CLOSE_LOOKS} batches that were "
            "looked at closely reaches them.",
            "Check them in a job of their own, by naming them in params.",
            parameters=left_out,
        )
    found.unreached = [name for name in loss.parameters if name not in found.reached]
    found.chosen = found.chosen or fallback
    return found


def _few_samples(loss: DataLoss, subject: Subject, reached: set[str]) -> Tree:
    """Some from all over a large batch, if the model takes them and they reach the same parameters."""
    count = count_samples(subject.batch)
    if count <= FEW_SAMPLES or sum(tensor.numel() for tensor in tensors_in(subject.batch)) <= SMALL_BATCH_NUMBERS:
        return subject.batch
    picks = torch.linspace(0, count - 1, FEW_SAMPLES).long()

    def rows(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.ndim or not len(tensor) or len(tensor) % count:
            return tensor
        return torch.unflatten(tensor, 0, (count, -1))[picks].flatten(0, 1)

    try:
        few = Subject(loss, pytree.tree_map_only(torch.Tensor, rows, subject.batch), subject.index)
        value = few.evaluate()
        is_alike = not is_faulty(value) and reached == {
            k for k, found in few.gradients(value).items() if found is not None
        }
    except Exception:  # the first axis does not count samples after all
        is_alike = False
    return few.batch if is_alike else subject.batch
