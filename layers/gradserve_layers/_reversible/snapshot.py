"""What a module held when it ran, so that it can run the same way again and leave no trace.

By the backward pass its buffers have moved on, it may be in another mode, and `functional_call` has taken back
the weights that it lent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradserve_layers._torch_internals import buffer_table, parameter_table, version_of

# Small buffers are always copied, because batch norm writes its statistics without raising their version.
ALWAYS_COPIED = 16384

BOOKKEEPING = frozenset(vars(nn.Module()))

Slot = tuple[dict[str, Any], str, Any]


def version(tensor: Tensor) -> int:
    try:
        return version_of(tensor)
    except RuntimeError:  # made in inference mode
        return 0


class Snapshot:
    """Made before the module runs, and completed after."""

    __slots__ = ("_buffers", "_modules", "_slots", "_versions", "_watched")

    def __init__(self, module: nn.Module) -> None:
        self._modules = list(module.modules())
        self._buffers: list[Slot] = [
            (buffer_table(it), name, buffer if is_lazy(buffer) else buffer.detach().clone())
            for it in self._modules
            if len(buffer_table(it))
            for name, buffer in buffer_table(it).items()
            if buffer is not None and not buffer.requires_grad
        ]
        self._slots: list[Slot] = []
        self._watched: list[Slot] = []
        self._versions = [buffer_identity(held[name]) for held, name, _ in self._buffers]

    def complete(self) -> None:
        """Attributes are read afterwards, since an `inverse` may rely on what `forward` has left there."""
        for index, (held, name, copy) in enumerate(self._buffers):
            if copy.numel() > ALWAYS_COPIED and buffer_identity(held[name]) == self._versions[index]:
                self._buffers[index] = (held, name, held[name])  # a constant, such as a mask
        tensors: list[Slot] = []
        for module in self._modules:
            attributes = vars(module)
            self._slots.append((attributes, "training", module.training))
            for name, value in parameter_table(module).items():
                if value is not None:
                    tensors.append((parameter_table(module), name, value))
            for name in attributes.keys() - BOOKKEEPING:
                if isinstance(attributes[name], Tensor):
                    tensors.append((attributes, name, without_history(attributes[name])))
            for name, buffer in buffer_table(module).items():
                if buffer is not None and buffer.requires_grad:
                    tensors.append((buffer_table(module), name, buffer))
        self._modules = []
        self._slots += tensors
        self._watched = [it for it in tensors + self._buffers if not is_lazy(it[2])]
        self._versions = [version(tensor) for _, _, tensor in self._watched]

    def changed(self) -> str | None:
        """The name of a tensor that has been written to since."""
        for (_, name, tensor), then in zip(self._watched, self._versions, strict=True):
            if version(tensor) != then:
                return name
        return None

    @contextmanager
    def restored(self) -> Iterator[None]:
        slots = self._slots + [(held, name, buffer.clone()) for held, name, buffer in self._buffers]
        # TorchScript's stand-ins for dicts have no `get`.
        now = [(held, name, held[name] if name in held else None) for held, name, _ in slots]  # noqa: SIM401
        try:
            for held, name, value in slots:
                held[name] = value
            yield
        finally:
            for held, name, value in now:
                held[name] = value


def buffer_identity(buffer: Tensor | None) -> int:
    return 0 if buffer is None or is_lazy(buffer) else hash((id(buffer), version(buffer)))


def without_history(tensor: Tensor) -> Tensor:
    """Its graph may lead back to this snapshot, in a cycle that Python cannot collect."""
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


class KernelChoice:
    """The switches that select attention's and cuDNN's kernels, which differ in what they save."""

    def __init__(self) -> None:
        cuda = torch.backends.cuda
        self._switches = (
            cuda.flash_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
            cuda.math_sdp_enabled(),
            cuda.cudnn_sdp_enabled(),
            torch.backends.cudnn.enabled,
        )

    @contextmanager
    def replayed(self) -> Iterator[None]:
        now = KernelChoice()
        if now._switches == self._switches:
            yield
            return
        self._restore()
        try:
            yield
        finally:
            now._restore()

    def _restore(self) -> None:
        cuda = torch.backends.cuda
        flash, efficient, math, cudnn_attention, torch.backends.cudnn.enabled = self._switches
        cuda.enable_flash_sdp(flash)
        cuda.enable_mem_efficient_sdp(efficient)
        cuda.enable_math_sdp(math)
        cuda.enable_cudnn_sdp(cudnn_attention)
