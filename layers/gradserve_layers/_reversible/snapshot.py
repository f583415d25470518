"""What a module held when it ran, so that it can run the same way again and leave no trace.

By the backward pass its buffers and attributes have moved on, it may be in another mode or frozen, and
`functional_call` has taken back the weights that it lent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from gradserve_layers._reversible.copies import MOST_ITEMS, SCALARS, Copier
from gradserve_layers._reversible.read_only import is_stock
from gradserve_layers._torch_internals import buffer_table, child_table, parameter_table, version_of

# Small buffers are always copied, because batch norm writes its statistics without raising their version.
ALWAYS_COPIED = 16384

BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}

SIZES_AND_FLAGS = SCALARS | {tuple}

Table = dict[str, Any]


def version(tensor: Tensor) -> int:
    try:
        return version_of(tensor)
    except RuntimeError:  # made in inference mode
        return 0


class Held:
    """The state of one module, without that of its children."""

    __slots__ = ("attributes", "buffers", "children", "is_simple", "module", "trained", "weights")

    def __init__(self, module: nn.Module, copier: Copier, stock: bool = False) -> None:
        self.module = module
        self.attributes = attributes_of(module)
        # torch's own layers keep only sizes in their tuples.
        self.is_simple = stock and SIZES_AND_FLAGS.issuperset(map(type, self.attributes.values()))
        if not self.is_simple:
            self.attributes = {name: copier(value) for name, value in self.attributes.items()}
        self.children = dict(child_table(module).items())
        self.weights = dict(parameter_table(module).items())
        self.trained = [weight is not None and weight.requires_grad for weight in self.weights.values()]
        self.buffers = dict(buffer_table(module).items())

    def is_current(self) -> bool:
        """Whether the module is still like this, and will be after it has run."""
        module = self.module
        if not self.is_simple or self.buffers or child_table(module) != self.children:
            return False
        own, weights = vars(module), parameter_table(module)
        for name, value in self.attributes.items():
            if own.get(name) is not value:
                return False
        for (name, weight), trained in zip(self.weights.items(), self.trained, strict=True):
            if weights.get(name) is not weight or (weight is not None and weight.requires_grad != trained):
                return False
        return True


class Snapshot:
    """Made before the module runs, and completed after."""

    __slots__ = ("_after", "_before", "_large_buffers", "_watched", "is_stock", "lazy_layers")

    def __init__(self, module: nn.Module) -> None:
        copier, modules = Copier(), list(module.modules())
        self.is_stock = all(map(is_stock, modules))
        self.lazy_layers: list[nn.Module] = [] if self.is_stock else list(filter(is_uninitialised, modules))
        self._before = self._after = [Held(part, copier, self.is_stock) for part in modules]
        self._watched: list[tuple[str, Tensor, int]] = []
        self._large_buffers: list[tuple[Held, str, Tensor, int]] = []
        for held in self._before:
            for name, buffer in held.buffers.items():
                if is_state(buffer):
                    held.buffers[name] = buffer.detach().clone()
                    if buffer.numel() > ALWAYS_COPIED:
                        self._large_buffers.append((held, name, buffer, version(buffer)))

    def complete(self, for_inverse: bool = False) -> None:
        for held, name, buffer, then in self._large_buffers:
            if version(buffer) == then:
                held.buffers[name] = buffer  # a constant, such as a mask
        self._large_buffers = []
        for index, held in enumerate(self._before if self.lazy_layers else ()):
            if held.module in self.lazy_layers and not is_uninitialised(held.module):  # there is no way back
                held = self._before[index] = Held(held.module, Copier())
                held.buffers = {name: copied(buffer) for name, buffer in held.buffers.items()}
        for held in self._before:
            shared = [*held.weights.items(), *held.buffers.items()]
            if not self.is_stock:
                now = vars(held.module)
                shared += [
                    pair for pair in held.attributes.items() if is_large(pair[1]) and now.get(pair[0]) is pair[1]
                ]
            self._watched += [
                (name, tensor, version(tensor)) for name, tensor in shared if tensor is not None and not is_lazy(tensor)
            ]
        if for_inverse:
            copier = Copier()
            self._after = [left_for_inverse(held, copier) for held in self._before]

    def is_current(self) -> bool:
        return all(map(Held.is_current, self._before))

    def changed(self) -> str | None:
        """The name of a tensor that has been written to since."""
        for name, tensor, then in self._watched:
            if version(tensor) != then:
                return name
        return None

    @contextmanager
    def restored(self, for_inverse: bool = False) -> Iterator[None]:
        """Whatever the module writes inside the block goes to copies, which are dropped at its end."""
        states = self._after if for_inverse else self._before
        weights = self._stand_ins(states)
        copier = Copier(weights)
        undo: list[tuple[Table, Table]] = []

        def put(table: Table, then: Table) -> None:
            undo.append((table, dict(table.items())))
            refill(table, then)

        try:
            for held in filterfalse(Held.is_current, states):
                module = held.module
                if not isinstance(module, torch.jit.ScriptModule):
                    own = vars(module)
                    attributes = {name: copier(value) for name, value in held.attributes.items()}
                    put(own, {name: own[name] for name in BOOKKEEPING if name in own} | attributes)
                    if held.children or not self.is_stock:
                        put(child_table(module), held.children)
                if held.weights or not self.is_stock:
                    lent = {name: weights.get(id(weight), weight) for name, weight in held.weights.items()}
                    put(parameter_table(module), lent)
                if held.buffers or not self.is_stock:
                    put(buffer_table(module), {name: copied(buffer) for name, buffer in held.buffers.items()})
            yield
        finally:
            for table, now in undo:
                refill(table, now)

    def _stand_ins(self, states: list[Held]) -> dict[int, Tensor]:
        """For each weight that code of the user's could write to, and each that has been frozen or unfrozen."""
        made: dict[int, Tensor] = {}
        for held in states:
            for weight, trained in zip(held.weights.values(), held.trained, strict=True):
                if weight is None or is_lazy(weight) or id(weight) in made:
                    continue
                is_exposed = not self.is_stock and type(weight) in (nn.Parameter, Tensor) and weight.is_leaf
                if is_exposed or weight.requires_grad != trained:
                    values = weight.detach().clone() if is_exposed else weight.detach()
                    is_parameter = isinstance(weight, nn.Parameter)
                    made[id(weight)] = nn.Parameter(values, trained) if is_parameter else values.requires_grad_(trained)
                    vars(made[id(weight)]).update(vars(weight))  # what a library has noted on it
        return made


def left_for_inverse(before: Held, copier: Copier) -> Held:
    """An `inverse` may rely on what `forward` has left in attributes, and on a flag that says "initialised".

    Other buffers are as they were before, since both directions move them on, as spectral norm does.
    """
    after = Held(before.module, copier)
    for name, buffer in after.buffers.items():
        is_flag = is_state(buffer) and buffer.numel() == 1 and not is_stock(after.module)
        after.buffers[name] = copied(buffer) if is_flag or before.buffers.get(name) is None else before.buffers[name]
    return after


def attributes_of(module: nn.Module) -> Table:
    if isinstance(module, torch.jit.ScriptModule):
        return {}
    own = vars(module)
    return {name: own[name] for name in own.keys() - BOOKKEEPING}


def refill(table: Table, contents: Table) -> None:
    if isinstance(table, dict):
        if table.keys() != contents.keys():
            table.clear()
        table.update(contents)
    else:  # TorchScript's stand-in for a dict, whose keys are fixed
        for name, value in contents.items():
            table[name] = value


def is_uninitialised(module: nn.Module) -> bool:
    if not isinstance(module, LazyModuleMixin):
        return False
    return any(map(is_lazy, (*parameter_table(module).values(), *buffer_table(module).values())))


def is_state(buffer: Tensor | None) -> bool:
    return buffer is not None and not is_lazy(buffer) and not buffer.requires_grad


def is_large(value: object) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and (value.requires_grad or value.numel() > MOST_ITEMS)


def copied(buffer: Any) -> Any:
    return buffer.clone() if is_state(buffer) else buffer
