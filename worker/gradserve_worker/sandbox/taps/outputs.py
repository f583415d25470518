"""Gives each module's output a place of its own in the graph, and leaves the model's values as they would be.

A module may return what others use too, as `nn.Identity` does. The model then goes on with a view of that, whose
gradient is only what comes through the module. Once shared memory is changed in place, autograd no longer tells its
views apart. That does no harm if the change was made through the output itself, and is refused otherwise.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire.torch_internals import pytree, version_of
from gradserve_common.wire.trees import Tree
from gradserve_worker.sandbox.torch_internals import base_of, nodes_recorded, number_of

_BOOKKEEPING = vars(nn.Module()).keys() - {"_buffers"}


class Entry:
    """What there was when a module was called."""

    def __init__(self, arguments: Tree) -> None:
        self._arguments = {id(tensor): (tensor, version_of(tensor)) for tensor in _tensors(arguments)}
        self.nodes_before = nodes_recorded()

    def was_given(self, tensor: Tensor) -> bool:
        return id(tensor) in self._arguments

    def has_changed(self, tensor: Tensor) -> bool:
        return self.was_given(tensor) and self._arguments[id(tensor)][1] != version_of(tensor)

    def shares_memory_with(self, tensor: Tensor) -> bool:
        return any(_memory(given) is _memory(tensor) for given, _ in self._arguments.values())


@dataclass(frozen=True, eq=False)
class _Held:
    """A tensor as it was when the tap `name` was made."""

    name: str
    tensor: Tensor
    version: int
    node: Any

    @classmethod
    def now(cls, name: str, tensor: Tensor) -> "_Held":
        return cls(name, tensor, version_of(tensor), tensor.grad_fn)

    @property
    def has_changed(self) -> bool:
        return version_of(self.tensor) != self.version


class Outputs(TorchFunctionMode):
    """As a mode, it sees through which tensor each change in place is made."""

    def __init__(self) -> None:
        super().__init__()
        self._tapped: dict[int, _Held] = {}
        # Both by the id of a tensor that owns memory.
        self._views: dict[int, list[_Held]] = defaultdict(list)  # not yet changed through themselves
        self._twins: dict[int, list[_Held]] = defaultdict(list)  # a frozen output and its copy, each under the other

    def own(self, name: str, output: Tensor, module: nn.Module, entry: Entry) -> Tensor:
        """What to tap, and to go on with, in the place of `output`."""
        if not output.requires_grad:
            original, output = output, tracked(output)
            if entry.shares_memory_with(original) or _keeps(module, original):
                self._twins[id(_memory(original))].append(_Held.now(name, output))
                self._twins[id(output)].append(_Held.now(name, original))
                if entry.has_changed(original):  # so whoever reads it from now on reads this output, past the tap
                    self._twins[id(_memory(original))].append(_Held(name, output, -1, None))
        elif not entry.has_changed(output) and self._is_shared(output, module, entry):
            output = output.view_as(output) if output.layout == torch.strided else output.clone()
        self._tapped[id(output)] = held = _Held.now(name, output)
        if (base := base_of(output)) is not None:
            self._views[id(base)].append(held)
        return output

    def end_step(self) -> None:
        mixed = [view.name for views in self._views.values() for view in views if view.has_changed]
        self.forget()
        if mixed:
            raise _mixed_error(mixed[0])

    def forget(self) -> None:
        self._tapped.clear()
        self._views.clear()
        self._twins.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else None
        views = self._views.get(id(_memory(target)), []) if isinstance(target, Tensor) else []
        unchanged = [view for view in views if not view.has_changed]
        node = args[0].grad_fn if unchanged else None
        result = func(*args, **(kwargs or {}))
        if unchanged and unchanged[0].has_changed:
            through = set(_first_inputs(node, down_to=min(_number(view.node) for view in unchanged)))
            views[:] = [
                view for view in views if not (view in unchanged and (view.node in through or view.tensor is target))
            ]
        if self._twins and isinstance(result, Tensor):
            for tensor in _tensors((args, kwargs)):
                if stale := [twin.name for twin in self._twins.get(id(_memory(tensor)), ()) if twin.has_changed]:
                    raise _mixed_error(stale[0])
        return result

    def _is_shared(self, output: Tensor, module: nn.Module, entry: Entry) -> bool:
        is_older = entry.was_given(output) or _number(output.grad_fn) < entry.nodes_before
        tapped = self._tapped.get(id(output))
        return is_older or (tapped is not None and not tapped.has_changed) or _keeps(module, output)


def is_float(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def tracked(tensor: Tensor) -> Tensor:
    """What a frozen layer gives has no gradient until it is asked for. The copy may be changed in place."""
    return tensor.detach().requires_grad_().clone() if is_float(tensor) and not tensor.requires_grad else tensor


def _keeps(module: nn.Module, tensor: Tensor) -> bool:
    attributes = [value for name, value in vars(module).items() if name not in _BOOKKEEPING]
    return any(leaf is tensor for leaf in pytree.tree_leaves(attributes))


def _tensors(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_inference()]


def _memory(tensor: Tensor) -> Tensor:
    base = base_of(tensor)
    return tensor if base is None else base


def _number(node: Any) -> int:
    return -1 if node is None else number_of(node)


def _first_inputs(node: Any, down_to: int) -> Iterator[Any]:
    """From a view's node, those of the views that it was made from."""
    while node is not None and number_of(node) >= down_to:
        yield node
        node = node.next_functions[0][0] if node.next_functions else None


def _mixed_error(name: str) -> JobFailure:
    return JobFailure(
        "invalid_model",
        f"The output of {name} shares its memory with another tensor, and a change in place mixes the uses of the "
        "two, so the gradient at that output cannot be told apart.",
        f"Make that change out of place, as with inplace=False, or leave {name} out of `taps`.",
        tap=name,
    )
