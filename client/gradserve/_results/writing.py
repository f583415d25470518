"""A result on its way into a file, with its job's record."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.saved import RECORD_KEY, write_record
from gradserve_common.protocol.tensorfile import with_metadata


def as_saved(record: JobRecord) -> str:
    """The file's header lists its tensors already."""
    return write_record(record.model_dump(mode="json", include=JobRecord.model_fields.keys() - {"tensors"}))


@contextmanager
def whole_or_absent(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def adding_record(record: JobRecord, write: Callable[[bytes], object]) -> Callable[[bytes], None]:
    """Takes a result's pieces as they arrive, and passes them on with the whole record in the header."""
    start: bytearray | None = bytearray()

    def take(piece: bytes) -> None:
        nonlocal start
        if start is not None:
            start += piece
            if len(start) < (end := 8 + int.from_bytes(start[:8], "little")):
                return
            piece = with_metadata(bytes(start[:end]), {RECORD_KEY: as_saved(record)}) + start[end:]
            start = None
        write(piece)

    return take
