"""Whether a model does with a whole batch what it does with a piece, though the whole does not fit in memory.

A model may branch on the batch's length, or keep only so many samples. So the whole batch runs on meta tensors, which
have shapes and no values, and must make the calls that a real piece makes.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradserve_curvature._errors import UnsplittableError
from gradserve_curvature._model_state.buffers import ScratchBuffers
from gradserve_curvature._tensors.trees import map_leaves

Numbers = tuple[float, ...]  # a call's plain arguments

_READ_VALUES = frozenset({"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"})
_NOT_COMPARED = frozenset(
    {"__getitem__", "__setitem__", "select", "narrow", "__get__", "__len__", "size", "dim", "clone", "requires_grad_"}
)
_ARITHMETIC = re.compile(r"_*[ri]?(add|sub|mul|div|truediv|pow)_*")
# Their models treat a large batch as they do a small one, and some cannot run without values.
_LIBRARIES = frozenset({"torch", "torchvision", "timm", "transformers", "peft", "diffusers", "gradserve_layers"})


def refuse_if_size_matters(
    model: nn.Module, run_piece: Callable[[], object], run_whole: Callable[[], object], ratio: float
) -> None:
    """The whole has `ratio` times the piece's samples."""
    if all(type(module).__module__.partition(".")[0] in _LIBRARIES for module in model.modules()):
        return
    with _left_as_it_was(model), _Calls() as piece:
        run_piece()
    try:
        with _left_as_it_was(model), _CallsOnShapes(piece) as whole:
            run_whole()
    except Exception as error:
        raise UnsplittableError(
            f"the model cannot be followed through a whole batch by shapes alone ({type(error).__name__}), to show "
            "that it treats a piece alike"
        ) from error
    for name, calls in whole.numbers.items():
        growth = 1.0 if _ARITHMETIC.fullmatch(name) else ratio
        if not all(any(_agree(call, other, growth) for other in piece.numbers.get(name, ())) for call in calls):
            raise UnsplittableError(f"the model calls {name} otherwise for a whole batch than for a piece")
    if only_in_pieces := piece.numbers.keys() - whole.numbers.keys():
        raise UnsplittableError(f"the model calls {min(only_in_pieces)} for a piece, and not for a whole batch")


def _agree(whole: Numbers, piece: Numbers, ratio: float) -> bool:
    """A whole number may grow with the batch, as a size does."""
    return len(whole) == len(piece) and all(
        a == b or (isinstance(a, int) and abs(a - b * ratio) < 1e-6) for a, b in zip(whole, piece, strict=True)
    )


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: dict[str, set[Numbers]] = defaultdict(set)
        self.values: dict[str, list[Any]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", str(func)), kwargs or {}
        if name not in _NOT_COMPARED:
            is_on_loss = bool(args) and isinstance(args[0], Tensor) and args[0].ndim == 0  # which may divide by a size
            self.numbers[f"{name} on a number" if is_on_loss else name].add(
                tuple(argument for argument in (*args, *kwargs.values()) if isinstance(argument, int | float))
            )
        return self._call(name, func, args, kwargs)

    def _call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if name in _READ_VALUES:
            self.values[name].append(result)
        return result


class _CallsOnShapes(_Calls):
    """Where the model asks for a value, it gets the one that the piece had."""

    def __init__(self, piece: _Calls) -> None:
        super().__init__()
        self._piece = piece

    def _call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name in _READ_VALUES:
            known = self._piece.values[name]
            self.values[name].append(known[len(self.values[name]) % len(known)])
            return self.values[name][-1]
        if name in ("cpu", "cuda"):
            return args[0]
        args = [torch.device("meta") if isinstance(argument, torch.device) else argument for argument in args]
        args, kwargs = map_leaves(lambda _, tensor: _shape_of(tensor), (args, kwargs))
        return func(*args, **(kwargs | {"device": "meta"} if kwargs.get("device") else kwargs))


def _shape_of(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.detach().to("meta").requires_grad_(tensor.requires_grad)


@contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """It may keep what it computes, as a cache of positions does."""
    with ExitStack() as undo:
        undo.enter_context(ScratchBuffers(model.modules()))
        for attributes in map(vars, model.modules()):
            undo.callback(attributes.update, dict(attributes))
            undo.callback(attributes.clear)
        yield
