"""Removes a dead sandbox's scratch folder, whatever its job made of it."""

import tempfile
from contextlib import suppress
from pathlib import Path

LEFT = "left-"


def remove_or_leave(scratch: Path) -> None:
    """For a nursery, which is too confined to remove every folder. Its zygote takes those that it leaves."""
    with suppress(OSError):
        try:
            scratch.rmdir()
        except OSError:
            scratch.rename(scratch.with_name(LEFT + scratch.name))


def remove_what_is_left(nursery: Path) -> None:
    for scratch in list(nursery.glob(f"{LEFT}*")):
        with suppress(OSError):
            # Out of the nursery's reach first.
            holder = Path(tempfile.mkdtemp(dir=nursery.parent))
            scratch.rename(holder / scratch.name)
            remove(holder)


def remove(scratch: Path) -> None:
    """`shutil.rmtree` stops at a folder that cannot be read, and overflows the stack in a deep one."""
    folders = [scratch]
    with suppress(OSError):
        while folders:
            folder = folders.pop()
            for path in list(folder.iterdir()):
                if path.is_symlink() or not path.is_dir():
                    path.unlink()
                else:
                    path.chmod(0o700)
                    # Moved up beside the scratch folder, so that no path grows too long.
                    folders.append(path.replace(tempfile.mkdtemp(dir=scratch.parent)))
            folder.rmdir()
