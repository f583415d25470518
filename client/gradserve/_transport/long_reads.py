"""httpcore reads 64 KiB at a time, with no setting for more. At that size its own work is most of a fast download."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx

READ_BYTES = 2**20


@contextmanager
def long_reads(response: httpx.Response) -> Iterator[None]:
    """For this response's connection alone."""
    stream = response.extensions["network_stream"]
    stream.read = lambda _, timeout=None: type(stream).read(stream, READ_BYTES, timeout)
    try:
        yield
    finally:
        vars(stream).pop("read", None)  # another thread may have the connection by now
