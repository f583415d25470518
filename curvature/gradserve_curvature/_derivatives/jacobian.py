"""The Jacobian of each sample's output by its own input.

If samples do not interact, one pass gives the same row, or the same column, of every sample's Jacobian. If they do, it
gives sums over samples, so each batch is checked.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from gradserve_curvature._autograd.graphs import repeatable_vjp
from gradserve_curvature._derivatives.parameter_jacobian import ParameterJacobians
from gradserve_curvature._errors import DataError, ModelError, NotDifferentiableError, listed, warn
from gradserve_curvature._linear.basis import images_of_basis, joined_rows
from gradserve_curvature._linear.jacobian import Jacobian, noise_like
from gradserve_curvature._linear.mixing import refuse_mixing
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.outputs import BatchOutput, DataOutput, OnBatch, OutputSweep, Reach, float_outputs
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._tensors.trees import labelled, map_leaves, shaped_like

COLUMN_COST = 2  # in rows, counting the pass that prepares for columns


def jacobian(of: DataOutput, on_batch: OnBatch, *, wrt: Literal["input", "params"] = "input") -> None:
    """One pass over the data, which gives `on_batch` each batch's Jacobians as its `derivative`.

    They are nested as the output and then as the input, and each has the shape (samples, *output, *input). With
    respect to the parameters, each part of the output has a mapping by name, of (samples, *output, *parameter).

    Args:
        of: The model and the data.
        on_batch: Is given a `BatchOutput` for each batch.
        wrt: Differentiate with respect to the "input" or the "params".

    Examples:
        >>> of, results = DataOutput(nn.Linear(3, 2), torch.randn(8, 3)), []
        >>> jacobian(of, results.append)
        >>> results[0].derivative.shape
        torch.Size([8, 2, 3])
    """
    if wrt not in ("input", "params"):
        raise ModelError(f"wrt is {wrt!r}.", "Use 'input' or 'params'.")
    by_input = wrt == "input"
    rule = _SampleJacobians(of) if by_input else ParameterJacobians(of)
    try:
        OutputSweep(of, order=2 if by_input else 1, by_input=by_input).run(rule, on_batch)
    except DataError as error:
        if error.details.get("expected") != "floats":
            raise
        hint = "Send floating-point inputs, such as embeddings in place of token ids."
        raise DataError(error.message, hint, **error.details) from None
    rule.reach.warn()


class _SampleJacobians:
    def __init__(self, of: DataOutput) -> None:
        self._model, self._audit = of.model, FunctionAudit()
        self.reach = Reach()

    def __call__(self, step: Step) -> BatchOutput:
        outputs, inputs = _by_sample(float_outputs(step.output), step.inputs)
        ys, xs = list(outputs.values()), list(inputs.values())
        step, u = replace(step, variables=xs), noise_like(ys)
        vjp = repeatable_vjp(step.loss, ys, xs, self._model)
        pulled = vjp(u)
        names = list(labelled("input", inputs))
        check_finite("The Jacobian", names, pulled, step.index)
        self.reach.note(names, pulled)

        eps = max(torch.finfo(tensor.dtype).eps for tensor in (*ys, *xs))
        by_columns = self._by_columns(step, ys) if COLUMN_COST * _width(xs) < _width(ys) else None
        matrices = images_of_basis(vjp, ys, xs, step.loss) if by_columns is None else by_columns
        mismatch = _mismatch(matrices, joined_rows(u, ys, matrices.dtype), joined_rows(pulled, xs, matrices.dtype))
        if not mismatch <= min(100 * eps, 1e-5):
            refuse_mixing(vjp, u, self._model, eps)
            if by_columns is not None and not mismatch <= max(1e-4, 4 * eps):  # part of the backward was hidden
                matrices = images_of_basis(vjp, ys, xs, step.loss)

        blocks: dict[str, dict[str, Tensor]] = {}
        for (output, y), rows in zip(outputs.items(), matrices.split(_widths(ys), 1), strict=True):
            columns = zip(inputs.items(), rows.split(_widths(xs), 2), strict=True)
            blocks[output] = {path: block.reshape((*y.shape, *x.shape[1:])).to(x.dtype) for (path, x), block in columns}
            check_finite("The Jacobian", names, list(blocks[output].values()), step.index)
        nested = map_leaves(
            lambda path, _: shaped_like(step.batch.input, blocks[path]), shaped_like(step.output, outputs)
        )
        return BatchOutput(None, nested)

    def _by_columns(self, step: Step, ys: list[Tensor]) -> Tensor | None:
        """None if the backward pass cannot be differentiated, which rows do not need."""
        try:
            return images_of_basis(Jacobian(ys, step, self._audit).jvp, step.variables, ys, step.loss).mT
        except NotDifferentiableError:
            return None


def _by_sample(outputs: dict[str, Tensor], inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those with one row for each sample. The samples are counted by the first input that is as long as an output."""
    named = labelled("input", inputs) | labelled("output", outputs)
    if complex_ones := [name for name, tensor in named.items() if tensor.is_complex()]:
        raise NotDifferentiableError(
            f"A Jacobian is of real numbers, but {listed(complex_ones)} is complex.",
            "Pass the real and imaginary parts on an axis of their own, as torch.view_as_real does.",
        )
    lengths = {output.shape[:1] for output in outputs.values() if output.ndim}
    samples = next((tensor.shape[:1] for tensor in inputs.values() if tensor.shape[:1] in lengths), None)
    if samples is None:
        shapes = ", ".join(f"{name} is {tuple(tensor.shape)}" for name, tensor in named.items())
        raise ModelError(
            f"No output has one row for each sample of an input: {shapes}.",
            "Put the samples on axis 0 of the input and the output, as batch_first=True does.",
        )
    if shared := [name for name, tensor in named.items() if tensor.shape[:1] != samples]:
        warn("left_out", f"Left {listed(shared)} out of the Jacobian: axis 0 is not that of the samples.")
    outputs, inputs = ({path: x for path, x in part.items() if x.shape[:1] == samples} for part in (outputs, inputs))
    return outputs, inputs


def _mismatch(matrices: Tensor, u: Tensor, pulled: Tensor) -> float:
    """How far the matrices are from giving Jᵀu, for the worst sample and relative to its Jacobian."""
    if not matrices.numel():
        return 0.0
    found = (u.to(matrices)[:, None] @ matrices)[:, 0]
    errors = widened(found - pulled.to(matrices)).norm(dim=1) / widened(matrices).norm(dim=(1, 2))
    return float(errors.nan_to_num(0, math.inf).max())


def _widths(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.shape[1:].numel() for tensor in tensors]


def _width(tensors: Sequence[Tensor]) -> int:
    return sum(_widths(tensors))
