"""Puts a folder's files on the disk itself, with the entries that lead to them, and none of them twice."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gradserve_common.fsync import flush, flush_the_way_to
from gradserve_common.store.buckets.stamps import Stamp, Stamps, stamp_of

# Syncs that wait together share one commit of the journal. In the loop's own threads they would hold up downloads.
_THREADS = ThreadPoolExecutor(16, "sync")


class Flusher:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._flushed = Stamps()
        self._root_is_flushed = False

    async def flush(self, paths: Iterable[str]) -> None:
        """Passes by a file that is missing."""
        files = self._unflushed(paths)
        if not files:
            return
        folders = {Path(path).parent for path in files}
        parents = {parent for folder in folders for parent in folder.parents}
        above = self._unflushed(str(parent) for parent in parents if parent.is_relative_to(self._root))
        await flush_each(files)
        await flush_each({*above, *map(str, folders)})
        if not self._root_is_flushed:
            await asyncio.to_thread(flush_the_way_to, self._root)
            self._root_is_flushed = True
        for path, stamp in (files | above).items():
            self._flushed.add(path, stamp)

    def _unflushed(self, paths: Iterable[str]) -> dict[str, Stamp]:
        found = {}
        for path in paths:
            with suppress(FileNotFoundError):
                if not self._flushed.has(path, stamp := stamp_of(path)):
                    found[path] = stamp
        return found


async def flush_each(paths: Iterable[str]) -> None:
    loop = asyncio.get_running_loop()
    await asyncio.gather(*(loop.run_in_executor(_THREADS, flush, path) for path in paths))
