"""The Hessian of the loss over a whole data set, known by its products (Pearlmutter, 1994)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_curvature._custom_functions import FunctionAudit
from gradserve_curvature._data_loss import DataLoss, Derivative, Progress
from gradserve_curvature._errors import DataError, ModelError, NonFiniteError, listed
from gradserve_curvature._finite import check_finite
from gradserve_curvature._graphs import differentiate
from gradserve_curvature._inputs import InputVector
from gradserve_curvature._own_losses import LossFunction
from gradserve_curvature._parameters import split_vector
from gradserve_curvature._piecewise import sweep
from gradserve_curvature._sums import widened
from gradserve_curvature._sweep import Step
from gradserve_curvature._trees import Tree, leaves, map_leaves
from gradserve_curvature._weight_norm import refuse_fused_weight_norm


class Hessian:
    """∇²loss + damping·I, as one fixed matrix: in every product each batch has the same dropout masks and buffers.

    The other options are those of `DataLoss`.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Tree,
        loss: str | LossFunction | None = None,
        *,
        damping: float = 0.0,
        **options: Any,
    ) -> None:
        self.of = DataLoss(model, data, loss, **options)
        self.damping = damping
        self._audit = FunctionAudit()

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The chosen parameters, in the order of a flat vector."""
        return self.of.parameters

    def __matmul__(self, vector: Tree) -> Tree:
        """The product, in the vector's own form: a mapping, a list in order or a flat tensor.

        Several vectors are stacked on a new first axis. With `wrt="input"` the vector is shaped like the input.
        """
        if self.of.wrt == "input":
            return self.product(input_vector=vector).input
        if self.of.wrt == "both":
            raise ModelError("With wrt='both' a vector has two parts.", "Call product(vector, input_vector).")
        parts = self.product(vector).params
        if isinstance(vector, Tensor):
            sizes = (parameter.numel() for parameter in self.parameters.values())
            return torch.cat(
                [it.reshape(*vector.shape[:-1], n) for it, n in zip(parts.values(), sizes, strict=True)], -1
            )
        return parts if isinstance(vector, Mapping) else list(parts.values())

    def product(self, vector: Tree = None, input_vector: Tree = None, progress: Progress | None = None) -> Derivative:
        """The product and the loss, from one pass over the data. With `wrt="both"`, a part left out is zeros."""
        given = {name for name, part in (("params", vector), ("input", input_vector)) if part is not None}
        if not given or (self.of.wrt != "both" and given != {self.of.wrt}):
            raise DataError(
                f"The vectors given do not fit wrt={self.of.wrt!r}.",
                "Give vector for the parameters, input_vector for the input, and either or both with wrt='both'.",
            )
        rule = _Product(self.of, self._audit, vector, input_vector)
        result = sweep(self.of, rule).run(progress)
        if rule.input_vector is not None:
            rule.input_vector.check_used_up()
        return self._damped(result, rule) if self.damping else result

    def _damped(self, result: Derivative, rule: "_Product") -> Derivative:
        def damp(product: Tensor, vector: Tensor) -> Tensor:
            return torch.add(widened(product), vector.to(product.device), alpha=self.damping).to(product.dtype)

        if rule.vector is not None:
            pairs = zip(result.params.items(), rule.vector, strict=True)
            result = replace(result, params={name: damp(product, part) for (name, product), part in pairs})
        if rule.input_vector is not None:
            parts = rule.input_vector.parts
            result = replace(result, input=map_leaves(lambda path, it: damp(it, parts[path]), result.input))
        damped = {**result.params, **dict(leaves(result.input, "input"))}
        check_finite("The damped product", damped, list(damped.values()))
        return result


class _Product:
    """Hv = ∇⟨∇loss, v⟩. Several vectors share one batch's first-order graph."""

    title, order = "The Hessian-vector product", 2

    def __init__(self, of: DataLoss, audit: FunctionAudit, vector: Tree, input_vector: Tree) -> None:
        self._audit, self._count, self._sent_input_vector = audit, len(of.parameters), input_vector
        self.vector: list[Tensor] | None = None
        self.input_vector: InputVector | None = None
        self.stack: int | None = None
        if vector is not None:
            self.vector, self.stack = split_vector(vector, of.parameters)
        parts = dict(zip(of.parameters, self.vector or (), strict=False)) | dict(leaves(input_vector, "input_vector"))
        try:
            check_finite("The vector", parts, list(parts.values()))
        except NonFiniteError as error:
            raise NonFiniteError(error.message, "Look at how the vector was computed.", **error.details) from None
        if empty := [name for name, part in parts.items() if self.stack == 0 and not part.numel()]:
            raise DataError(f"The stack of vectors is empty in {listed(empty)}.", "Give at least one vector.")

    def __call__(self, step: Step) -> list[Tensor | None]:
        by_parameters: Sequence[Tensor | None] = [None] * self._count if self.vector is None else self.vector
        directions = [*by_parameters, *self._input_directions(step)]
        refuse_fused_weight_norm(step.loss)
        with self._audit.watching(step):
            gradients = differentiate([step.loss], step.variables, create_graph=True)
        # A gradient that has no graph is constant: the loss is linear there.
        curved = [
            (g, v)
            for g, v in zip(gradients, directions, strict=True)
            if g is not None and g.requires_grad and v is not None
        ]
        outputs = [g for g, _ in curved]
        count = self.stack or 1
        products = [
            differentiate(
                outputs,
                step.variables,
                [v if self.stack is None else v[k] for _, v in curved],
                retain_graph=k + 1 < count,
            )
            for k in range(count)
        ]
        columns = zip(step.variables, gradients, zip(*products, strict=True), strict=True)
        return [None if g is None and column[0] is None else self._stacked(column, it) for it, g, column in columns]

    def _input_directions(self, step: Step) -> Sequence[Tensor | None]:
        if self._sent_input_vector is None:
            return [None] * len(step.inputs)
        if self.input_vector is None:  # only an input can tell one vector from a stack of them
            self.input_vector = InputVector(self._sent_input_vector, step.inputs)
            if self.input_vector.stack == 0 or (self.vector is not None and self.stack != self.input_vector.stack):
                raise DataError(
                    f"vector is {_how_many(self.stack)}, but input_vector is {_how_many(self.input_vector.stack)}.",
                    "Stack the same number in both, and shape each input_vector like the inputs joined on axis 0.",
                )
            self.stack = self.input_vector.stack
        if step.is_trial:  # any direction will do in which a sample has the same rows together and apart
            stack = () if self.stack is None else (self.stack,)
            return [it.detach().cos().expand(*stack, *it.shape) for it in step.inputs.values()]
        return self.input_vector.take(step.inputs, step.recurring)

    def _stacked(self, column: tuple[Tensor | None, ...], variable: Tensor) -> Tensor:
        products = [torch.zeros_like(variable) if it is None else it for it in column]
        return products[0] if self.stack is None else torch.stack(products)


def _how_many(stack: int | None) -> str:
    return "one vector" if stack is None else f"a stack of {stack}"
