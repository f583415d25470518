"""Linear interpolation, and its gradient by the knots, the values and the query points."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.kinds.interp1d import Interp1dRequest
from gradserve_common.wire.trees import Tree
from gradserve_layers._interp import interpolate
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.batches import Batches

INPUTS = ("x", "y", "xnew")
HOW_TO_SEND = "Send one batch with x, y, xnew and, if you like, grad_output, each an array. Only y may be complex."


def run(job: Job[Interp1dRequest]) -> Outcome:
    (batch,) = Batches(job)
    given = _arrays(batch)
    inputs = [given[name].to(job.device) for name in INPUTS]
    dtype: torch.dtype | None = getattr(torch, job.request.dtype) if job.request.dtype else None
    # JSON does not tell 1 from 1.0, and its numbers are doubles.
    if job.request.data[0].inline is not None or not all(isinstance(batch[name], Tensor) for name in INPUTS):
        inputs[1] = inputs[1].to(torch.promote_types(inputs[1].dtype, torch.float64))
    if dtype is not None:  # integer knots and queries stay exact
        x, y, xnew = inputs
        y = y.to(torch.promote_types(dtype, torch.complex64) if y.is_complex() else dtype)
        inputs = [x.to(dtype) if x.is_floating_point() else x, y, xnew.to(dtype) if xnew.is_floating_point() else xnew]
    variables = [_variable_for(tensor) for tensor in inputs]
    output = interpolate(inputs, variables, job.request.extrapolate)

    if "grad_output" in given and given["grad_output"].is_complex() and not output.is_complex():
        raise JobFailure("invalid_data", "grad_output is complex, but y is real.", HOW_TO_SEND, key="grad_output")
    cotangent = given["grad_output"].to(output) if "grad_output" in given else torch.ones_like(output)
    if cotangent.shape != output.shape:
        message = f"grad_output has shape {tuple(cotangent.shape)}, but the output has {tuple(output.shape)}."
        raise JobFailure("invalid_data", message, "Shape it like the output.", expected=list(output.shape))
    gradients = dict(
        zip(INPUTS, torch.autograd.grad(output, variables, cotangent, materialize_grads=True), strict=True)
    )
    for name, tensor in {"The output": output, **{f"The gradient by {k}": v for k, v in gradients.items()}}.items():
        if count := int((~tensor.isfinite()).sum()):
            hint = "Look for NaN or infinity in the batch, and for knots so close that a slope overflows."
            raise JobFailure("non_finite", f"{name} is NaN or infinite in {count} entries.", hint, count=count)
    job.host.progress(1, 1, "batches")
    return Outcome(tensors={"output": output, "input_grad": gradients})


def _variable_for(tensor: Tensor) -> Tensor:
    """Integers have no gradient of their own."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.clone().requires_grad_()
    return tensor.to(torch.float32 if tensor.device.type == "mps" else torch.float64).requires_grad_()


def _arrays(batch: Tree) -> dict[str, Tensor]:
    names = list(map(str, batch)) if isinstance(batch, Mapping) else []
    if set(names) - {"grad_output"} != set(INPUTS):
        message = f"Expected a batch of x, y and xnew, but it holds {', '.join(names) or 'nothing with a name'}."
        raise JobFailure("invalid_data", message, HOW_TO_SEND, expected=list(INPUTS), found=names)
    return {name: _array(name, batch[name]) for name in names}


def _array(name: str, value: Tree) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        array = torch.tensor(value)
        return torch.tensor(value, dtype=torch.float64) if array.is_floating_point() else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise JobFailure("invalid_data", f"{name} is not an array: {error}.", HOW_TO_SEND, key=name) from None
