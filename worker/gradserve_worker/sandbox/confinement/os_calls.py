"""Adapts the functions of `os` that seccomp would leave silent, or break for no gain."""

import errno
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any


def adapt(scratch: Path) -> None:
    os.system = _system
    # seccomp cannot see paths, so it refuses these everywhere. `shutil.copy` and `tarfile` call them in passing.
    for name in ("chmod", "utime"):
        setattr(os, name, _skipped_within(scratch, getattr(os, name)))


def _system(command: object) -> int:
    """C's `system` would only return a status, which few callers read."""
    return os.fork()


def _skipped_within(scratch: Path, change: Callable[..., None]) -> Callable[..., None]:
    @wraps(change)
    def skip_or_refuse(path: Any, *_: object, dir_fd: int | None = None, **__: object) -> None:
        if isinstance(path, int):
            named = Path(f"/proc/self/fd/{path}")
        else:
            named = Path("." if dir_fd is None else f"/proc/self/fd/{dir_fd}", os.fsdecode(path))
        if not named.resolve(strict=True).is_relative_to(scratch):
            raise Refused(errno.EPERM, os.strerror(errno.EPERM), str(named.resolve()))

    return skip_or_refuse


class Refused(PermissionError):
    """A change to a file outside the scratch folder, which seccomp would refuse too."""
