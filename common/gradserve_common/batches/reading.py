"""Tells one batch from many. It imports no torch: an array is whatever has a shape and a dtype."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from io import IOBase
from typing import Any

TARGET_ALIASES = frozenset({"target", "targets", "y", "label", "labels", "arr_1"})


class Use(Enum):
    """What a job reads of a batch."""

    INPUT = "input"
    TARGET = "input and target"
    TOKENS = "input, and a target if there is one"
    OBJECTIVE = "all of it, by the user's objective"

    @classmethod
    def of(cls, loss: object, objective: object) -> "Use":
        if objective is not None:
            return cls.OBJECTIVE
        if isinstance(loss, str) and loss == "causal_lm":
            return cls.TOKENS
        return cls.INPUT if loss is None or (isinstance(loss, str) and loss == "sum") else cls.TARGET


class UnclearData(ValueError):
    """The data is no batches, or has two readings. `found` follows the words "The data is"."""

    def __init__(self, found: str, hint: str) -> None:
        super().__init__(found, hint)
        self.found, self.hint = found, hint


def batches_in(data: Any, use: Use) -> Iterable[Any]:
    """`data` is one batch, or an iterable of them. Each item of an iterable is a batch, whatever its shape."""
    if isinstance(data, tuple | list):
        if (doubt := doubt_about(data, use)) is not None:
            raise doubt
        return [data] if is_one_batch(data) else data
    if is_array(data) or isinstance(data, Mapping):
        return [data]
    _refuse_unless_batches(data)
    return data  # type: ignore[no-any-return]


def is_one_batch(items: Sequence[Any]) -> bool:
    """A pair is `(input, target)`, but a list of two sequences, or of two mappings that share a key, is two batches."""
    if hasattr(items, "_fields"):  # a named tuple
        return True
    if len(items) != 2:
        return any(map(is_array, items)) and not all(map(_holds_array, items))
    first, second = items
    if isinstance(items, tuple):
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys().isdisjoint(second)
    return not (isinstance(first, tuple | list) and isinstance(second, tuple | list))


def doubt_about(items: Sequence[Any], use: Use) -> UnclearData | None:
    """Why this tuple or list may be one batch as well as several."""
    if hasattr(items, "_fields"):
        return None
    if use is Use.TOKENS and isinstance(items, list) and len(items) == 2 and all(map(is_array, items)):
        return UnclearData(
            "a list of two tensors, which may be two batches of tokens, or tokens and their labels",
            "For two batches, write [(a,), (b,)] or send two files. For one batch, write (tokens, labels).",
        )
    if is_one_batch(items):
        return dropped_second(*items) if use is Use.INPUT and len(items) == 2 else None
    bare = [item for item in items if is_array(item)]
    if not bare or (len(items) == 1 and isinstance(items, list)):
        return None
    names = ", ".join("abc"[: len(items)]) + (", …" if len(items) > 3 else "")
    found = f"a {type(items).__name__} of length {len(items)} with bare tensors, which may be one batch or several"
    as_several = f"for a batch each, iter([{names}]), or a file for each"
    if use is Use.OBJECTIVE:
        one = f"[({names}{',' if len(items) == 1 else ''})]"
        return UnclearData(found, f"For one batch, write {one} or a mapping; {as_several}.")
    if len({_form(item) for item in bare}) > 1:
        return UnclearData(found, f"For one batch with several inputs, write ((a, b), target); {as_several}.")
    return None


def dropped_second(first: Any, second: Any) -> UnclearData | None:
    """For a pair whose second item the job would not read."""
    if not _holds_array(first) or not _are_alike(first, second):
        return None
    return UnclearData(
        "a pair whose second item is shaped like the first, and this job would ignore it as a target",
        'For two batches, write [(a,), (b,)] or send two files. For one batch, write [(a, b)] or {"input": a}; '
        'for a model of two inputs, {"input": (a, b)}.',
    )


def names_a_target(key: object) -> bool:
    return str(key).lower() in TARGET_ALIASES


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not _is_table(value)


def _are_alike(first: Any, second: Any) -> bool:
    if is_array(first) and is_array(second):
        if _form(first) != _form(second) or not len(first.shape):
            return False
        # A target has a row for each sample, so another length marks a second batch even if it is padded otherwise.
        return bool(first.shape[1:] == second.shape[1:] or first.shape[0] != second.shape[0])
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_are_alike(first[key], second[key]) for key in first)
    if isinstance(first, tuple | list) and isinstance(second, tuple | list) and _holds_array(first):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    return not _holds_array(first) and not _holds_array(second)


def _form(array: Any) -> tuple[int, bool]:
    """Its number of axes, and whether it holds floats."""
    return len(array.shape), "float" in str(array.dtype)


def _holds_array(node: Any) -> bool:
    if isinstance(node, Mapping | tuple | list):
        return any(map(_holds_array, node.values() if isinstance(node, Mapping) else node))
    return is_array(node)


def _is_table(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("pandas", "polars", "pyarrow")


def _refuse_unless_batches(data: Any) -> None:
    name = type(data).__name__
    if _is_table(data) or hasattr(data, "columns"):
        raise UnclearData(
            f"a {name}, which does not say which columns are the input and which the target",
            "Give gradserve.Table(frame, target=…), or arrays: (frame[columns].to_numpy(), frame[label].to_numpy()).",
        )
    torch_data = sys.modules.get("torch.utils.data")
    is_torchs = torch_data and isinstance(data, torch_data.Dataset) and not isinstance(data, torch_data.IterableDataset)
    if is_torchs or hasattr(data, "column_names"):  # as those of Hugging Face have
        raise UnclearData("a Dataset, which holds samples and not batches", "Wrap it in a DataLoader.")
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if not is_iterable or isinstance(data, str | bytes | bytearray | memoryview | IOBase):
        raise UnclearData(f"a value of type {name}", "Give one batch, or an iterable of batches.")
