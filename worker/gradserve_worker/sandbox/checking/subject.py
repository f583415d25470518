"""What is checked: the loss on one batch, as a function that gives the same value each time."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire.torch_internals import pytree
from gradserve_common.wire.trees import Tree
from gradserve_curvature import DataError, DataLoss
from gradserve_worker.sandbox import device
from gradserve_worker.sandbox.checking.differences import Noise, products
from gradserve_worker.sandbox.checking.graphs import nodes_behind
from gradserve_worker.sandbox.loading.held_state import hold_state

Gradients = dict[str, Tensor | None]


class Subject:
    """Its variables are the chosen parameters, or the input's floats if the model has none to train."""

    def __init__(self, loss: DataLoss, batch: Tree, index: int) -> None:
        self.model, self.batch, self.index = loss.model, batch, index
        self.seed = (loss.seed + loss.first_batch + index) % 2**63
        self._loss, self._device = loss, loss.device or torch.device("cpu")
        self.by_input = not loss.parameters
        self.variables = dict(loss.parameters)
        if self.by_input:
            inputs = list(floats_in(self._read(loss.batch_loss()).input))
            self.variables = {
                f"input {at}" if len(inputs) > 1 else "the input": tensor for at, tensor in enumerate(inputs)
            }
        if not self.variables:
            message = "There is nothing to differentiate: no parameter requires a gradient, and no input is a float."
            raise JobFailure("invalid_model", message, "Name some parameters with params.")
        for variable in self.variables.values():
            variable.requires_grad_()
        self.restore: Callable[[], None] = lambda: None

    def hold_state(self) -> None:
        """From now on, each evaluation starts from the buffers, attributes and generators as they are now."""
        self.restore = hold_state(self._loss.modules)

    def reseed(self) -> None:
        random.seed(self.seed)
        np.random.seed(self.seed % 2**32)
        device.seed(self._device, self.seed)

    def evaluate(self) -> Tensor:
        self.restore()
        self.reseed()
        batch_loss = self._loss.batch_loss()
        batch = self._read(batch_loss)
        if self.by_input:
            copies = (variable.clone() for variable in self.variables.values())
            batch.input = pytree.tree_map(lambda leaf: next(copies) if has_floats(leaf) else leaf, batch.input)
        try:
            return batch_loss(batch).value
        except DataError as error:
            error.in_batch(self.index)
            raise

    def gradients(self, value: Tensor) -> Gradients:
        """Through `.grad`, since a custom backward may write that itself, as a reentrant checkpoint does."""
        for variable in self.variables.values():
            variable.grad = None
        if value.requires_grad:
            value.backward(retain_graph=True)
        return {
            name: None if variable.grad is None else variable.grad.to_dense()
            for name, variable in self.variables.items()
        }

    def variables_behind(self, tensors: list[Tensor]) -> list[str]:
        found = {id(getattr(node, "variable", None)) for node in nodes_behind(tensors)}
        return [name for name, variable in self.variables.items() if id(variable) in found]

    def _read(self, batch_loss: Any) -> Any:
        try:
            return batch_loss.read(self.batch)
        except DataError as error:
            error.in_batch(self.index)
            raise


def random_projection(seed: int) -> Callable[[Any, Any], Tensor]:
    """A loss that every number in the output bears on, but for the -inf of a mask."""

    def loss(output: Any, target: Any) -> Tensor:
        noise, parts = Noise(seed), list(floats_in(output))
        if not parts:
            message = f"The model's output, of type {type(output).__name__}, holds no floating-point tensor."
            raise JobFailure("invalid_model", message, "Return tensors from forward, or give a loss or an objective.")
        terms = [products(noise.like(part), part.masked_fill(part == -torch.inf, 0)).double().sum() for part in parts]
        return torch.stack(terms).sum()

    return loss


def has_floats(thing: object) -> bool:
    return isinstance(thing, Tensor) and (thing.is_floating_point() or thing.is_complex())


def floats_in(tree: Any) -> Iterator[Tensor]:
    if has_floats(tree):
        yield tree
    elif isinstance(tree, Mapping | tuple | list):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from floats_in(item)
    elif is_dataclass(tree) or isinstance(tree, torch.distributions.Distribution):
        yield from floats_in(getattr(tree, "__dict__", {}))
