"""The scratch folders of a nursery's dead sandboxes."""

import tempfile
from contextlib import suppress
from pathlib import Path

from gradserve_worker.removal import remove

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
