"""Which part of a batch is the model's input, and which the target."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_common.batches import order, reading
from gradserve_common.batches.reading import TARGET_ALIASES, UnclearData, Use
from gradserve_curvature._errors import DataError, listed, warn
from gradserve_curvature._tensors.randomness import torch_generators
from gradserve_curvature._tensors.trees import Tree, describe, leaves, map_leaves
from gradserve_curvature._torch_internals import child_table

# In any letter case, and only where `forward` does not name them.
INPUT_ALIASES = frozenset({"input", "inputs", "x", "image", "images", "img", "data", "features", "arr_0"})

_NARROW_INTEGERS = frozenset({torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32})
_Kind = inspect.Parameter


def batches_in(data: Tree, use: Use = Use.TARGET) -> Iterable[Tree]:
    with _refusing_unclear("The data"):
        return reading.batches_in(data, use)


def one_batch(query: Tree, use: Use = Use.TARGET) -> Tree:
    with _refusing_unclear("The query"):
        found = list(islice(reading.batches_in(query, use), 2))
    if len(found) != 1:
        problem = f"The query is {'several batches' if found else 'empty'}, where one batch is needed."
        raise DataError(problem, "Join its samples into one batch, or ask about each batch in a call of its own.")
    return found[0]


def in_data_set_order(batches: Iterable[Tree]) -> Iterable[Tree]:
    with _refusing_unclear("The data"):
        ordered: Iterable[Tree] = order.in_data_set_order(batches)
    return ordered


@contextmanager
def _refusing_unclear(subject: str) -> Iterator[None]:
    try:
        yield
    except UnclearData as unclear:
        raise DataError(f"{subject} is {unclear.found}.", unclear.hint) from None


@dataclass
class Batch:
    """A private copy of a batch, on the model's device, which the model and the loss are free to change."""

    sent: Tree
    input: Tree
    input_key: str | int | None = None  # None for a bare tensor, or when `input` gathers several entries
    target: Tree = None
    target_key: str | int | None = None
    keywords: dict[str, Any] = field(default_factory=dict)  # entries beside `input` that `forward` names
    weight: float | None = None

    def as_sent(self) -> Tree:
        """The batch in its own shape, holding the current `input`."""
        if isinstance(self.sent, Tensor):
            return self.input
        if isinstance(self.sent, Mapping):
            return {**self.sent, **(self.input if self.input_key is None else {self.input_key: self.input})}
        items = [self.input, *self.sent[1:]]
        return type(self.sent)(*items) if hasattr(self.sent, "_fields") else type(self.sent)(items)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A tuple is passed by position, and a mapping by keyword."""
        if isinstance(self.input, Mapping):
            return (), {**self.input, **self.keywords}
        return tuple(self.input) if isinstance(self.input, tuple | list) else (self.input,), dict(self.keywords)


@dataclass(eq=False)
class BatchReader:
    """Reads batches for one model. With `free_form`, the user's objective reads them, and any shape is allowed."""

    model: nn.Module
    device: torch.device | None
    dtype: torch.dtype | None
    autocast: torch.dtype | None
    free_form: bool = False
    on_first_draw: Callable[[], None] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds each call of the user's code: the model, a loss or an objective."""
        report, self.on_first_draw = self.on_first_draw, None
        before = report and torch_generators(self.device)
        device_type = "cpu" if self.device is None else self.device.type
        with nullcontext() if self.autocast is None else torch.autocast(device_type, self.autocast):
            yield
        if report and torch_generators(self.device) != before:
            report()

    @cached_property
    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(_unwrapped(self.model).forward)
        except ValueError:  # written in C
            return inspect.signature(lambda *args, **kwargs: None)

    @cached_property
    def named(self) -> dict[str, bool]:
        """The arguments that `forward` names, and whether each is required."""
        kinds = (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)
        return {name: arg.default is arg.empty for name, arg in self.signature.parameters.items() if arg.kind in kinds}

    def read(self, sent: Tree, target_dtype: torch.dtype | None) -> Batch:
        if isinstance(sent, Tensor):
            placed = self._place(sent, self.dtype)
            return Batch(placed, placed)
        if isinstance(sent, Mapping) and sent:
            return self._read_mapping(sent, target_dtype)
        if not isinstance(sent, tuple | list) or not sent or (len(sent) > 2 and not self.free_form):
            raise DataError(
                f"Expected a tensor, a mapping or (input, target), but it is {describe(sent)}.",
                "Group several inputs as ((a, b), target), or read the batch yourself with an objective.",
            )
        items = [
            self._place_target(item, target_dtype) if at == 1 else self._place(item, self.dtype)
            for at, item in enumerate(sent)
        ]
        placed = type(sent)(*items) if hasattr(sent, "_fields") else items if isinstance(sent, list) else tuple(items)
        return Batch(placed, items[0], 0, items[1], 1) if len(items) > 1 else Batch(placed, items[0], 0)

    def _read_mapping(self, sent: Mapping[Any, Tree], target_dtype: torch.dtype | None) -> Batch:
        target_key = next((key for key in ("target", "labels") if key in sent), None)
        target_key = target_key or self._alias(sent, TARGET_ALIASES, "target")
        input_key = "input" if "input" in sent else self._input_alias(sent)
        placed = {
            key: self._place_target(item, target_dtype) if key == target_key else self._place(item, self.dtype)
            for key, item in sent.items()
        }
        rest = {
            key: item for key, item in placed.items() if key not in (input_key, target_key, "labels", "batch_weight")
        }
        batch = Batch(placed, rest, input_key, placed.get(target_key), target_key, weight=_batch_weight(sent))
        if input_key is not None:
            batch.input = placed[input_key]
            if rest and not self.free_form:
                batch.keywords = {key: item for key, item in rest.items() if key in self.named}
                if unread := [key for key in rest if key not in self.named]:
                    warn("ignored_data", f"Ignored {listed(unread)} in the batches: forward has no such argument.")
        elif target_key == "target" and self.named.get("target"):
            batch.keywords = {"target": self._place(sent["target"], self.dtype)}  # as for teacher forcing
        return batch

    def _input_alias(self, sent: Mapping[Any, Tree]) -> str | None:
        """An alias fills the first argument of `forward`, unless the batch has an entry of that name."""
        first = next(iter(self.signature.parameters.values()), None)
        if first is not None and (
            first.name in self.named.keys() & sent or first.kind in (_Kind.KEYWORD_ONLY, _Kind.VAR_KEYWORD)
        ):
            return None
        return self._alias(sent, INPUT_ALIASES, "input")

    def _alias(self, sent: Mapping[Any, Tree], aliases: frozenset[str], role: str) -> str | None:
        found: list[str] = [key for key in sent if str(key).lower() in aliases and key not in self.named]
        if len(found) > 1 and not self.free_form:
            raise DataError(f"Any of {listed(found)} could be the {role}.", f"Rename the right one to {role!r}.")
        return found[0] if len(found) == 1 else None

    def _place(self, tree: Tree, floats: torch.dtype | None) -> Tree:
        return map_leaves(lambda _, tensor: self._copy(tensor, floats if tensor.is_floating_point() else None), tree)

    def _place_target(self, tree: Tree, floats: torch.dtype | None) -> Tree:
        """Torch's losses want their labels as int64."""

        def place(_: str, tensor: Tensor) -> Tensor:
            integers = torch.int64 if tensor.dtype in _NARROW_INTEGERS else None
            return self._copy(tensor, floats if tensor.is_floating_point() else integers)

        return map_leaves(place, tree)

    def _copy(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        """It requires a gradient if the original does, and is a leaf if that is."""
        copy = tensor.detach().to(self.device or tensor.device, dtype or tensor.dtype, copy=True)
        if not tensor.requires_grad:
            return copy
        return copy.requires_grad_() if tensor.is_leaf else copy.requires_grad_().clone()


def _unwrapped(model: nn.Module) -> nn.Module:
    """The wrappers of torch.compile and of data parallelism take any arguments, and pass them on."""
    if type(model).forward in (nn.DataParallel.forward, nn.parallel.DistributedDataParallel.forward):
        return _unwrapped(model.get_submodule("module"))
    compiled = child_table(model).get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _batch_weight(sent: Mapping[Any, Tree]) -> float | None:
    given = sent.get("batch_weight")
    weight = given.item() if isinstance(given, Tensor) and given.numel() == 1 else given
    if weight is not None and not (isinstance(weight, int | float) and 0 <= weight < math.inf):
        found = weight if isinstance(weight, int | float) else describe(weight)
        raise DataError(
            f"batch_weight must be one finite number, 0 or more, but it is {found}.",
            "Give the count that this batch's mean was taken over. Weights of samples belong in the loss.",
        )
    return None if weight is None else float(weight)


def lengths(tree: Tree) -> list[int]:
    """The size of the first axis of each tensor that has one."""
    return [tensor.shape[0] for _, tensor in leaves(tree) if tensor.ndim]
