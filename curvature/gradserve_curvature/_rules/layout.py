"""Between convolutions, gradients and tangents travel channels-last, which spares the kernels their reordering.

The forward pass's values keep torch's layout. So does a gradient that user code might see and call `view` on: only a
node that is marked here is handed another.
"""

from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._torch_internals import is_one_of_many, version_of

_MARK = "takes channels-last gradients"


def channels_last(tensor: Tensor) -> Tensor:
    if tensor.dim() != 4 or is_one_of_many(tensor):
        return tensor
    return tensor.contiguous(memory_format=torch.channels_last)


def marked(image: Tensor) -> Tensor:
    node: Any = image.grad_fn
    if image.dim() == 4 and node is not None:
        node.metadata[_MARK] = True
    return image


def is_marked(tensor: Tensor) -> bool:
    """Whether a rule made this image, or it is a sum of such, as after a skip connection."""
    return tensor.dim() == 4 and _takes_any_layout(tensor.grad_fn, depth=4)


def _takes_any_layout(node: Any, depth: int) -> bool:
    if node is None:
        return False
    if _MARK not in node.metadata:
        node.metadata[_MARK] = (
            depth > 0
            and node.name() == "AddBackward0"
            and all(parent is None or _takes_any_layout(parent, depth - 1) for parent, _ in node.next_functions)
        )
    return bool(node.metadata[_MARK])


def restore_gradient_layout(tensor: Tensor) -> None:
    """For a tensor whose gradient user code is about to ask for."""
    if is_marked(tensor) and tensor.is_contiguous():
        tensor.register_hook(lambda g: None if g is None else g.contiguous())


def entered(image: Tensor) -> Tensor:
    """The image channels-last, for a rule to keep."""
    if image.dim() != 4 or image.is_contiguous(memory_format=torch.channels_last):
        return image
    result: Tensor = _Entry.apply(image, is_marked(image))  # type: ignore[no-untyped-call]
    return result


class _Entry(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, image: Tensor, takes_any_layout: bool) -> Tensor:
        ctx.takes_any_layout = takes_any_layout
        ctx.set_materialize_grads(False)
        producer: Any = image.grad_fn
        if getattr(producer, "kept_version", None) == version_of(image):  # a ReLU holds this very copy already
            kept: Tensor | None = producer.kept()
            if kept is not None:
                return kept.detach()
        return channels_last(image)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, None]:
        return g if g is None or ctx.takes_any_layout else g.contiguous(), None
