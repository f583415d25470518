"""A model with the arguments of one call. It travels by name, so its attributes are part of the module format."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire import tensors as tensor_files
from gradserve_common.wire.calls.objects import map_tensors, take_apart
from gradserve_common.wire.calls.state import Change, StateWatch, checksums
from gradserve_common.wire.torch_internals import after_running_pass, hook_table, parameter_table, version_of

NO_COTANGENTS = "none"  # the one entry of a batch that asks for the output


@dataclass
class KeptPass:
    """A forward job's outputs with their graph, which spare the backward job a second forward pass."""

    outputs: list[Tensor] | None = None
    """None if that graph would not serve, and once it has."""

    def take(self) -> list[Tensor]:
        outputs, self.outputs = self.outputs, None
        if outputs is None:
            raise RuntimeError("The model cannot run again, since its state has moved on.")
        return outputs


class ModelCall(nn.Module):
    """Gives the call's output; or, given cotangents c by their outputs' numbers, the scalar ⟨output, c⟩.

    The arguments are held here and not in the batch, so they may be any objects and keep their dtypes. Those that
    need a gradient are parameters, beside the model's.
    """

    holders: Any = ()  # of the state that a pass may change: `IfSent` at home, and a list on the worker
    kept: KeptPass | None = None  # only ever set on the worker

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        # A batch's floats take the dtype of the first parameter, and cotangents must lose nothing by it.
        self.widest = nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"), requires_grad=False)
        self.model, self.inputs = model, nn.Module()
        self.arguments = args, kwargs
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast: torch.dtype | None = None
        # Whether the backward pass came to each variable. A job gives zeros where autograd gives None.
        # It lies beside the model, since a buffer above would look like the flag of a layer that initialises itself.
        self.inputs.register_buffer("reached", torch.empty(0, dtype=torch.bool, device="cpu"))

    def train(self, mode: bool = True) -> "ModelCall":
        """This module itself stays in train mode, so that every job returns the buffers."""
        self.model.train(mode)
        return self

    def add_variables(self, tensors: Iterable[Tensor]) -> None:
        held = parameter_table(self.inputs)  # they need not be Parameters, and must stay the same objects
        for tensor in tensors:
            held[str(len(held))] = tensor

    def variables(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def forward(self, /, **cotangents: Tensor) -> Any:
        variables = self.variables().values()
        for variable in variables:
            (hook_table(variable) or {}).clear()  # they run at home, when the gradient arrives there
        if NO_COTANGENTS in cotangents:
            return self._described_output()
        reached, state = torch.zeros(len(variables), dtype=torch.bool), torch.empty(0, dtype=torch.uint8)
        self.inputs.register_buffer("reached", reached)
        self.inputs.register_buffer("state", state)  # what the backward pass changes in the model
        for index, variable in enumerate(variables):
            variable.register_hook(partial(_mark, reached, index))
        outputs = self._output_and_state()[0] if self.kept is None else self.kept.take()
        paired = pairing((outputs[int(number)], cotangent) for number, cotangent in cotangents.items())
        if paired.requires_grad:
            note = partial(_note_state, state, StateWatch(self.holders))
            # Twice, so that it comes after what the model's own layers leave for the end of the pass.
            paired.register_hook(lambda _: after_running_pass(lambda: after_running_pass(note)))
        return paired

    def _output_and_state(self) -> tuple[list[Tensor], Any, dict[str, Any]]:
        """The tensors of both, the output's layout, and what tells the state's changes."""
        watch = StateWatch(self.holders)
        outputs, layout = self._output()
        tensors, changes = watch.changes(outputs)
        return tensors, layout, {"outputs": len(outputs), "changes": changes}

    def _output(self) -> tuple[list[Tensor], Any]:
        with (
            torch.set_grad_enabled(self.grad_enabled),
            torch.autocast(self.widest.device.type, self.autocast, enabled=self.autocast is not None),
        ):
            # Copies, which the model may change in place, and which are as they were if the job runs it again.
            args, kwargs = map_tensors(torch.clone, self.arguments)
            return take_apart(self._called()(*args, **kwargs))

    def _called(self) -> Callable[..., Any]:
        return self.model

    def _described_output(self) -> dict[str, Any]:
        parameters = dict(self.model.named_parameters())
        versions, sums = list(map(version_of, parameters.values())), checksums(parameters.values())
        hooks_before = RemovableHandle.next_id
        tensors, layout, state = self._output_and_state()
        self._refuse_other_parameters(parameters)
        changed = {
            name: True
            for (name, weight), old in zip(parameters.items(), versions, strict=True)
            if version_of(weight) != old
        }
        for name, before, now in zip(parameters, sums, checksums(parameters.values()), strict=True):
            if before != now:
                changed.setdefault(name, False)
        # Once this job is over the weights are put back, and so are the buffers, which a hook may use.
        if self.kept is not None and not changed and RemovableHandle.next_id == hooks_before:
            self.kept.outputs = tensors
        about = {"layout": layout, "requires_grad": [tensor.requires_grad for tensor in tensors], "changed": changed}
        outputs = tensors[: state["outputs"]]
        dense = [tensor.detach().to_dense() for tensor in (*outputs, *map(parameters.__getitem__, changed))]
        # A job refuses an infinity, but a masked logit is no fault. So its sign travels apart.
        signs = {
            str(at): tensor.where(tensor.isinf(), 0).sign().char()
            for at, tensor in enumerate(dense)
            if _has_infinity(tensor)
        }
        return {
            "about": torch.frombuffer(bytearray(json.dumps(about).encode()), dtype=torch.uint8),
            "tensors": [
                tensor.where(~tensor.isinf(), 0) if str(at) in signs else tensor for at, tensor in enumerate(dense)
            ],
            "infinities": signs,
            "state": _as_bytes(tensors[len(outputs) :], state["changes"]),
        }

    def _refuse_other_parameters(self, before: dict[str, nn.Parameter]) -> None:
        known = set(before.values())
        for name, parameter in self.model.named_parameters():
            if parameter not in known:
                raise JobFailure(
                    "invalid_model",
                    f"The model's forward made a new parameter, {name}, which a remote call cannot bring home.",
                    "Create it in __init__, or call the model once in your own process first.",
                    key=name,
                )


class MethodCall(ModelCall):
    """The same for one of the model's methods. A worker that lacks this class fails, and does not run `forward`."""

    def __init__(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(model, args, kwargs)
        self.method = method

    def _called(self) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(self.model, self.method)
        return method


@dataclass(frozen=True)
class Returned:
    """What the forward job of a `ModelCall` tells."""

    tensors: list[Tensor]
    requires_grad: list[bool]
    layout: Any
    changed_parameters: dict[str, Tensor]  # as Embedding's max_norm changes its weight
    unseen_by_autograd: set[str]  # those among them that were changed through `.data`
    changes: list[Change]  # of other state. Their tensors follow the output's.

    @classmethod
    def read(cls, output: dict[str, Any]) -> "Returned":
        about, tensors = json.loads(output["about"].numpy().tobytes()), list(output["tensors"])
        for number, signs in output.get("infinities", {}).items():
            tensors[int(number)].masked_fill_(signs > 0, torch.inf).masked_fill_(signs < 0, -torch.inf)
        count = len(tensors) - len(about["changed"])
        changed = dict(zip(about["changed"], tensors[count:], strict=True))
        unseen = {name for name, is_seen in about["changed"].items() if not is_seen}
        kept, changes = read_state(output.get("state"))
        return cls([*tensors[:count], *kept], about["requires_grad"], about["layout"], changed, unseen, changes)


def read_state(state: Tensor | None) -> tuple[list[Tensor], list[Change]]:
    if state is None or not state.numel():
        return [], []
    tree: Any = tensor_files.decode(bytearray(state.numpy()))
    return list(tree.get("tensors", ())), json.loads(tree["changes"].numpy().tobytes())


def _as_bytes(tensors: list[Tensor], changes: list[Change]) -> Tensor:
    """A file inside the result, where a NaN that the model merely keeps fails no job."""
    if not changes:
        return torch.empty(0, dtype=torch.uint8)
    described = torch.frombuffer(bytearray(json.dumps(changes).encode()), dtype=torch.uint8)
    content = bytearray()
    for piece in tensor_files.encode({"tensors": [tensor.detach() for tensor in tensors], "changes": described}):
        content += piece
    return torch.frombuffer(content, dtype=torch.uint8)


def _note_state(state: Tensor, watch: StateWatch) -> None:
    """Once the backward pass is over. The job returns `state` among the buffers."""
    content = _as_bytes(*watch.changes([]))
    state.resize_(content.shape).copy_(content)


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
