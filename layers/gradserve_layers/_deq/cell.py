"""The user's cell, held still: within one solve it must be the same function at every evaluation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree

from gradserve_layers._errors import InputError
from gradserve_layers._replay import AutocastState, RandomState


class SteadyCell:
    """Every evaluation draws the same random numbers, and sees the same buffers and parametrized weights."""

    def __init__(self, cell: Callable[..., Any], structure: pytree.TreeSpec, device: torch.device, layer: nn.Module):
        self.modules = list(cell.modules()) if isinstance(cell, nn.Module) else []
        self._cell, self._structure, self._layer = cell, structure, layer
        self._device, self._autocast = device, AutocastState(device)
        self._buffers = [
            (module, name, buffer)
            for module in self.modules
            for name, buffer in module._buffers.items()
            if buffer is not None and _is_plain(buffer)
        ]

    @property
    def mixes_samples(self) -> bool:
        return any(isinstance(m, _BatchNorm) and (m.training or m.running_mean is None) for m in self.modules)

    @contextmanager
    def held(self) -> Iterator[None]:
        """The span of one call of the layer."""
        with ExitStack() as stack:
            if parametrized := [module for module in self.modules if parametrize.is_parametrized(module)]:
                stack.enter_context(parametrize.cached())
            # Now, while autograd is on: a weight first cached during the solve would have no gradient.
            for module in parametrized:
                for name in module.get_submodule("parametrizations")._modules:
                    getattr(module, name)
            self._random = RandomState(self._device)
            # Tied buffers stay tied.
            self._copies = {id(buffer): buffer.clone() for _, _, buffer in self._buffers}
            self.writes_buffers = False
            yield

    def rehearse(self, z: Sequence[Tensor], x: Any) -> list[Tensor]:
        """An evaluation that leaves the buffers as they are."""
        for module, name, buffer in self._buffers:
            module._buffers[name] = self._copies[id(buffer)].copy_(buffer)
        try:
            return self.evaluate(z, x)
        finally:
            for module, name, buffer in self._buffers:
                if module._buffers[name] is not self._copies[id(buffer)]:
                    self.writes_buffers = True
                module._buffers[name] = buffer

    def would_update_buffers(self) -> bool:
        """Going by the latest rehearsal."""
        return self.writes_buffers or not all(torch.equal(b, self._copies[id(b)]) for _, _, b in self._buffers)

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
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _shapes(parts: Sequence[object]) -> list[object]:
    return [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
