"""The client for asyncio. It is `Client`, with every call awaited."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

import httpx

from gradserve._composite.pending import PendingJob
from gradserve._composite.sweep import PendingSweep
from gradserve._kinds.methods import AsyncKinds
from gradserve._request.batches import is_at_hand, uploaded
from gradserve._request.inputs import FilePath, Uploaded
from gradserve._results.base import Result
from gradserve._results.sweep import Sweep
from gradserve._transport import flows, transfers
from gradserve._transport.api import CONNECTIONS, Api, Exchange, Flow, Step
from gradserve.errors import RequestError
from gradserve_common.protocol.records import JobRecord, Status, WorkerInfo

T = TypeVar("T")
Pending = TypeVar("Pending", PendingJob, PendingSweep)


class AsyncClient(AsyncKinds):
    """`Client` for asyncio, with every call awaited.

    A method copies the model and any tensors when it is called. A loader is read in a thread, once it is awaited.

    Args:
        url: The service's address. By default GRADSERVE_URL, or http://127.0.0.1:8000.
        api_key: By default GRADSERVE_API_KEY.
        retry_for: For how many seconds to repeat a request that finds the service away.
        progress: Whether to show bars. By default they show in a terminal or a notebook.

    Examples:
        >>> async with gradserve.AsyncClient() as client:
        ...     result = await client.grad(model, (x, y), loss="mse")
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_for: float = 60, progress: bool | None = None
    ) -> None:
        self._api = Api(url, api_key, retry_for, progress)
        self._http = httpx.AsyncHTTPTransport(proxy=self._api.proxy, limits=CONNECTIONS)
        self.url = self._api.url

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. Leaving an `async with` block does so too.

        Examples:
            >>> await client.aclose()
        """
        await self._http.aclose()

    def run(self, kind: str, /, *args: Any, **fields: Any) -> Coroutine[Any, Any, Result]:
        """Run a job of any kind, and wait for its result.

        Args:
            kind: Such as "grad".
            *args: Those of the kind's own method: for most, the model and the data.
            **fields: The job's other fields.

        Examples:
            >>> await client.run("grad", model, data, loss="mse")
        """
        pending = _copied_now(partial(PendingJob.of_call, kind, args, fields))

        async def run() -> Result:
            return await self._drive((await pending()).run(self._api))

        return run()

    def submit(self, kind: str, /, *args: Any, **fields: Any) -> Coroutine[Any, Any, "AsyncJob"]:
        """Queue a job. The model and any tensors are copied at the call, so training may go on.

        Args:
            kind: Such as "grad".
            *args: Those of the kind's own method: for most, the model and the data.
            **fields: The job's other fields.

        Examples:
            >>> job = await client.submit("eigen", model, data, loss="mse", k=3)
        """
        pending = _copied_now(partial(PendingJob.of_call, kind, args, fields))

        async def submit() -> AsyncJob:
            return AsyncJob(self, (await self._drive((await pending()).submit(self._api))).id)

        return submit()

    def sweep(
        self,
        kind: str,
        /,
        *args: Any,
        checkpoints: FilePath | Iterable[Any],
        checkpoint_key: str | None = None,
        **fields: Any,
    ) -> Coroutine[Any, Any, Sweep]:
        """Run one job for each checkpoint, on every free worker, and wait for them all. The data is sent once.

        Args:
            kind: Such as "eigen".
            *args: The model and the data.
            checkpoints: A folder, in natural order of name, or a list of paths or state dicts. Each is read when its
                turn comes, and stands in for the model's weights.
            checkpoint_key: Which weights, if a checkpoint has several sets.
            **fields: The jobs' other fields.

        Examples:
            >>> sweep = await client.sweep("eigen", model, data, checkpoints="run/", loss="mse")
            >>> sweep.plot("sharpness.svg")
        """
        pending = _copied_now(partial(PendingSweep.of_call, kind, args, fields, checkpoints, checkpoint_key))

        async def sweep() -> Sweep:
            return await self._drive((await pending()).run(self._api))

        return sweep()

    def upload(self, data: Any) -> Coroutine[Any, Any, Uploaded]:
        """Send batches once, to stand for `data` in any number of jobs.

        Args:
            data: One batch, or an iterable of them.

        Examples:
            >>> batches = await client.upload(loader)
            >>> await client.grad(model, batches, loss="mse")
        """
        copied = uploaded(data) if is_at_hand(data) else None

        async def upload() -> Uploaded:
            batches = await asyncio.to_thread(uploaded, data) if copied is None else copied
            await self._drive(transfers.upload(self._api, batches.payloads))
            return batches

        return upload()

    async def delete_blobs(self, blobs: Uploaded | str) -> None:
        """Free the room that an upload takes. A job that has not ended may not name it.

        Args:
            blobs: What `upload` returned, or one blob's digest.

        Examples:
            >>> await client.delete_blobs(batches)
        """
        await self._drive(transfers.delete_blobs(self._api, blobs))

    def remote(self, model: Any, **fields: Any) -> NoReturn:
        """Only `Client` has it."""
        raise _only_blocking("remote", "Autograd")

    def operator(self, model: Any, data: Any, **fields: Any) -> NoReturn:
        """Only `Client` has it."""
        raise _only_blocking("operator", "SciPy")

    def job(self, job_id: str) -> "AsyncJob":
        """A job that was sent earlier, perhaps by another program.

        Args:
            job_id: Its `id`.

        Examples:
            >>> await client.job(job_id).result()
        """
        return AsyncJob(self, job_id)

    async def jobs(
        self,
        *,
        status: Status | None = None,
        kind: str | None = None,
        tag: str | None = None,
        limit: int = 50,
        brief: bool = False,
    ) -> list[JobRecord]:
        """Your jobs' records, newest first.

        Args:
            status: Only the jobs in this state.
            kind: Only those of this kind.
            tag: Only those with this tag.
            limit: The most to give.
            brief: Whether a long record has only what a list would show.

        Examples:
            >>> await client.jobs(status="failed", limit=5)
        """
        return await self._drive(
            flows.jobs(self._api, {"status": status, "kind": kind, "tag": tag, "brief": brief or None}, limit)
        )

    async def workers(self) -> list[WorkerInfo]:
        """Each live slot, with its device, memory and packages.

        Examples:
            >>> [slot.device for slot in await client.workers()]
        """
        return await self._drive(flows.workers(self._api))

    async def _drive(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    reply = await self._take(step)
                except (Exception, asyncio.CancelledError, KeyboardInterrupt) as interruption:
                    step = flow.throw(interruption)
                else:
                    step = flow.send(reply)
        except StopIteration as stop:
            value: T = stop.value
            return value

    async def _take(self, step: Step) -> httpx.Response | httpx.TransportError | None:
        if isinstance(step, Exchange):
            return await self._exchange(step)
        await (asyncio.to_thread(step) if callable(step) else asyncio.sleep(step))
        return None

    async def _exchange(self, exchange: Exchange) -> httpx.Response | httpx.TransportError:
        content = (
            exchange.body if exchange.body is None or isinstance(exchange.body, bytes) else _in_thread(exchange.body)
        )
        try:
            response = await self._http.handle_async_request(exchange.request(content))
            try:
                if exchange.sink and response.is_success:
                    async for piece in response.aiter_bytes():
                        exchange.sink(piece)
                else:
                    await response.aread()
            finally:
                await response.aclose()
        except httpx.TransportError as error:
            return error
        return response


class AsyncJob:
    """`Job`, with everything but `id` awaited: `await job.status`, `await job.result()`.

    Args:
        client: The client that asks.
        job_id: The job's `id`.

    Examples:
        >>> job = await client.submit("grad", model, data, loss="mse")
        >>> result = await job.result()
    """

    def __init__(self, client: AsyncClient, job_id: str) -> None:
        self.id = job_id
        self._drive, self._api = client._drive, client._api

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id}>"

    def _id_as_input(self) -> str:
        return self.id

    @property
    def record(self) -> Awaitable[JobRecord]:
        """As it is now: its status, progress, values and any error."""
        return self._drive(flows.read(self._api, self.id))

    @property
    def request(self) -> Awaitable[dict[str, Any]]:
        """What the job was asked, with the defaults filled in. It has no tensors, and only the names of `env`."""
        return self._drive(flows.request_of(self._api, self.id))

    @property
    async def status(self) -> Status:
        """`queued`, `running`, `succeeded`, `failed` or `canceled`."""
        return (await self.record).status

    async def done(self) -> bool:
        """Whether the job has ended, well or not.

        Examples:
            >>> await job.done()
        """
        return (await self.record).ended

    async def wait(self, timeout: float | None = None) -> JobRecord:
        """The record once the job has ended, well or not. Raises `TimeoutError`, and leaves the job running.

        Args:
            timeout: In seconds. By default there is none.

        Examples:
            >>> record = await job.wait(timeout=60)
        """
        return await self._drive(flows.wait(self._api, self.id, timeout))

    async def result(self, timeout: float | None = None, *, download: bool = False) -> Result:
        """As `wait`, but gives the result, or raises the job's `JobError`.

        Args:
            timeout: In seconds. By default there is none.
            download: Whether to fetch the tensors of a kind whose result stays on the service. Others always are.

        Examples:
            >>> result = await job.result(timeout=60)
        """
        return await self._drive(flows.result(self._api, self.id, timeout, with_tensors=download))

    async def save(self, path: FilePath) -> None:
        """As `result`, but streams the whole answer into a safetensors file, for `gradserve.load`.

        Args:
            path: The file, which appears only once it is whole.

        Examples:
            >>> await job.save("result.safetensors")
        """
        await self._drive(flows.save(self._api, self.id, Path(path)))

    async def logs(self) -> str:
        """The end of what the job's latest attempt printed.

        Examples:
            >>> print(await job.logs())
        """
        return await self._drive(flows.logs(self._api, self.id))

    async def cancel(self) -> bool:
        """Stop the job. False if it had already succeeded or failed.

        Examples:
            >>> await job.cancel()
        """
        return await self._drive(flows.cancel(self._api, self.id))

    async def delete(self) -> None:
        """Have the service forget an ended job.

        Examples:
            >>> await job.delete()
        """
        await self._drive(flows.delete(self._api, self.id))


def _copied_now(of_call: Callable[[], Pending]) -> Callable[[], Awaitable[Pending]]:
    """What is wrong with the call is raised when it is awaited, as `gather` and its like expect."""
    copied: Future[Pending] = Future()
    try:
        copied.set_result(of_call().with_tensors_copied())
    except Exception as error:
        copied.set_exception(error)
    return lambda: asyncio.to_thread(copied.result().with_loader_read)


def _only_blocking(method: str, caller: str) -> RequestError:
    return RequestError(
        f"{caller} cannot await, so an AsyncClient has no {method}. "
        f"Use gradserve.Client(client.url, api_key).{method}, and run the work with asyncio.to_thread."
    )


async def _in_thread(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    remaining = iter(pieces)
    while (piece := await asyncio.to_thread(next, remaining, None)) is not None:
        yield piece
