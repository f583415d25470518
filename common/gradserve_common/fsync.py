"""Syncing a file or a folder by its name. Everything here blocks."""

import errno
import os
from contextlib import suppress
from pathlib import Path


def flush_the_way_to(folder: Path) -> None:
    """The folder and all above it, any of which may have just been made."""
    for path in (folder, *folder.parents):
        with suppress(PermissionError):  # then we did not make it
            flush(path)


def flush(path: str | Path) -> None:
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EROFS):  # it is on a file system that has nothing to sync
                raise
        finally:
            os.close(descriptor)
