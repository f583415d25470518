"""Rare operators, or rare points, at which torch's derivative is wrong and no formula stands in."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradserve_curvature._exact.elementwise import has_small_entries
from gradserve_curvature._exact.engine import unwatched_grad
from gradserve_curvature._exact.fault import IN_FORWARD_MODE, Refusal
from gradserve_curvature._exact.nodes import nodes_from
from gradserve_curvature._torch_internals import HIDDEN_OPERATORS, incoming_gradients


def _multiplies(reduce: str) -> bool:
    return reduce == "prod"


def _multiplies_small_entries(
    reduce: str, self: Tensor, src: Tensor | None = None, source: Tensor | None = None
) -> bool:
    return _multiplies(reduce) and any(has_small_entries(part) for part in (self, src, source) if part is not None)


def _has_repeated_singular_values(S: Tensor) -> bool:
    return bool((-S.diff() <= 16 * torch.finfo(S.dtype).eps * S[..., :1]).any())


def _has_a_zero_that_moves(node: Any, result: Tensor) -> bool:
    """A magnitude that is 0 whatever the weights are, as in silence or behind a ReLU, does no harm."""
    magnitude, is_zero = node.next_functions[0], result == 0
    if magnitude[0] is None or not is_zero.any():
        return False
    leaves = [behind.variable for behind in nodes_from([magnitude[0]]) if hasattr(behind, "variable")]
    weights = is_zero * torch.linspace(1, 2, result.numel()).reshape(result.shape).to(result.real)
    edge: Any = GradientEdge(*magnitude)
    weights = weights.sum_to_size(incoming_gradients(edge.node)[edge.output_nr].shape)
    gradients = unwatched_grad([edge], leaves, [weights], retain_graph=True, allow_unused=True)
    return any(gradient is not None and bool(gradient.any()) for gradient in gradients)


_IN_REVERSE = "Take that derivative in reverse mode, with torch.autograd.grad or torch.func.vjp."

REFUSALS = (
    Refusal(
        ("as_strided_scatter",), 1, "as_strided_scatter", "at any point", "Use slice_scatter, or assign to a clone."
    ),
    Refusal(
        ("polar",),
        1,
        "polar",
        "where the magnitude is 0",
        "Write torch.complex(r * angle.cos(), r * angle.sin()).",
        only_if=_has_a_zero_that_moves,
        overrides=False,
    ),
    Refusal(
        ("sparse_sampled_addmm",),
        2,
        "sparse.sampled_addmm",
        "beyond the first",
        "Gather the rows and columns by their indices, and multiply those.",
        overrides=False,
    ),
    Refusal(
        HIDDEN_OPERATORS["svd"],
        3,
        "svd",
        "at repeated singular values, in a loss that itself differentiates",
        "Move the matrix off that point, as by adding a little noise.",
        only_if=_has_repeated_singular_values,
    ),
    Refusal(
        ("scatter_reduce.two",),
        IN_FORWARD_MODE,
        "scatter_reduce",
        "with 'prod' in forward mode",
        _IN_REVERSE,
        only_if=_multiplies,
    ),
    Refusal(
        ("scatter_reduce.two", "index_reduce"),
        3,
        "scatter_reduce or index_reduce",
        "with 'prod' beside 0, in a loss that itself differentiates",
        "Gather the factors into rows, and use torch.prod.",
        only_if=_multiplies_small_entries,
        overrides=False,
    ),
)
