"""A slot's folder, with its sandboxes' scratch. It is locked while its worker lives, and swept once it is not."""

import fcntl
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from gradserve_worker.removal import remove

PREFIX = "gradserve-slot-"
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class SlotFolder:
    def __init__(self) -> None:
        while (made := _make_locked()) is None:
            pass
        self.path, self._lock = made
        threading.Thread(target=sweep, args=[self.path.parent], name="sweeping scratch", daemon=True).start()

    def close(self) -> None:
        _remove_slot(self.path)
        if self._lock >= 0:
            os.close(self._lock)
        self._lock = -1


def sweep(parent: Path) -> None:
    """Remove what killed workers left. The lock tells even of a worker in another container, or of a frozen one."""
    for folder in list(parent.glob(f"{PREFIX}*")):
        with suppress(OSError):
            lock = os.open(folder, FOLDER)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock).st_uid == os.geteuid() and not _is_worked_in(folder.resolve()):
                    _remove_slot(folder)
            finally:
                os.close(lock)


def _make_locked() -> tuple[Path, int] | None:
    """None if another worker swept it before it was locked."""
    folder = Path(tempfile.mkdtemp(prefix=PREFIX))
    try:
        lock = os.open(folder, FOLDER)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:  # it is being swept, by a worker that may be frozen
        os.close(lock)
        return None
    except OSError:  # where a folder cannot be locked, as on NFS, no sweep can lock it either
        pass
    if folder.exists():
        return folder, lock
    os.close(lock)
    return None


def _is_worked_in(folder: Path) -> bool:
    """By a zygote that is still ending, or by that of a worker from before the locks."""
    for process in Path("/proc").iterdir():
        with suppress(OSError):
            if process.name.isdigit() and (process / "cwd").readlink().is_relative_to(folder):
                return True
    return False


def _remove_slot(folder: Path) -> None:
    with suppress(OSError):
        for path in list(folder.iterdir()):
            if path.is_symlink() or not path.is_dir():
                path.unlink(missing_ok=True)
            else:
                remove(path)
        folder.rmdir()
