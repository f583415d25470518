"""A slot's supply of sandboxes: a new one for each job with code of its own, and one kept warm for jobs with none."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from gradserve_common.protocol.codes import about
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.settings import Settings
from gradserve_worker.messages import Done, Rank
from gradserve_worker.supervisor.machine.devices import Device
from gradserve_worker.supervisor.machine.threads import StartingThreads
from gradserve_worker.supervisor.sandboxes.contexts import Contexts
from gradserve_worker.supervisor.sandboxes.habits import Habit, Habits, Likeness
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.kept_call import Call, KeptCall
from gradserve_worker.supervisor.sandboxes.nurseries import Libraries, Nurseries
from gradserve_worker.supervisor.sandboxes.spares import SPARES, OneRank, Spares, Starting, collect, discard, once_ready
from gradserve_worker.supervisor.sandboxes.zygote import Zygote

CLEAN_UP_SECONDS = 5
REST_SECONDS = 0.2


class Needs(NamedTuple):
    """What one run of a job asks of its sandbox."""

    may_be_warm: bool
    imports_ahead: bool
    blocking: bool  # waits for each of the GPU's kernels
    is_alone: bool  # on its GPU
    call: Call | None = None  # if it may leave a graph, or use one


class Sandboxes:
    """A job is given by its `Likeness`, or by None if it is to share nothing with any other."""

    def __init__(self, device: Device, settings: Settings) -> None:
        self._device, self._settings = device, settings
        self._zygote = Zygote(device, settings)
        self._plain = Spares(self._zygote)
        self._nurseries, self._habits = Nurseries(lambda: self._zygote), Habits()
        self._contexts = Contexts(device.gpu)
        self.threads = StartingThreads(device)
        self._warm: tuple[Likeness, Starting] | None = None
        self._kept_call: KeptCall | None = None
        self._idling: asyncio.TimerHandle | None = None
        self._expecting: asyncio.Task[None] | None = None
        self.none_started = False  # for the last job

    @property
    def spare_held_gpu_memory(self) -> bool:
        return self._contexts.had_a_spare

    async def take(self, job: Likeness | None, needs: Needs) -> Sandbox:
        """A clean sandbox with its device started: the warm one for such jobs, or else one that has run no job."""
        return self._started(await self._take(job, needs))

    async def take_rank(self, rank: Rank, meeting_place: int, needs: Needs) -> Sandbox:
        """It is ready once its peers are. It serves one run, and is then retired."""
        self._end_rest()
        self._drop_kept_call()
        await self._make_room()
        await self._revive_zygote()
        source = OneRank(self._zygote, rank, meeting_place)
        return self._started(await self._contexts.take(source, blocking=needs.blocking, alone=needs.is_alone))

    def _started(self, sandbox: Sandbox | None) -> Sandbox:
        self.none_started = sandbox is None
        if sandbox is None:
            raise JobFailure("internal", "The worker could not start a sandbox.", "The worker's log has the cause.")
        sandbox.paused_s = 0.0
        return sandbox

    async def _take(self, job: Likeness | None, needs: Needs) -> Sandbox | None:
        self._end_rest()
        if self._kept_call and self._kept_call.is_awaiting(needs.call):
            kept, self._kept_call = self._kept_call, None
            if sandbox := await kept.take():
                return sandbox
        self._drop_kept_call()
        if job and self._warm and self._warm[0] == job._replace(model=None) and needs.may_be_warm:
            (_, cleaning), self._warm = self._warm, None
            if sandbox := await collect(cleaning):
                return sandbox
        await self._make_room()
        habit = self._habits.of(job) if job else Habit(has_own_code=True)
        for _ in range(SPARES + 2):
            await self._revive_zygote()
            spares = await self._spares_for(job, habit) if needs.imports_ahead else self._plain
            if sandbox := await self._contexts.take(spares, blocking=needs.blocking, alone=needs.is_alone):
                if habit.has_own_code and not needs.is_alone:  # the next such job will need another
                    spares.restock()
                    self._contexts.start_ahead(spares, SPARES)
                return sandbox
        return None

    def release(self, sandbox: Sandbox, job: Likeness | None, done: Done, needs: Needs) -> None:
        """Keep it for the next such job if it ran no code of this one's, and finds itself clean."""
        is_unharmed = done.error is None or about(done.error.code).keeps_sandbox
        is_sound = is_unharmed and done.restart in (None, "used_process")
        had_kept_call, sandbox.has_kept_call = sandbox.has_kept_call, False
        if done.keeps_call:
            self._keep_call(sandbox, needs.call)
        elif job and is_sound and not (sandbox.has_own_code or sandbox.imports or needs.blocking):
            self._drop_warm()
            self._warm = job._replace(model=None), asyncio.create_task(_cleaned(sandbox))
        else:
            sandbox.retire()
        if job and done.restart is None:
            if not had_kept_call:  # or it has imported nothing, since its forward job did
                self._habits.learn(job, done, has_own_code=sandbox.has_own_code, had_ahead=sandbox.imports)
            habit = self._habits.of(job)
            self._expecting = asyncio.create_task(self._expect(job, habit)) if habit.has_own_code else None

    async def start_afresh(self, *, confined: bool = True) -> Sandbox | None:
        """For the self-test, never for a job. All others go, since the device may have changed under them."""
        self._drop_all()
        await self._contexts.vacate()
        await self._revive_zygote()
        sandbox = await self._plain.start(confined=confined)
        return sandbox and self._contexts.note_used(sandbox)

    def rest(self) -> None:
        """The slot has no job. If none comes soon, a spare starts CUDA for the next that needs a new sandbox."""
        if self._idling:
            self._idling.cancel()
        self._idling = asyncio.get_running_loop().call_later(self._settings.sandbox_idle_seconds, self._go_idle)
        if self._expecting is None:
            self._contexts.start_ahead(self._plain, 1, after=REST_SECONDS)

    async def stock(self) -> None:
        await self._plain.stock()

    async def close(self) -> None:
        self._drop_all()
        await self._nurseries.close()
        await self._plain.close()

    async def _expect(self, job: Likeness, habit: Habit) -> None:
        """Get ready for another like it."""
        spares = await self._spares_for(job, habit)
        spares.restock()
        await self._contexts.await_exits()  # or one that is ending could be counted in place of another's process
        self._contexts.start_ahead(spares, SPARES)

    async def _spares_for(self, job: Likeness | None, habit: Habit) -> Spares:
        if job is None or not habit.imports:
            return self._plain
        return await self._nurseries.spares_with(Libraries(job.tenant, habit.imports)) or self._plain

    async def _make_room(self) -> None:
        """The warm sandbox stays for its next job once it has given its heap back, unless it is on a GPU."""
        if self._warm and (self._device.gpu or not await collect(self._warm[1])):
            self._drop_warm()

    async def _revive_zygote(self) -> None:
        if not self._zygote.alive:
            self._drop_all()
            await self._plain.close()
            self._zygote = Zygote(self._device, self._settings)
            self._plain = Spares(self._zygote)

    def _go_idle(self) -> None:
        self._drop_all_but_spares()
        self._contexts.start_ahead(self._plain, 1, after=REST_SECONDS)

    def _end_rest(self) -> None:
        self._contexts.stop_planning()
        for pending in (self._idling, self._expecting):
            if pending:
                pending.cancel()
        self._idling = self._expecting = None

    def _drop_all(self) -> None:
        self._drop_all_but_spares()
        self._plain.drop()

    def _drop_all_but_spares(self) -> None:
        self._end_rest()
        self._drop_warm()
        self._drop_kept_call()
        self._contexts.drop()
        self._nurseries.drop()

    def _keep_call(self, sandbox: Sandbox, call: Call | None) -> None:
        if call is not None and call.is_forward:
            self._kept_call = KeptCall(call, sandbox)
        else:  # it was not asked to
            sandbox.retire()

    def _drop_kept_call(self) -> None:
        if self._kept_call:
            self._kept_call.drop()
            self._kept_call = None

    def _drop_warm(self) -> None:
        if self._warm:
            discard(self._warm[1])
            self._warm = None


async def _cleaned(sandbox: Sandbox) -> Sandbox | None:
    """What a job has left on its heap must count towards no other's limit or peak."""
    if not await once_ready(sandbox, CLEAN_UP_SECONDS):
        return None
    if not sandbox.holds_heap:
        return sandbox
    with suppress(EOFError, OSError):
        await sandbox.tidy()
    return await once_ready(sandbox, CLEAN_UP_SECONDS)
