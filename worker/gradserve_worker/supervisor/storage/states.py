"""A job's saved state: when a sandbox may write one, and storing it for the next attempt."""

import fcntl
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import BinaryIO, TypeVar

import structlog

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.settings import MIB
from gradserve_common.store import Store
from gradserve_common.store.blobs.results import result_digest
from gradserve_common.store.buckets.bucket import PIECE_BYTES, discard, state_key, storage_errors
from gradserve_common.store.database import persist
from gradserve_common.store.errors import BucketDown, BucketFull
from gradserve_common.store.queue.attempts import Claim, SavedState
from gradserve_worker.supervisor.sandboxes.link import readable
from gradserve_worker.supervisor.storage.transfers import Transfers

T = TypeVar("T")
SHARE_OF_TIME = 0.05  # the most that saving may take
LONG_SECONDS = 10  # a job that has run for less is left to finish when its worker stops
F_SETPIPE_SZ = 1031
log = structlog.get_logger()


class Schedule:
    """Times are the job's own seconds, over all its attempts."""

    def __init__(self, every_s: float, spent_s: float, is_stopping: Callable[[], bool]) -> None:
        self.every_s, self._is_stopping = every_s, is_stopping
        self._saved_at = self._asked_at = spent_s
        self._cost_s, self._has_tried_to_leave = 0.0, False

    def is_due(self, now: float, limit_s: float) -> bool:
        step_s, self._asked_at = now - self._asked_at, now
        last_call = limit_s - max(SHARE_OF_TIME * limit_s, 1.5 * step_s + 2 * self._cost_s)
        if self._saved_at < last_call <= now or (self.wants_to_hand_over(now) and not self._has_tried_to_leave):
            return True
        return now - self._saved_at >= max(self.every_s, self._cost_s / SHARE_OF_TIME)

    def wants_to_hand_over(self, now: float) -> bool:
        return self._is_stopping() and now >= min(LONG_SECONDS, self.every_s)

    def note_save(self, now: float) -> None:
        """Whether it worked or not."""
        self._cost_s, self._has_tried_to_leave = now - self._asked_at, self.wants_to_hand_over(self._asked_at)
        self._saved_at = self._asked_at = now


class JobStates:
    def __init__(self, claim: Claim, store: Store, transfers: Transfers | None) -> None:
        self._claim, self._store, self._transfers = claim, store, transfers
        self.latest = claim.state
        self.is_kept = False  # for a later job to go on from
        self.obstacle: str | None = None  # to the last save
        self._draft: tuple[str, int] | None = None
        self._count = 0
        self._unsettled: list[str] = []  # perhaps stored, and perhaps recorded, as when the run was stopped meanwhile

    @property
    def has_own(self) -> bool:
        return self.latest is not None and self.latest.name.startswith(self._claim.job_id)

    async def open(self, *, of_parent: bool) -> BinaryIO | None:
        """None if it is lost or damaged: the work is then done again."""
        if (state := self._claim.parents_state if of_parent else self.latest) is None:
            return None
        key, tenant = state_key(self._claim.tenant, state.name), self._claim.tenant
        try:
            step = partial(self._store.results.open_file, tenant, key, state.size, state.digest)
            return await self._patiently("fetching the job's saved state", step)
        except (FileNotFoundError, BucketFull):
            log.warning("saved state not read", file=key)
            return None

    async def receive(self, hand_over: Callable[[int], Awaitable[None]], most_mib: int) -> None:
        """Through a pipe, so that a sandbox never holds a file of the store that it could go on filling."""
        self.drop_draft()
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb", buffering=0):
            with os.fdopen(writing, "wb"):
                with suppress(OSError):
                    fcntl.fcntl(writing, F_SETPIPE_SZ, PIECE_BYTES)
                await hand_over(writing)
            try:
                await self._copy(reading, most_mib)
            except (BucketDown, BucketFull) as error:
                self.drop_draft()
                self._fail(str(error))

    async def _copy(self, pipe: int, most_mib: int) -> None:
        size = 0
        with storage_errors():
            path = self._store.bucket.draft()
            self._draft = path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            with os.fdopen(self._draft[1], "wb", closefd=False) as file:
                while piece := await _next_piece(pipe):
                    if (size := size + len(piece)) > most_mib * MIB:
                        raise BucketFull(f"it is larger than the job's scratch space of {most_mib:,} MiB")
                    self._store.bucket.check_room(len(piece))
                    file.write(piece)

    async def save(self, spent_s: float) -> bool:
        """Whether the draft is now the job's state. A job does not fail for lack of that."""
        if self._draft is None:
            return False
        (path, descriptor), started = self._draft, time.monotonic()
        self._count += 1
        name, size = f"{self._claim.job_id}.{self._claim.attempt}.{self._count}", os.fstat(descriptor).st_size
        key, bucket = state_key(self._claim.tenant, name), self._store.bucket
        self._unsettled.append(name)
        try:
            state = SavedState(name=name, size=size, digest=await result_digest(descriptor, size), spent_s=spent_s)
            await self._patiently("saving the job's state", partial(bucket.adopt, key, path, size))
            await bucket.flush([key])
        except (BucketDown, BucketFull, JobFailure) as error:
            return self._fail(str(error))
        if obstacle := await persist(partial(self._store.attempts.note_state, self._claim, state)):
            with suppress(BucketDown):
                await bucket.delete(key)
            return self._fail(obstacle)
        self._unsettled.remove(name)
        self.latest, self.obstacle = state, None
        log.info("state saved", bytes=size, store_s=round(time.monotonic() - started, 3))
        return True

    async def settle(self) -> None:
        """Once the attempt's end is recorded."""
        if self._unsettled:
            await persist(partial(self._store.attempts.disown_states, self._claim, self._unsettled))

    def drop_draft(self) -> None:
        if self._draft is not None:
            (path, descriptor), self._draft = self._draft, None
            os.close(descriptor)
            discard(path)

    def _fail(self, obstacle: str) -> bool:
        log.warning("state not saved", cause=obstacle)
        self.obstacle = obstacle
        return False

    async def _patiently(self, doing: str, step: Callable[[], Awaitable[T]]) -> T:
        return await (self._transfers.wait_for(doing, step) if self._transfers else step())


async def _next_piece(pipe: int) -> bytes:
    """Empty at the end."""
    os.set_blocking(pipe, False)
    while True:
        await readable(pipe)
        with suppress(BlockingIOError):
            return os.read(pipe, PIECE_BYTES)
