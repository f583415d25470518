"""Turns batches and other tensors into files. torch is imported only once there is a tensor."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from gradserve._request.inputs import Table, Uploaded
from gradserve._request.payloads import Payload, Spool, from_path, from_pieces
from gradserve._request.tables import frame_columns, is_file, table_fields
from gradserve.errors import RequestError
from gradserve_common.batches.order import in_data_set_order, shuffles
from gradserve_common.batches.reading import UnclearData, Use, batches_in, doubt_about, is_array

Sent = tuple[Payload, bool]  # a batch, and whether it has been uploaded


def batches(data: Any, use: Use, *, ordered: bool = False, field: str = "data") -> Iterator[Sent]:
    """Each batch, copied. With `ordered`, the job's result has a row for each sample."""
    spool, count = Spool(), 0
    with _refusing_unclear(field):
        split = _split(in_data_set_order(data) if ordered else data, use)
    for count, batch in enumerate(split, 1):
        if isinstance(batch, Uploaded):
            _refuse_misread(batch, use, ordered, field)
            yield from ((payload, True) for payload in batch.payloads)
        elif isinstance(batch, str | os.PathLike):
            yield from_path(batch), False
        elif isinstance(batch, Table):
            given = batch.path_or_frame
            file = from_path(given) if is_file(batch) else spool.add(_encode(frame_columns(given, field), field))
            yield replace(file, table=table_fields(batch, field)), False
        else:
            yield spool.add(_encode(batch, f"{field}[{count - 1}]", as_batch=True)), False
    if not count:
        raise RequestError(f"{field}: there are no batches. If it is an iterator, has it been used up?")


def one_batch(data: Any, use: Use, field: str) -> Sent:
    first, *others = islice(batches(data, use, field=field), 2)
    if others:
        raise RequestError(
            f"{field}: this is several batches, where one is needed. Join its samples into one batch, or send a job "
            "for each."
        )
    return first


def uploaded(data: Any) -> Uploaded:
    """No job is known yet, so it notes which jobs would misread it."""
    is_sequence = isinstance(data, tuple | list) and not any(map(_is_reference, data))
    doubts = {use: doubt for use in Use if is_sequence and (doubt := doubt_about(data, use))}
    with _refusing_unclear("data"):
        is_shuffled = shuffles(data)
    return Uploaded(tuple(payload for payload, _ in batches(data, Use.TARGET)), doubts, is_shuffled)


def is_at_hand(data: Any) -> bool:
    """Whether it is tensors that the caller may change, and not a loader that is yet to make them."""
    return isinstance(data, Mapping | tuple | list | Table) or is_array(data)


def tensor_file(value: Any, field: str) -> tuple[Payload, bool]:
    """A vector or a checkpoint, and whether it has been uploaded."""
    if isinstance(value, Uploaded):
        if len(value) != 1:
            raise RequestError(f"{field}: this upload is {len(value)} files, not one. Upload a mapping or one tensor.")
        return value.payloads[0], True
    if isinstance(value, str | os.PathLike):
        return from_path(value), False
    tree = list(value) if isinstance(value, Iterator) else value
    return from_pieces(lambda: _encode(tree, field)), False


def _split(data: Any, use: Use) -> Iterable[Any]:
    if _is_reference(data):
        return [data]
    return data if isinstance(data, tuple | list) and any(map(_is_reference, data)) else batches_in(data, use)


def _is_reference(value: Any) -> bool:
    return isinstance(value, Uploaded | Table | str | os.PathLike)


def _refuse_misread(data: Uploaded, use: Use, ordered: bool, field: str) -> None:
    if (doubt := data.doubts.get(use)) is not None:
        raise RequestError(f"{field}: what was uploaded is {doubt.found}. {doubt.hint}")
    if ordered and data.is_shuffled:
        raise RequestError(
            f"{field}: this was uploaded from a loader that shuffles, so the result's rows could not be matched to the "
            "samples. Upload a DataLoader with shuffle=False."
        )


@contextmanager
def _refusing_unclear(field: str) -> Iterator[None]:
    try:
        yield
    except UnclearData as unclear:
        raise RequestError(f"{field}: this is {unclear.found}. {unclear.hint}") from None


def _encode(tree: Any, field: str, *, as_batch: bool = False) -> Iterator[bytes | memoryview]:
    from gradserve_common.wire import tensors, trees

    try:
        yield from tensors.encode(tree, as_batch=as_batch)
    except trees.Unsendable as error:
        raise RequestError(f"{field}: {error}") from None
