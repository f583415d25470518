"""The user's cell, held still: within one solve it must be the same function at every evaluation."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from gradserve_layers._deq.buffers import Buffers, keep_what_was_written_once, writers
from gradserve_layers._deq.ranks import Ranks
from gradserve_layers._deq.refusals import refuse_tangents
from gradserve_layers._deq.saved import hidden_from_hooks
from gradserve_layers._deq.stashes import FirstState, Tallies
from gradserve_layers._errors import InputError
from gradserve_layers._rehearsal import rehearsal
from gradserve_layers._replay import AutocastState, HostRandomState, RandomState
from gradserve_layers._torch_internals import AnyBatchNorm, child_table, parameter_table, pytree, version_of


class Reads(TorchFunctionMode):
    """Under `no_grad`, a tensor that requires a gradient has come from outside: this finds a cell's closure."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_grad_enabled():
            for leaf in pytree.tree_leaves((args, kwargs)):
                if isinstance(leaf, Tensor):
                    self.dtypes.add(leaf.dtype)
                    if leaf.requires_grad:
                        self.tensors[id(leaf)] = leaf
        return func(*args, **(kwargs or {}))


class SteadyCell:
    """Every evaluation draws the same random numbers, and sees the same buffers and parametrized weights.

    A call has one evaluation `first`, then any number of rehearsals, and at most one that is `final`.
    """

    def __init__(self, cell: Callable[..., Any], structure: pytree.TreeSpec, device: torch.device, layer: nn.Module):
        self._cell, self._structure, self._layer = cell, structure, layer
        self._device, self._autocast = device, AutocastState(device)
        self._records = torch.is_grad_enabled()
        self.modules: dict[nn.Module, None] = {}  # an ordered set
        self.buffers, self.ranks, self.reads = Buffers(), Ranks(device), Reads()
        self.keeps_tensors = False
        """Whether something that depends on z outlives an evaluation, for a loss to use."""
        self._tallies = Tallies()
        self._after_first: RandomState | None = None
        self._is_steady = False

    @property
    def mixes_samples(self) -> bool:
        norms = (module for module in self.modules if isinstance(module, AnyBatchNorm))
        return self.ranks.are_several or any(norm.training or norm.running_mean is None for norm in norms)

    @contextmanager
    def held(self) -> Iterator[None]:
        """The span of one call of the layer."""
        with ExitStack() as self._contexts:
            if isinstance(self._cell, nn.Module):
                self._adopt(self._cell)
            self._random = RandomState(self._device)
            yield
            # A cell may keep what it drew the first time, and draw nothing later. The next call must not draw it again.
            if self._after_first is not None and self._random.same_as(self._random_now()):
                self._after_first.restore()

    @rehearsal()
    def first(self, z: Sequence[Tensor], x: Any) -> list[Tensor]:
        """It shows the modules that the cell calls, the ranks that it meets, and whether it keeps tensors."""
        state, before = FirstState(self._layer), RandomState(self._device, host=True)
        parameters = (parameter for module in self.modules for parameter in parameter_table(module).values())
        with self.buffers.copied(), self._finding_modules(), self.ranks.watching(), hidden_from_hooks():
            output = self._evaluate(state.of(z, [*parameters, *pytree.tree_leaves(x)]) if self._records else z, x)
        refuse_tangents(output, self._layer)
        output = [part.detach() for part in output]
        self.keeps_tensors = self.ranks.any(state.is_kept())
        self._tallies.note_first()
        assert before.host is not None
        if not before.host.same_as(HostRandomState()):  # otherwise those generators are left to other threads
            self._random = before
        self._after_first = self._random_now()
        return output

    def rehearse(self, z: Sequence[Tensor], x: Any) -> list[Tensor]:
        """An evaluation that leaves the buffers as they are."""
        if not self._is_steady and (output := self._second(z, x)) is not None:
            return output
        with self.buffers.copied():
            return self._evaluate(z, x)

    def steady(self, z: Sequence[Tensor], x: Any) -> None:
        """Makes up for the second evaluation, if there has been none and what it shows is needed."""
        if not self._is_steady and (self._records or writers(self.buffers.latest)):
            with torch.no_grad():
                self._second(z, x)

    def final(self, z: Sequence[Tensor], x: Any) -> list[Tensor]:
        """The one evaluation that leaves its traces."""
        self._tallies.roll_back()
        return self._evaluate(z, x)

    @rehearsal()
    def _second(self, z: Sequence[Tensor], x: Any) -> list[Tensor] | None:
        """It shows what the cell does only at first. None if that changes the function, and so voids the output."""
        assert self._after_first is not None
        self._is_steady, first_loans = True, self.buffers.latest
        self.buffers = Buffers(self.modules)  # with those of lazy modules
        with self.buffers.copied(), self.reads:
            output = self._evaluate(z, x)
        now = self._random_now()
        is_void = not (now.same_as(self._random) or now.same_as(self._after_first))
        if is_void:  # it keeps some of its first draws, and what it draws each time must not repeat those
            self._random = self._after_first
        if keep_what_was_written_once(first_loans, self.buffers.latest):
            self.buffers, is_void = Buffers(self.modules), True
            cached = (loan.left for loan in first_loans if loan.left is not None and loan.left.requires_grad)
            self.reads.tensors |= {id(tensor): tensor for tensor in cached}
        return None if self.ranks.any(is_void) else output

    def _random_now(self) -> RandomState:
        return RandomState(self._device, host=self._random.host is not None)

    def _finding_modules(self) -> AbstractContextManager[object]:
        """A cell shows the modules that it borrows only by calling them."""
        thread = threading.get_ident()

        def on_call(module: nn.Module, arguments: object) -> None:
            if module not in self.modules and threading.get_ident() == thread:
                self._adopt(module)

        return register_module_forward_pre_hook(on_call)

    def _adopt(self, root: nn.Module) -> None:
        modules = [module for module in root.modules() if module not in self.modules]
        self.modules.update(dict.fromkeys(modules))
        for module in filter(parametrize.is_parametrized, modules):
            self._contexts.enter_context(parametrize.cached())
            # A weight that was first cached under `no_grad` would have no gradient.
            with torch.set_grad_enabled(self._records):
                for name in child_table(module.get_submodule("parametrizations")):
                    getattr(module, name)
        self.buffers.add(modules)
        if self._records:
            self._tallies.add(modules)

    def _evaluate(self, z: Sequence[Tensor], x: Any) -> list[Tensor]:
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


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in tensors if not tensor.is_inference()]


def _shapes(parts: Sequence[object]) -> list[object]:
    return [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
