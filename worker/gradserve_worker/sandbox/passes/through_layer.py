"""The output and the gradients of a model that the job wraps in one of our layers."""

from typing import Any

from torch import nn

from gradserve_common.protocol.fields import LossRequest
from gradserve_common.wire.gradient_flow import gradient_flow
from gradserve_common.wire.trees import Tree
from gradserve_curvature import DataError, DataLoss, Derivative, gradient
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.passes.joining import JoinedTree
from gradserve_worker.sandbox.passes.over_data import Progress, differentiate


class FirstOutputs:
    """What a module returns at its first call in each batch."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._joined, self._waiting = JoinedTree("the output"), True

    def hook(self, _module: nn.Module, _args: Tree, output: Tree) -> None:
        if self._waiting:
            self.add(output)
            self._waiting = False

    def add(self, output: Tree) -> None:
        self._joined.add(output)

    def next_batch(self) -> None:
        self._waiting = True

    def tree(self) -> Tree:
        return self._joined.tree()


def gradient_through(job: Job[LossRequest], loss: dict[str, Any], layer: nn.Module) -> Outcome:
    """By the parameters and the input, or by whichever of them can have a gradient."""
    layer.training = loss["model"].training
    loss, outputs = loss | {"through": layer}, FirstOutputs()
    if job.pieces == 1:  # in pieces, a hook would see the trials too
        layer.register_forward_hook(outputs.hook)
    has_parameters = job.request.params is not None or any(it.requires_grad for it in layer.parameters())

    def compute(batches: Batches, progress: Progress) -> Derivative:
        def after_batch(done: int) -> None:
            outputs.next_batch()
            progress(done)

        outputs.restart()
        try:
            return gradient(DataLoss(data=batches, wrt="both" if has_parameters else "input", **loss), after_batch)
        except DataError as error:
            whole_numbers_may_be_floats = job.request.data[0].inline and not batches.inline_inputs_are_floats
            if error.details != {"expected": "floats", "batch": 0} or not has_parameters or whole_numbers_may_be_floats:
                raise
        return gradient(DataLoss(data=batches, wrt="params", **loss), after_batch)

    outcome = differentiate(job, loss, "grad", compute, outputs.add)
    if (output := outputs.tree()) is not None:
        outcome.tensors["output"] = output
    outcome.panels.extend(gradient_flow(outcome.tensors))
    return outcome
