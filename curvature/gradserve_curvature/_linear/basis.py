"""The matrix of a linear map that treats each sample alone, from its images of the unit vectors."""

import math
import warnings
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from gradserve_curvature._autograd.graphs import custom_nodes, nodes_behind
from gradserve_curvature._linear.product import LinearMap
from gradserve_curvature._torch_internals import incoming_gradients

CHUNK_BYTES = 32 * 2**20  # for the gradients of the unit vectors that travel together


def images_of_basis(times: LinearMap, sources: Sequence[Tensor], targets: Sequence[Tensor], root: Tensor) -> Tensor:
    """Shaped (samples, entries of `sources`, entries of `targets`), on the CPU. `times` runs `root`'s graph."""
    samples, widths = len(sources[0]), [source.shape[1:].numel() for source in sources]
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in (*sources, *targets)))

    def image(unit: Tensor) -> Tensor:
        parts = zip(unit.split(widths), sources, strict=True)
        images = times([part.to(x).view(x.shape[1:]).expand(x.shape).contiguous() for part, x in parts])
        return joined_rows(images, targets, dtype)

    size = sum(widths)
    result = torch.empty(samples, size, sum(target.shape[1:].numel() for target in targets), dtype=dtype, device="cpu")
    # A backward that is written in Python may branch on its numbers, or leave torch.
    chunk = 1 if custom_nodes(root) else max(1, CHUNK_BYTES // _gradient_bytes(root))
    done = 0
    while done < size and result.numel():
        units = torch.zeros(min(chunk, size - done), size, device=sources[0].device)
        units.diagonal(done).fill_(1)
        if len(units) == 1:
            result[:, done] = image(units[0])
        else:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    result[:, done : done + len(units)] = torch.vmap(image, out_dims=1)(units)
            except Exception:  # an operator or a hook that vmap refuses; any other fault comes again
                chunk = 1
                continue
        done += len(units)
    return result


def joined_rows(parts: Sequence[Tensor | None], like: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Each sample's entries in one row, where None stands for zeros."""
    filled = (torch.zeros_like(tensor) if part is None else part for part, tensor in zip(parts, like, strict=True))
    return torch.cat([part.reshape(len(part), part.shape[1:].numel()).to(like[0].device, dtype) for part in filled], 1)


def _gradient_bytes(root: Tensor) -> int:
    """Of all the gradients of one backward pass, which bounds those that are alive at once."""
    gradients = (
        incoming
        for node in nodes_behind([root])
        if not hasattr(node, "variable")
        for incoming in incoming_gradients(node)
    )
    return max(1, sum(math.prod(grad.shape) * grad.dtype.itemsize for grad in gradients if not grad.is_nested_tensor))
