"""The user's cell, held still: within one solve it must be the same function at every evaluation."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.utils import parametrize

from gradserve_layers._errors import InputError
from gradserve_layers._rehearsal import rehearsal
from gradserve_layers._replay import AutocastState, RandomState
from gradserve_layers._torch_internals import AnyBatchNorm, buffer_table, child_table, pytree, version_of


class SteadyCell:
    """Every evaluation draws the same random numbers, and sees the same buffers and parametrized weights."""

    def __init__(self, cell: Callable[..., Any], structure: pytree.TreeSpec, device: torch.device, layer: nn.Module):
        self._cell, self._structure, self._layer = cell, structure, layer
        self._device, self._autocast = device, AutocastState(device)
        self._records = torch.is_grad_enabled()
        self.modules: dict[nn.Module, None] = {}  # an ordered set
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._copies: dict[int, Tensor] = {}  # by the buffer's id, so that tied buffers stay tied
        self._rebinds_buffers = False
        self._rehearsals = 0
        self._after_first: RandomState | None = None

    @property
    def mixes_samples(self) -> bool:
        return any(isinstance(m, AnyBatchNorm) and (m.training or m.running_mean is None) for m in self.modules)

    @contextmanager
    def held(self) -> Iterator[None]:
        """The span of one call of the layer."""
        with ExitStack() as self._contexts:
            if isinstance(self._cell, nn.Module):
                self._adopt(self._cell)
            self._random = RandomState(self._device)
            yield
            # A cell may keep what it drew the first time, and draw nothing later. The next call must not draw it again.
            if self._after_first is not None and self._random.same_as(RandomState(self._device)):
                self._after_first.restore()

    def finding_modules(self) -> AbstractContextManager[object]:
        """For the first rehearsal: a cell that is a plain function shows its modules only by calling them."""
        if isinstance(self._cell, nn.Module):
            return nullcontext()
        thread = threading.get_ident()

        def on_call(module: nn.Module, arguments: object) -> None:
            if module not in self.modules and threading.get_ident() == thread:
                known = len(self._buffers)
                self._adopt(module)
                self._lend_copies(self._buffers[known:])

        return register_module_forward_pre_hook(on_call)

    def _adopt(self, root: nn.Module) -> None:
        modules = [module for module in root.modules() if module not in self.modules]
        self.modules.update(dict.fromkeys(modules))
        for module in filter(parametrize.is_parametrized, modules):
            self._contexts.enter_context(parametrize.cached())
            # A weight that was first cached by the solve, under `no_grad`, would have no gradient.
            with torch.set_grad_enabled(self._records):
                for name in child_table(module.get_submodule("parametrizations")):
                    getattr(module, name)
        for module in modules:
            for name, buffer in buffer_table(module).items():
                if buffer is not None and _is_plain(buffer):
                    self._buffers.append((module, name, buffer))
                    self._copies[id(buffer)] = torch.empty_like(buffer)

    def _lend_copies(self, buffers: Sequence[tuple[nn.Module, str, Tensor]]) -> None:
        for module, name, buffer in buffers:
            buffer_table(module)[name] = self._copies[id(buffer)].copy_(buffer)

    @rehearsal()
    def rehearse(self, z: Sequence[Tensor], x: Any) -> list[Tensor]:
        """An evaluation that leaves the buffers as they are."""
        output = self._with_copies(z, x)
        self._rehearsals += 1
        if self._after_first is None:
            self._after_first = RandomState(self._device)
        elif self._rehearsals == 2:
            now = RandomState(self._device)
            if not (now.same_as(self._random) or now.same_as(self._after_first)):
                # It keeps some of its first draws, and what it draws each time must not repeat those.
                self._random = self._after_first
                return self._with_copies(z, x)
        return output

    def _with_copies(self, z: Sequence[Tensor], x: Any) -> list[Tensor]:
        self._lend_copies(self._buffers)
        try:
            return self.evaluate(z, x)
        finally:
            for module, name, buffer in self._buffers:
                if buffer_table(module)[name] is not self._copies[id(buffer)]:
                    self._rebinds_buffers = True
                buffer_table(module)[name] = buffer

    def would_update_buffers(self) -> bool:
        """Going by the latest rehearsal."""
        return self._rebinds_buffers or not all(torch.equal(b, self._copies[id(b)]) for _, _, b in self._buffers)

    def evaluate(self, z: Sequence[Tensor], x: Any) -> list[Tensor]:
        arguments = [leaf for leaf in (*z, *pytree.tree_leaves(x)) if isinstance(leaf, Tensor)]
        versions = _versions(arguments)
        self._random.restore()
        with self._autocast.replayed():
            output = pytree.tree_leaves(self._cell(pytree.tree_unflatten(z, self._structure), x))
        if _versions(arguments) != versions:
            raise InputError(
                "The DEQ's cell changed `z` or `x` in place, and the solver needs both again.",
                "Write `z = z + …` for `z += …`, and do not apply an `inplace=True` module to an argument.",
                layer=self._layer,
            )
        if (returned := _shapes(output)) != (given := _shapes(z)):
            raise InputError(
                f"The DEQ's cell took a state of shapes {given} and returned {returned}.",
                "The cell must return a state like the one it takes. Pass `z0` if that is not shaped like `x`.",
                layer=self._layer,
            )
        return output


def _is_plain(buffer: Tensor) -> bool:
    return buffer.layout == torch.strided and not buffer.requires_grad and not nn.parameter.is_lazy(buffer)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in tensors if not tensor.is_inference()]


def _shapes(parts: Sequence[object]) -> list[object]:
    return [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
