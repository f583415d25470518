"""The output and the gradients of a model that the job wraps in one of our layers."""

from torch import nn

from gradserve_common.protocol.fields import LossRequest
from gradserve_common.wire.gradient_flow import gradient_flow
from gradserve_common.wire.joining import JoinedTree
from gradserve_common.wire.trees import Tree
from gradserve_curvature import DataLoss, Derivative, gradient
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes.inputs import input_has_floats
from gradserve_worker.sandbox.passes.over_data import Progress, differentiate


class FirstOutputs:
    """What a module returns at its first call in each batch."""

    def __init__(self) -> None:
        self.joined, self._waiting = JoinedTree("the output"), True

    def hook(self, _module: nn.Module, _args: Tree, output: Tree) -> None:
        if self._waiting:
            self.joined.add(output)
            self._waiting = False

    def next_batch(self) -> None:
        self._waiting = True


def gradient_through(job: Job[LossRequest], loss: DataLoss, layer: nn.Module) -> Outcome:
    """By the parameters and the input, or by whichever of them can have a gradient."""
    layer.training = loss.model.training
    outputs = FirstOutputs()

    def compute(loss: DataLoss, progress: Progress) -> Derivative:
        def after_batch(done: int) -> None:
            outputs.next_batch()
            progress(done)

        if job.pieces == 1:  # in pieces, a hook would see the trials too
            layer.register_forward_hook(outputs.hook)
        if loss.wrt == "both" and not input_has_floats(loss, next(iter(loss.batches))):
            loss = loss.replace(wrt="params")
        return gradient(loss, after_batch)

    through = loss.replace(through=layer, wrt="input" if loss.wrt == "input" else "both")
    outcome = differentiate(job, through, "grad", compute, outputs.joined.add)
    if (output := outputs.joined.tree()) is not None:
        outcome.tensors["output"] = output
    outcome.panels.extend(gradient_flow(outcome.tensors))
    return outcome
