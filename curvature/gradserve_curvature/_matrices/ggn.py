"""The generalised Gauss-Newton matrix (Schraudolph, 2002): the Hessian of the loss with the model made linear."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gradserve_curvature._autograd.graphs import nodes_behind
from gradserve_curvature._errors import ModelError, listed, warn
from gradserve_curvature._linear.jacobian import Jacobian
from gradserve_curvature._linear.product import LinearMap
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.large_logits import expanded_ones
from gradserve_curvature._loss.named import CriterionLoss
from gradserve_curvature._matrices.base import Curvature
from gradserve_curvature._matrices.hessian import hessian_by
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._tensors.trees import leaves

_LINEAR_LOSSES = ("NllLossBackward", "NllLoss2DBackward")


class GGN(Curvature):
    """Jᵀ H J + damping·I, where J is the Jacobian of the model's output and H the Hessian of the loss in that output.

    It is positive semi-definite if the loss is convex in the output.

    Args:
        model: The model, or a ready `DataLoss` in place of `model`, `data` and `loss`.
        data: One batch, or an iterable of batches. A batch is a tensor, a mapping or `(input, target)`.
        loss: A name such as "cross_entropy", one of torch's losses, or your own `loss(output, target)`.
        damping: What is added to the diagonal.
        memory_budget: How many bytes of graphs to keep between products, which then skip the forward pass and the first
            backward pass. By default a share of the device's free memory. Give 0 for a single product.
        tuned: Use faster second-order rules for the layers that have them. They change only the rounding.
        **options: Any of `DataLoss`, such as `params`, `wrt` and `pieces`. `loss_params` is False unless given here. A
            `dtype` also holds the estimators to that precision, where by default they take one that can meet their
            `tol`.

    Examples:
        >>> model, batch = nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2))
        >>> GGN(DataLoss(model, batch, "mse", params="bias"), damping=0.5) @ torch.ones(2)
        tensor([1.5000, 1.5000])
    """

    title = "The GGN-vector product"

    def _adapted(self, of: DataLoss) -> DataLoss:
        return with_output_apart(of, type(self).__name__)

    def linearise(self, step: Step) -> LinearMap:
        if (hessian := _hessian_in_chunks(self.of, step)) is not None:
            return Jacobian([step.output], step, self.audit, [expanded_ones(step.output)]).around(hessian)
        outputs, hessian = hessian_in_output(step, self.parameters, self.audit)
        if not outputs:
            return lambda vector: [None] * len(vector)
        return Jacobian(outputs, step, self.audit).around(hessian)


def with_output_apart(of: DataLoss, needed_by: str) -> DataLoss:
    if of.loss is None or of.loss == "model":
        given = "an objective" if of.loss is None else "loss='model'"
        raise ModelError(
            f"{needed_by} needs the model's output apart from its loss, but {given} gives only the loss.",
            "Name a loss such as 'cross_entropy', or 'causal_lm' for a language model; give your own "
            "loss(output, target); or use the Hessian.",
        )
    return of.variant(forks_output=True)


def hessian_in_output(
    step: Step, parameters: Mapping[str, Tensor], audit: FunctionAudit
) -> tuple[list[Tensor], LinearMap]:
    """The model's outputs that have a graph, and H, the Hessian of `step.loss` in them."""
    outputs = [tensor for _, tensor in leaves(step.output) if tensor.requires_grad]
    _refuse_bypass(step.loss, outputs, parameters)
    if not outputs:
        return [], lambda _: []
    if _is_nll_of(step.loss, outputs):
        step = replace(step, loss=_as_cross_entropy(step.loss, outputs[0]))
    return outputs, hessian_by(outputs, step, audit, retain_graph=True)


def _hessian_in_chunks(of: DataLoss, step: Step) -> LinearMap | None:
    """H for large logits, from its formula. Autograd would hold their gradient too, which is as large as they are."""
    loss, logits = of.batch_loss(), step.output
    if not isinstance(loss, CriterionLoss) or not logits.requires_grad:
        return None
    if (rows := loss.criterion.in_chunks(logits, step.batch.target)) is None:
        return None
    shares = logits.new_full((len(logits),), 1 / step.scale)
    return lambda parts: [None if part is None else rows.hessian_times(logits, shares, part) for part in parts]


def _refuse_bypass(loss: Tensor, outputs: list[Tensor], parameters: Mapping[str, Tensor]) -> None:
    """Jᵀ H J would silently leave out a term that does not go through the output, such as weight decay."""
    nodes = nodes_behind([loss], short_of=outputs)
    read = {id(node.variable) for node in nodes if hasattr(node, "variable")} - set(map(id, outputs))
    if names := [name for name, parameter in parameters.items() if id(parameter) in read]:
        raise ModelError(
            f"The loss depends on {listed(names)} other than through the model's output, so it has no GGN.",
            "Return from forward all that the loss reads, express weight decay as damping, or use the Hessian.",
            names=names[:100],
        )


def _is_nll_of(loss: Tensor, outputs: list[Tensor]) -> bool:
    kinds = {type(node).__name__ for node in nodes_behind([loss], short_of=outputs)} - {"CloneBackward0"}
    return bool(kinds) and all(kind.startswith(_LINEAR_LOSSES) for kind in kinds)


def _as_cross_entropy(loss: Tensor, output: Tensor) -> Tensor:
    """nll is linear, so its GGN is zero. On log-probabilities it equals cross-entropy, whose GGN is the Fisher."""
    classes = min(1, output.ndim - 1)
    totals = widened(output).logsumexp(classes)
    if totals.numel() and float(totals.detach().abs().max()) > 0.05:  # bfloat16 rounds by less
        warn(
            "zero_matrix",
            "The nll loss is linear in an output that is not log-probabilities, so its GGN is zero. "
            "End the model with log_softmax, or use 'cross_entropy'.",
        )
        return loss
    weights = -torch.autograd.grad(loss, output, retain_graph=True)[0].sum(classes)
    return loss + (weights * totals).sum()
