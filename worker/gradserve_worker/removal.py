"""Removes a folder, whatever a job made of it."""

import tempfile
from contextlib import suppress
from pathlib import Path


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
