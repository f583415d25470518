"""Linear interpolation, and its gradient by the knots, the values and the query points."""

from collections.abc import Mapping
from functools import reduce

import torch
from torch import Tensor

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.requests import Interp1dRequest
from gradserve_common.wire.trees import Tree
from gradserve_layers import interp1d
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.splitting import refuse_pieces

INPUTS = ("x", "y", "xnew")
HOW_TO_SEND = "Send one batch with x, y, xnew and, if you like, grad_output, each an array of real numbers."


def run(job: Job[Interp1dRequest]) -> Outcome:
    refuse_pieces(job)
    (batch,) = Batches(job)
    given = _arrays(batch)
    floats = [given[name].dtype for name in INPUTS if given[name].is_floating_point()] or [torch.float64]
    dtype = getattr(torch, job.request.dtype) if job.request.dtype else reduce(torch.promote_types, floats)
    x, y, xnew = inputs = [given[name].to(job.device, dtype, copy=True).requires_grad_() for name in INPUTS]
    output = interp1d(x, y, xnew, extrapolate=job.request.extrapolate)

    cotangent = given["grad_output"].to(output) if "grad_output" in given else torch.ones_like(output)
    if cotangent.shape != output.shape:
        message = f"grad_output has shape {tuple(cotangent.shape)}, but the output has {tuple(output.shape)}."
        raise JobFailure("invalid_data", message, "Shape it like the output.", expected=list(output.shape))
    gradients = dict(zip(INPUTS, torch.autograd.grad(output, inputs, cotangent, materialize_grads=True), strict=True))
    for name, tensor in {"The output": output, **{f"The gradient by {k}": v for k, v in gradients.items()}}.items():
        if count := int((~tensor.isfinite()).sum()):
            hint = "Look for NaN or infinity in the batch, and for knots so close that a slope overflows."
            raise JobFailure("non_finite", f"{name} is NaN or infinite in {count} entries.", hint, count=count)
    job.host.progress(1, 1, "batches")
    return Outcome(tensors={"output": output, "input_grad": gradients})


def _arrays(batch: Tree) -> dict[str, Tensor]:
    names = list(map(str, batch)) if isinstance(batch, Mapping) else []
    if set(names) - {"grad_output"} != set(INPUTS):
        message = f"Expected a batch of x, y and xnew, but it holds {', '.join(names) or 'nothing with a name'}."
        raise JobFailure("invalid_data", message, HOW_TO_SEND, expected=list(INPUTS), found=names)
    return {name: _array(name, batch[name]) for name in names}


def _array(name: str, value: Tree) -> Tensor:
    try:
        array = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise JobFailure("invalid_data", f"{name} is not an array: {error}.", HOW_TO_SEND, key=name) from None
    if array.is_complex():
        raise JobFailure("invalid_data", f"{name} is complex.", HOW_TO_SEND, key=name)
    return array
