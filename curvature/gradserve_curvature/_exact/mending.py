"""Reverse mode: finds the nodes whose derivative would be wrong, and gives each a hook that mends or refuses it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradserve_curvature._exact import in_place_on_views
from gradserve_curvature._exact.engine import unwatched_grad
from gradserve_curvature._exact.fault import Fault, Formula, Refusal, parameters_of
from gradserve_curvature._exact.hook import Gradients, Mend
from gradserve_curvature._exact.inner import running_modules
from gradserve_curvature._exact.nodes import is_custom, nodes_from, root_of
from gradserve_curvature._exact.table import FAULTS
from gradserve_curvature._model_state.buffers import ScratchBuffers
from gradserve_curvature._tensors.out_of_memory import is_machines_fault
from gradserve_curvature._torch_internals import SavedTensor, packed_fields, saved_by

_MENDED_TO = "gradserve.mended_to"  # in a root's metadata: the order up to which all behind it is right
_HOOK = "gradserve.mend"  # in a node's, where `footprint` finds what the hook holds


class _FaultsOfNodes(dict[type, list[Fault]]):
    def __missing__(self, node_class: type) -> list[Fault]:
        name = node_class.__name__[:-1]
        self[node_class] = [fault for fault in FAULTS if name in map(node_name, fault.operators)]
        return self[node_class]


_FAULTS_OF = _FaultsOfNodes()


@cache
def node_name(operator: str) -> str:
    """As torch names it, but for a last digit: NativeLayerNormBackward0."""
    return operator.partition(".")[0].removesuffix("_forward").title().replace("_", "") + "Backward"


def mend(outputs: Sequence[Any], order: int) -> list[Any]:
    """Make the derivatives of the graph right up to that order. Returns its custom nodes, which are not judged."""
    roots, custom = list(map(root_of, outputs)), []
    faulty: dict[Any, list[Fault]] = {}
    for node in nodes_from(roots):
        if isinstance(node, BackwardCFunction):
            custom.append(node)
        elif faults := _FAULTS_OF[type(node)]:
            due = [fault for fault in faults if fault.wrong_from <= order and fault not in node.metadata]
            if due and _HOOK not in node.metadata:
                faulty[node] = due
        elif order > 1 and type(node).__name__ == "CopySlices":
            in_place_on_views.note()
    if any(map(_is_packed, faulty)):
        _in_one_pass(lambda: _attach(faulty))
    else:
        _attach(faulty)
    for root in filter(None, roots):
        root.metadata[_MENDED_TO] = max(order, root.metadata.get(_MENDED_TO, 0))
    return list(filter(is_custom, custom))


def mend_once(outputs: Sequence[Any], order: int) -> None:
    """As `mend`, for a graph that may be differentiated many times."""
    if any(root.metadata.get(_MENDED_TO, 0) < order for root in filter(None, map(root_of, outputs))):
        mend(outputs, order)


def _attach(faulty: Mapping[Any, list[Fault]]) -> None:
    for node, faults in faulty.items():
        kept = _Kept(node)
        try:
            fault = next(
                (found for found in faults if found.only_if is None or found.only_if(**kept.read(found.only_if))), None
            )
            if isinstance(fault, Formula):
                node.metadata[_HOOK] = Mend(fault, kept.read(fault.function))
                node.register_hook(node.metadata[_HOOK])
            elif isinstance(fault, Refusal):
                node.metadata[_HOOK] = fault
                node.register_prehook(partial(_refuse, fault))
        except RuntimeError as error:  # freed or overwritten, which the node says itself if it runs
            if is_machines_fault(error):
                raise
            node.register_hook(partial(_fail, str(error)))
        node.metadata.update(dict.fromkeys(faults, "judged"))


def _refuse(fault: Refusal, _: Gradients) -> None:
    if fault.is_due():
        raise fault.error()


def _fail(message: str, *_: Gradients) -> None:
    raise RuntimeError(message)


class _Kept:
    """Reads each of a node's fields once, which is all that a checkpoint allows."""

    def __init__(self, node: Any) -> None:
        self._node, self._values = node, {"node": node}

    def read(self, function: Callable[..., object]) -> dict[str, Any]:
        for name in parameters_of(function):
            if name not in self._values:
                with suppress(AttributeError):
                    self._values[name] = self._usable(saved_by(self._node, name))
        return {name: self._values[name] for name in parameters_of(function) if name in self._values}

    def _usable(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.grad_fn is self._node:  # which would then never be freed
            return value.detach()
        if type(value) is int and value >= 1 << 63:  # a node gives the axis -1 as 2⁶⁴ − 1
            return value - (1 << 64)
        return tuple(map(self._usable, value)) if type(value) is tuple else value


def _is_packed(node: Any) -> bool:
    with suppress(RuntimeError):
        saved: list[Any] = [getattr(node, field) for field in packed_fields(node)]
        return any(isinstance(tensor, SavedTensor) and tensor.unpack_hook is not None for tensor in saved)  # type: ignore[attr-defined]
    return False


def _in_one_pass(read: Callable[[], None]) -> None:
    """A checkpoint hands out each saved tensor once in a backward pass, and outside one runs again for each tensor."""
    start = torch.zeros((), device="cpu", requires_grad=True)
    start.register_hook(lambda _: read())
    with ScratchBuffers(running_modules()):  # this run of its layers must move no running statistics
        unwatched_grad([start], [start])
