"""Runs a model in a wider dtype than its own, on copies of its weights, so that the caller's are never touched."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from gradserve_curvature._autograd.graphs import nodes_behind
from gradserve_curvature._model_state.reachable import MISSING
from gradserve_curvature._rules.layout import restore_gradient_layout
from gradserve_curvature._sweep.step import Around
from gradserve_curvature._tensors.dtypes import REAL_PARTS, is_narrower
from gradserve_curvature._torch_internals import buffer_table, in_func_transform, incoming_gradients, parameter_table

_CASTS = {"bfloat16": torch.bfloat16, "half": torch.float16, "float": torch.float32, "cfloat": torch.complex64}
_WRITERS = frozenset({"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})
_WIDENED = "_gradserve_widened"


class Widened(NamedTuple):
    dtype: torch.dtype
    own: torch.dtype | None  # of the coarsest weight. None if only casts and autocast were widened


def widening_of(error: BaseException) -> Widened | None:
    """How the model was widened when this was raised, if it was."""
    widened: Widened | None = vars(error).get(_WIDENED)
    return widened


def narrowest_behind(loss: Tensor) -> torch.dtype:
    """Of all that the loss's graph computes, whether the weights, a cast or autocast chose it."""
    dtypes = {incoming.dtype for node in nodes_behind([loss]) for incoming in incoming_gradients(node)}
    return _narrowest(dtypes) or torch.float64


def _narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    real = (REAL_PARTS[dtype] for dtype in dtypes if dtype in REAL_PARTS)
    return max(real, key=lambda dtype: torch.finfo(dtype).eps, default=None)


class Widening(TorchFunctionMode):
    """Within `weights()` the modules hold the copies. As a mode it widens the rest: casts, constants and autocast."""

    def __init__(self, dtype: torch.dtype, device: torch.device, chosen: dict[str, Tensor]) -> None:
        super().__init__()
        self.dtype, self._device_type, self.chosen = dtype, device.type, chosen
        self._wider = {
            own: dtype.to_complex() if own.is_complex else dtype for own in REAL_PARTS if is_narrower(own, dtype)
        }
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # holding the original keeps its id its own
        self._left: list[tuple[dict[str, Any], str, object, object]] = []  # (table, name, the caller's value, ours)

    @contextmanager
    def weights(self, roots: list[nn.Module]) -> Iterator[None]:
        """The copies take the present values, and stay the same objects, so that graphs on them can be kept."""
        modules = dict.fromkeys(module for root in roots for module in root.modules())
        tables = [table for module in modules for table in (parameter_table(module), buffer_table(module))]
        slots = [(table, name, tensor) for table in tables for name, tensor in table.items() if self._is_narrow(tensor)]
        with torch.inference_mode(False):
            narrow = {
                id(tensor): tensor
                for tensor in (*(tensor for _, _, tensor in slots), *filter(self._is_narrow, self.chosen.values()))
            }
            self._copies = {key: (tensor, self._fresh_copy(tensor)) for key, tensor in narrow.items()}
        with ExitStack() as undo:
            for table, name, original in slots:
                undo.callback(table.__setitem__, name, original)
                table[name] = self.copy_of(original)
            if torch.amp.is_autocast_available(self._device_type):
                undo.enter_context(torch.autocast(self._device_type, enabled=False))
            if "torch._dynamo" in sys.modules:  # compiled code would be compiled again, and this mode with it
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(self._own_attributes([vars(module) for module in modules]))
            try:
                yield
            except Exception as error:
                own = _narrowest(tensor.dtype for tensor in narrow.values())
                vars(error).setdefault(_WIDENED, Widened(self.dtype, own))
                raise

    @contextmanager
    def _own_attributes(self, tables: list[dict[str, Any]]) -> Iterator[None]:
        """What the forward pass sets, such as a cache, is in the wider dtype, and of no use to the caller's model."""
        sent = [table.copy() for table in tables]
        for table, name, callers, ours in self._left:
            if table.get(name, MISSING) is callers:
                table[name] = ours
        try:
            yield
        finally:
            self._left = [
                (table, name, before.get(name, MISSING), now)
                for table, before in zip(tables, sent, strict=True)
                for name, now in table.items()
                if now is not before.get(name, MISSING)
            ]
            for table, name, callers, _ in self._left:
                if callers is MISSING:
                    del table[name]
                else:
                    table[name] = callers

    def within(self, around: Around | None) -> Around:
        """The innermost mode is asked first, and a rule must be given the copies too."""

        @contextmanager
        def both() -> Iterator[None]:
            with nullcontext() if around is None else around(), self:
                yield

        return both

    def copy_of(self, tensor: Tensor) -> Tensor:
        return self._copies.get(id(tensor), (tensor, tensor))[1]

    def reaches_an_original(self, loss: Tensor) -> bool:
        """Its share of the derivative would be lost."""
        return any(id(getattr(node, "variable", None)) in self._copies for node in nodes_behind([loss]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch.autograd.grad and _can_take_edges(*args[:2], **kwargs):
            # A checkpoint runs its layers again in the backward pass. Given no tensors, the call leaves the mode on.
            for variable in args[1]:  # nor do the rules see it then
                restore_gradient_layout(variable)
            outputs, inputs = ([get_gradient_edge(self.copy_of(tensor)) for tensor in part] for part in args[:2])
            with self:
                return func(outputs, inputs, *args[2:], **kwargs)
        if func is Tensor.backward:
            with self:
                return torch.autograd.backward(args[0], kwargs.pop("gradient", None), **kwargs)
        if _CASTS.get(name) in self._wider:
            return self.copy_of(args[0]).to(self._wider[_CASTS[name]], **kwargs)
        # A constant is widened where it meets another tensor. Alone, it may be asked for its address or its version.
        meets = sum(isinstance(argument, Tensor | list | tuple) for argument in (*args, *kwargs.values())) > 1
        is_written = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        if name != "view":  # whose dtype reads the same bits anew
            args = [self._widened(argument, meets and not (is_written and at == 0)) for at, argument in enumerate(args)]
            kwargs = {key: self._widened(argument, meets and key != "out") for key, argument in kwargs.items()}
        elif args:
            args = [self.copy_of(args[0]), *args[1:]]
        if torch.amp.is_autocast_available(self._device_type) and torch.is_autocast_enabled(self._device_type):
            with torch.autocast(self._device_type, enabled=False):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _widened(self, argument: Any, casts: bool) -> Any:
        if isinstance(argument, Tensor):
            tensor = self.copy_of(argument)
            return tensor.to(self._wider[tensor.dtype]) if casts and tensor.dtype in self._wider else tensor
        if type(argument) in (list, tuple):
            return type(argument)(self._widened(item, True) for item in argument)
        return self._wider.get(argument, argument) if isinstance(argument, torch.dtype) else argument

    def _is_narrow(self, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.dtype in self._wider and not nn.parameter.is_lazy(tensor)

    def _fresh_copy(self, original: Tensor) -> Tensor:
        copy = self.copy_of(original)
        fits = (copy.shape, copy.device, copy.layout) == (original.shape, original.device, torch.strided)
        if copy is not original and fits:
            copy.data.copy_(original.detach())
            return copy
        copy = original.detach().to(self._wider[original.dtype])
        if isinstance(original, nn.Parameter):
            copy = nn.Parameter(copy, original.requires_grad)
        vars(copy).update(vars(original))
        return copy


def _can_take_edges(outputs: Sequence[object], inputs: Sequence[object], **options: Any) -> bool:
    if in_func_transform() or options.get("materialize_grads") or options.get("is_grads_batched"):
        return False
    return all(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in (*outputs, *inputs))
