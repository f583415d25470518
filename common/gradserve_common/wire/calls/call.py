"""A model with the arguments of one call. It travels by name, so its attributes are part of the module format."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_common.wire.calls.objects import map_tensors, take_apart
from gradserve_common.wire.torch_internals import hook_table, parameter_table, version_of

NO_COTANGENTS = "none"  # the one entry of a batch that asks for the output


class ModelCall(nn.Module):
    """Gives the call's output; or, given cotangents c by their outputs' numbers, the scalar ⟨output, c⟩.

    The arguments are held here and not in the batch, so they may be any objects and keep their dtypes. Those that
    need a gradient are parameters, beside the model's.
    """

    reached: Tensor

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        # A batch's floats take the dtype of the first parameter, and cotangents must lose nothing by it.
        self.widest = nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"), requires_grad=False)
        self.model, self.inputs = model, nn.Module()
        self.arguments = args, kwargs
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast: torch.dtype | None = None
        # Whether the backward pass came to each variable. A job gives zeros where autograd gives None.
        self.register_buffer("reached", torch.empty(0, dtype=torch.bool, device="cpu"))

    def train(self, mode: bool = True) -> "ModelCall":
        """This module itself stays in train mode, so that every job returns the buffers."""
        self.model.train(mode)
        return self

    def add_variables(self, tensors: Iterable[Tensor]) -> None:
        held = parameter_table(self.inputs)  # they need not be Parameters, and must stay the same objects
        for tensor in tensors:
            held[str(len(held))] = tensor

    def variables(self) -> dict[str, Tensor]:
        return {name: it for name, it in self.named_parameters() if it.requires_grad}

    def forward(self, /, **cotangents: Tensor) -> Any:
        variables = self.variables().values()
        for variable in variables:
            (hook_table(variable) or {}).clear()  # they run at home, when the gradient arrives there
        if NO_COTANGENTS in cotangents:
            return self._described_output()
        self.reached = torch.zeros(len(variables), dtype=torch.bool)
        for index, variable in enumerate(variables):
            variable.register_hook(partial(_mark, self.reached, index))
        outputs, _ = self._output()
        return pairing((outputs[int(number)], cotangent) for number, cotangent in cotangents.items())

    def _output(self) -> tuple[list[Tensor], Any]:
        with (
            torch.set_grad_enabled(self.grad_enabled),
            torch.autocast(self.widest.device.type, self.autocast, enabled=self.autocast is not None),
        ):
            # Copies, which the model may change in place, and which are as they were if the job runs it again.
            args, kwargs = map_tensors(torch.clone, self.arguments)
            return take_apart(self.model(*args, **kwargs))

    def _described_output(self) -> dict[str, Any]:
        versions = {name: version_of(it) for name, it in self.model.named_parameters()}
        tensors, layout = self._output()
        changed = {name: it for name, it in self.model.named_parameters() if version_of(it) != versions.get(name)}
        about = {"layout": layout, "requires_grad": [it.requires_grad for it in tensors], "changed": list(changed)}
        dense = [it.detach().to_dense() for it in (*tensors, *changed.values())]
        # A job refuses an infinity, but a masked logit is no fault. So its sign travels apart.
        signs = {str(at): it.where(it.isinf(), 0).sign().char() for at, it in enumerate(dense) if _has_infinity(it)}
        return {
            "about": torch.frombuffer(bytearray(json.dumps(about).encode()), dtype=torch.uint8),
            "tensors": [it.where(~it.isinf(), 0) if str(at) in signs else it for at, it in enumerate(dense)],
            "infinities": signs,
        }


@dataclass(frozen=True)
class Returned:
    """What the forward job of a `ModelCall` tells."""

    tensors: list[Tensor]
    requires_grad: list[bool]
    layout: Any
    changed_parameters: dict[str, Tensor]  # as Embedding's max_norm changes its weight

    @classmethod
    def read(cls, output: dict[str, Any]) -> "Returned":
        about, tensors = json.loads(output["about"].numpy().tobytes()), list(output["tensors"])
        for number, signs in output.get("infinities", {}).items():
            tensors[int(number)].masked_fill_(signs > 0, torch.inf).masked_fill_(signs < 0, -torch.inf)
        count = len(about["requires_grad"])
        changed = dict(zip(about["changed"], tensors[count:], strict=True))
        return cls(tensors[:count], about["requires_grad"], about["layout"], changed)


def pairing(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Σ Re⟨output, cotangent⟩ in float64. An infinite output, such as a masked logit, is a constant."""
    terms = []
    for output, cotangent in pairs:
        flat = output.to_dense().flatten()
        terms.append((flat.where(~flat.isinf(), 0).conj() * cotangent.flatten()).real.sum(dtype=torch.float64))
    return torch.stack(terms).sum()


def _has_infinity(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(tensor.isinf().any())


def _mark(reached: Tensor, index: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        reached[index] = True
