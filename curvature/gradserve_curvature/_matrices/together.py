"""One matrix over the batches of several processes. Only the leader runs an estimator, so none can disagree with it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor

from gradserve_curvature._matrices.base import Curvature, Precision
from gradserve_curvature._sweep.totals import mean_over_nothing
from gradserve_curvature._tensors.journal import Group

T = TypeVar("T")
_DTYPES = (None, "float32", "float64")


def lead(matrix: Curvature, group: Group | None, compute: Callable[[], T]) -> T | None:
    """The leader gets `compute()`, in which the matrix is that of all the batches. The others serve its products."""
    if group is None:
        return compute()
    if not group.is_leader:
        _serve(matrix, group)
        return None
    matrix.multiply_together = lambda form, rows: _ask(form, rows, group)
    try:
        result = compute()
    finally:
        matrix.multiply_together = None
    group.broadcast(_order(0, matrix))
    return result


def lead_and_tell(matrix: Curvature, group: Group | None, compute: Callable[[], T]) -> T:
    """As `lead`, but every process gets the value."""
    value = cast(T, lead(matrix, group, compute))
    return value if group is None else group.agreed(lambda: value)


def _order(count: int, matrix: Curvature) -> Tensor:
    dtype, keeps_graphs = matrix.precision
    return torch.tensor([count, _DTYPES.index(dtype), keeps_graphs, matrix.crossings.are_left_out], device="cpu")


def _ask(matrix: Curvature, rows: Tensor, group: Group) -> Tensor:
    """Σ weight·product / Σ weight. Of the products, only the leader's has the damping."""
    rows = rows.detach().to(matrix.dtype).contiguous()
    group.broadcast(_order(rows.numel() // matrix.size, matrix))
    group.broadcast(rows)
    product, own_weight, (loss, weight, sums) = _add_up(matrix, rows, group)
    if not weight:
        raise mean_over_nothing()
    divisor = 1.0 if sums else weight
    matrix.loss, matrix.loss_weight = loss / divisor, None if sums else weight
    return product.div_(divisor).add_(rows.to(product), alpha=matrix.damping * (1 - own_weight / divisor))


def _serve(matrix: Curvature, group: Group) -> None:
    matrix.damping, order = 0.0, _order(0, matrix)
    while True:
        group.broadcast(order)
        count, dtype, keeps_graphs, is_for_diagonal = order.tolist()
        if not count:
            return
        form = matrix.in_precision(Precision(_DTYPES[dtype], bool(keeps_graphs)))
        rows = torch.empty(count, form.size, dtype=form.dtype, device=form.device)
        group.broadcast(rows)
        with form.for_its_diagonal() if is_for_diagonal else nullcontext():
            _add_up(form, rows, group)


def _add_up(matrix: Curvature, rows: Tensor, group: Group) -> tuple[Tensor, float, list[float]]:
    """The weighted sum of the products; this process's weight; the sums of the losses, the weights and `is_sum`."""
    product, loss, weight, is_sum = rows, 0.0, 0.0, False
    if group.has_batches:
        product, loss, is_sum = matrix.apply_alone(rows), matrix.loss or 0.0, matrix.loss_weight is None
        weight = 1.0 if matrix.loss_weight is None else matrix.loss_weight
    sums = torch.tensor([weight * loss, weight, is_sum], dtype=torch.float64, device="cpu")
    group.add_up(product.mul_(weight))
    group.add_up(sums)
    return product, weight, sums.tolist()
