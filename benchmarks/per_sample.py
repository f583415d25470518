"""Each sample's gradient, against `torch.func`."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.curvature import case
from benchmarks.measuring import Figure, medians
from gradserve_curvature import DataLoss, per_sample_gradient


def figures(device: str) -> Iterator[Figure]:
    torch.backends.cudnn.allow_tf32 = False  # for the peer, as it is for us
    for name in ("resnet20", "gpt"):
        yield against_vmap(name, device)


def by_vmap(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    def loss(weights: dict[str, Tensor], sample: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, weights, sample[None]), labels)

    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    with sdpa_kernel(SDPBackend.MATH):  # vmap has no rule for the fused kernel
        gradients = vmap(grad(loss), in_dims=(None, 0, 0))(weights, x, y.view(len(x), -1))
    return {name: stack.cpu() for name, stack in gradients.items()}


def against_vmap(name: str, device: str) -> Figure:
    model, batch = case(name, device)

    def by_us() -> dict[str, Tensor]:
        return per_sample_gradient(DataLoss(model, batch, "cross_entropy")).params

    ours, theirs = medians(by_us, lambda: by_vmap(model, *batch), rounds=11)
    mine, other = by_us(), by_vmap(model, *batch)
    gap = max(float((mine[key] - other[key]).norm() / other[key].norm()) for key in other)
    detail = f"{theirs * 1e3:.0f} / {ours * 1e3:.0f} ms, within {gap:.0e}"
    return Figure(f"Per-sample gradients of {name}: speed against vmap", theirs / ours, detail, at_least=1.2)
