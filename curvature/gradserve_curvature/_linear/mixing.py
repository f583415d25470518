"""Whether one sample's output depends on another's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradserve_curvature._errors import ModelError
from gradserve_curvature._linear.product import LinearMap
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._torch_internals import AnyBatchNorm


def refuse_mixing(vjp: LinearMap, u: Sequence[Tensor], model: nn.Module, eps: float) -> None:
    """A cotangent on some samples must give the others no gradient. Any two samples differ in a bit of their number."""
    numbers = torch.arange(len(u[0]), device="cpu")
    own = _sizes(vjp(u), len(numbers)).max()
    for bit in range(max(0, len(numbers) - 1).bit_length()):
        for value in (0, 1):
            chosen = (numbers >> bit) % 2 == value
            sizes = _sizes(vjp([u_y * chosen.to(u_y).view(-1, *[1] * (u_y.ndim - 1)) for u_y in u]), len(numbers))
            leak, sample = sizes.masked_fill(chosen, 0).max(0)
            if leak > min(64 * eps, 1e-5) * own:  # what cancels, as a shared shift does in softmax, leaves rounding
                raise _refusal(model, int(sample))


def _sizes(gradients: Sequence[Tensor | None], samples: int) -> Tensor:
    norms = (widened(g).reshape(samples, -1).norm(dim=1).cpu() for g in gradients if g is not None and g.numel())
    return sum(norms, torch.zeros(samples, device="cpu"))


def _refusal(model: nn.Module, sample: int) -> ModelError:
    problem = f"Samples interact, so none has a Jacobian of its own: sample {sample}'s input moves another's output"
    for name, module in model.named_modules():
        if isinstance(module, AnyBatchNorm) and (module.training or module.running_mean is None):
            cure = "Use mode='eval'" if module.running_mean is not None else "Let that layer keep running statistics"
            return ModelError(
                f"{problem}, as {f'layer {name}' if name else 'the model'} ({type(module).__name__}) normalises by "
                "the batch's statistics.",
                f"{cure}. For products with the whole batch's Jacobian, use jvp, or grad with loss='vjp'.",
                layer=name,
                sample=sample,
            )
    return ModelError(
        f"{problem}.",
        "Put the samples on axis 0, as batch_first=True does, or send batches of one sample. For products with the "
        "whole batch's Jacobian, use jvp, or grad with loss='vjp'.",
        sample=sample,
    )
