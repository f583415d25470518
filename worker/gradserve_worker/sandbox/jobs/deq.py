"""The fixed point of a cell, and the gradient of the loss through it."""

import inspect
import re
from typing import Any

from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.kinds.deq import DeqRequest
from gradserve_common.wire.trees import Tree
from gradserve_layers import DEQ
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes.merging import in_shares
from gradserve_worker.sandbox.passes.through_layer import gradient_through

OPTIONS = {"tol", "max_iter", "solver", "on_unconverged", "backward_tol", "backward_max_iter", "phantom_steps"}


class _CalledByBatch(nn.Module):
    """A batch passes a tuple by position, but to a DEQ it is the scales of one input."""

    def __init__(self, layer: DEQ) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *scales: Tree, z0: Tree = None) -> Any:
        x = scales[0] if len(scales) == 1 else scales
        try:
            return self.layer(x) if z0 is None else self.layer(x, z0)
        except RuntimeError as error:
            if z0 is None and re.search(r"shape|size|channels", str(error)):
                error.add_note("With no z0 in the batch, z starts as zeros like x. If z has another shape, send a z0.")
            raise


@in_shares
def run(job: Job[DeqRequest]) -> Outcome:
    request, loss = job.request, load_loss(job, wrt=None)
    layer, options = loss.model, request.model_dump(include=OPTIONS, exclude_none=True)
    if isinstance(layer, DEQ):  # its own options hold where the job gives none
        vars(layer).update(options)
    else:
        _check_is_cell(layer)
        layer = DEQ(layer, **options)
        layer.training = loss.model.training
    takes_scales = request.objective is None and list(inspect.signature(layer.forward).parameters)[1:2] == ["z0"]
    return gradient_through(job, loss, _CalledByBatch(layer) if takes_scales else layer)


def _check_is_cell(cell: nn.Module) -> None:
    signature = inspect.signature(cell.forward)
    try:
        signature.bind("z", "x")
    except TypeError:
        raise JobFailure(
            "invalid_model",
            f"{type(cell).__name__}.forward takes {', '.join(signature.parameters)}, but a cell is called as f(z, x).",
            "Send the cell alone. For a model that has a DEQ inside, use the kind `grad`.",
        ) from None
