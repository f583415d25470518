"""The rule that multiplies each batch's matrix by the caller's vectors."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradserve_curvature._data.inputs import InputVector
from gradserve_curvature._data.setting import Setting
from gradserve_curvature._errors import DataError, NonFiniteError, listed
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.parameters import split_vector
from gradserve_curvature._tensors.trees import Tree, leaves

Parts = Sequence[Tensor | None]  # a tensor for each variable, where None stands for zeros
LinearMap = Callable[[Parts], list[Tensor | None]]  # one batch's matrix, from one vector to its product


class Vectors:
    """The caller's vectors, checked, and handed out batch by batch."""

    def __init__(self, of: Setting, vector: Tree, input_vector: Tree) -> None:
        self._count, self._sent_input_vector = len(of.parameters), input_vector
        self.vector: list[Tensor] | None = None
        self.input_vector: InputVector | None = None
        self.stack: int | None = None
        if vector is not None:
            self.vector, self.stack = split_vector(vector, of.parameters)
        parts = dict(zip(of.parameters, self.vector or (), strict=False)) | dict(leaves(input_vector, "input_vector"))
        check_vector(parts)
        if empty := [name for name, part in parts.items() if self.stack == 0 and not part.numel()]:
            raise DataError(f"The stack of vectors is empty in {listed(empty)}.", "Give at least one vector.")

    def multiply(self, matrix: LinearMap, variables: Sequence[Tensor], by_inputs: Parts = ()) -> list[Tensor | None]:
        by_parameters: Parts = [None] * self._count if self.vector is None else self.vector
        directions = [*by_parameters, *by_inputs]
        if self.stack is None:
            return matrix(directions)
        products = [matrix([None if v is None else v[k] for v in directions]) for k in range(self.stack)]
        return [_stacked(column, x) for x, column in zip(variables, zip(*products, strict=True), strict=True)]

    def input_directions(self, step: Step) -> Parts:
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
            return [tensor.detach().cos().expand(*stack, *tensor.shape) for tensor in step.inputs.values()]
        return self.input_vector.take(step.inputs, step.recurring)


class Product(Vectors):
    """Several vectors share one batch's linearisation."""

    order, reads_output = 2, True

    def __init__(
        self, of: DataLoss, title: str, linearise: Callable[[Step], LinearMap], vector: Tree, input_vector: Tree
    ) -> None:
        super().__init__(of, vector, input_vector)
        self.title, self.linearise = title, linearise

    def __call__(self, step: Step) -> list[Tensor | None]:
        by_inputs = self.input_directions(step)
        matrix = self.linearise(replace(step, retain_graph=(self.stack or 1) > 1))
        return self.multiply(matrix, step.variables, by_inputs)


def check_vector(parts: dict[str, Tensor]) -> None:
    try:
        check_finite("The vector", parts, list(parts.values()))
    except NonFiniteError as error:
        raise NonFiniteError(error.message, "Look at how the vector was computed.", **error.details) from None


def zeros_if_reached(products: Parts, reached: Sequence[bool], variables: Sequence[Tensor]) -> list[Tensor | None]:
    """None in a product means that the loss does not reach the variable, and not that it is linear in it."""
    columns = zip(products, reached, variables, strict=True)
    return [
        torch.zeros_like(variable) if term is None and is_reached else term for term, is_reached, variable in columns
    ]


def _stacked(column: Parts, variable: Tensor) -> Tensor | None:
    if all(product is None for product in column):
        return None
    products = [torch.zeros_like(variable) if product is None else product for product in column]
    return products[0][None] if len(products) == 1 else torch.stack(products)


def _how_many(stack: int | None) -> str:
    return "one vector" if stack is None else f"a stack of {stack}"
