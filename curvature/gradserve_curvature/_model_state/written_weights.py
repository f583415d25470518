"""Parameters that a forward pass writes to. They are put back, as buffers are, or the model is refused.

A constraint, such as max_norm or a clamp, does the same to any batch, so each may start from the caller's weights. A
layer that initialises itself from its first batch does not: its answer would depend on how the data is read.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradserve_curvature._errors import ModelError, listed
from gradserve_curvature._model_state.flags import Flags, is_raised
from gradserve_curvature._model_state.reachable import MISSING
from gradserve_curvature._model_state.writers import limits_its_norm, may_write
from gradserve_curvature._torch_internals import buffer_table, parameter_table, version_of

# A write through `.data` leaves no mark but the values, and a copy of all the weights is too dear for every pass. So
# small parameters are copied, and large ones only where the code that runs names a way to write.
_SMALL = 4096

SentBuffers = dict[int, dict[str, Tensor | None]]  # the caller's, by the id of a module's table


class _Slot(NamedTuple):
    module: nn.Module
    name: str
    parameter: Tensor
    alias: Tensor  # which keeps the memory that `.data = …` would let go
    copy: Tensor | None

    @property
    def is_replaced(self) -> bool:
        table = parameter_table(self.module)  # TorchScript's is not a dict
        return self.name not in table or table[self.name] is not self.parameter


class WrittenWeights:
    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, writers = modules, [*filter(may_write, modules)]
        exposed = {part for module in writers for part in module.modules()}
        self._slots = [
            _Slot(
                module, name, parameter, alias, alias.clone() if alias.numel() <= _SMALL or module in exposed else None
            )
            for module in modules
            for name, parameter in parameter_table(module).items()
            if parameter is not None and (alias := _alias_of(parameter)) is not None
        ]
        self._versions = [version_of(slot.parameter) for slot in self._slots]
        self._attributes = [vars(module).copy() for module in modules]
        self._flags = Flags(writers) if writers else None
        self.any_changed = False

    def restore(self, sent_buffers: SentBuffers) -> ModelError | None:
        """Returns the reason to refuse the model, if there is one."""
        touched = self._touched()
        changed = [
            slot
            for slot in touched
            if slot.copy is None or slot.is_replaced or not _same(slot.parameter.data, slot.copy)
        ]
        refusal = self._refusal(changed, sent_buffers) if changed else None
        for module, name, parameter, alias, copy in touched:
            parameter_table(module)[name], parameter.data = parameter, alias
            if copy is not None and changed:
                alias.copy_(copy)
        if changed:
            self.any_changed, self._versions = True, [version_of(slot.parameter) for slot in self._slots]
        if refusal is not None:  # or it would take itself to be initialised
            for _, undo in [*self._flags.raised()] if self._flags else ():
                undo()
            for module, attributes in zip(self._modules, self._attributes, strict=True):
                vars(module).clear()
                vars(module).update(attributes)
        return refusal

    def _touched(self) -> list[_Slot]:
        values_hold = _all_same([(slot.alias, slot.copy) for slot in self._slots if slot.copy is not None])
        return [
            slot
            for slot, version in zip(self._slots, self._versions, strict=True)
            if slot.is_replaced
            or _place(slot.parameter) != _place(slot.alias)
            or (
                version_of(slot.parameter) != version
                if slot.copy is None
                else not (values_hold or _same(slot.alias, slot.copy))
            )
        ]

    def _refusal(self, changed: list[_Slot], sent_buffers: SentBuffers) -> ModelError | None:
        paths = {module: f"{path}." if path else "" for path, module in self._modules[0].named_modules()}
        names = [paths.get(slot.module, "") + slot.name for slot in changed]
        replaced = [
            name for name, slot in zip(names, changed, strict=True) if slot.is_replaced and slot.parameter.requires_grad
        ]
        if replaced:
            return ModelError(
                f"The forward pass replaces {listed(replaced)} with a new parameter, so the derivative would be lost.",
                "If it does so only at first, run one batch through the model before you give it. Otherwise compute a "
                "plain tensor from the parameter, and use that.",
                names=replaced[:100],
            )
        if not (owners := {slot.module for slot in changed if not limits_its_norm(slot.module)}):
            return None
        flags = [
            repr(paths.get(module, "") + name)
            for module, attributes in zip(self._modules, self._attributes, strict=True)
            if not owners.isdisjoint(module.modules()) and not _is_our_wrapper(module)
            for name in _own_flags(module, attributes, sent_buffers.get(id(buffer_table(module)), {}))
        ]
        flags += [f"a flag ({name})" for name, _ in self._flags.raised()] if self._flags else []
        if not flags:
            return None
        return ModelError(
            f"The forward pass changes {listed(names)} along with {flags[0]}, as a layer does that initialises itself "
            "from its first batch. So there is no one point to take derivatives at.",
            "Run one batch through the model before you give it, so that it is initialised. If it changes them at "
            "every call, keep them in buffers, or make the change outside forward.",
            names=names[:100],
        )


def _is_our_wrapper(module: nn.Module) -> bool:
    """It keeps records of its own, as of what a backward pass reached, and initialises nothing."""
    return type(module).__module__.startswith("gradserve_")


def _own_flags(module: nn.Module, attributes: dict[str, object], sent: dict[str, Tensor | None]) -> list[str]:
    """Its attributes and buffers that have changed."""
    names = [name for name, now in vars(module).items() if is_raised(attributes.get(name, MISSING), now)]
    pairs = ((name, sent.get(name), now) for name, now in buffer_table(module).items())
    return names + [
        name for name, old, new in pairs if new is not old and (new is None or old is None or not _same(new, old))
    ]


def _alias_of(parameter: Tensor) -> Tensor | None:
    """None for one that has no plain memory of its own."""
    if nn.parameter.is_lazy(parameter) or type(alias := parameter.data) is not Tensor:
        return None
    return alias if alias.layout is torch.strided and not (alias.is_meta or alias.is_inference()) else None


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _same(left: Tensor, right: Tensor) -> bool:
    if (left.shape, left.dtype, left.device) != (right.shape, right.dtype, right.device):
        return False
    left, right = left.to_dense(), right.to_dense()
    return left.equal(right) or bool(torch.isclose(left, right, rtol=0, atol=0, equal_nan=True).all())


def _all_same(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """On an accelerator each answer waits for the device, so there is only one."""
    if all(left.is_cpu for left, _ in pairs):
        return all(left.equal(right) for left, right in pairs)
    return bool(torch.stack([(left == right).all().to(pairs[0][0].device) for left, right in pairs]).all())
