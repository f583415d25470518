"""The client for asyncio. It is `Client`, with every call awaited."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

import httpx

from gradserve._composite.running import Sending
from gradserve._kinds import Kinds, fields_of
from gradserve._request.batches import is_at_hand, uploaded
from gradserve._request.inputs import FilePath, Uploaded
from gradserve._results.base import Result
from gradserve._transport import flows as flows
from gradserve._transport.api import CONNECTIONS, Api, Call, Flow
from gradserve.errors import RequestError
from gradserve_common.protocol.records import JobRecord, Status, WorkerInfo

T = TypeVar("T")


class AsyncClient(Kinds):
    """A method copies the model and any tensors when it is called. A loader is read in a thread, once it is awaited."""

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
        await self._http.aclose()

    def run(self, kind: str, /, *args: Any, **fields: Any) -> Coroutine[Any, Any, Result]:
        sending = _copied_now(kind, args, fields, may_spread=True)

        async def run() -> Result:
            return await self._drive((await sending()).run(self._api))

        return run()

    def submit(self, kind: str, /, *args: Any, **fields: Any) -> Coroutine[Any, Any, "AsyncJob"]:
        sending = _copied_now(kind, args, fields, may_spread=False)

        async def submit() -> AsyncJob:
            return AsyncJob(self, (await self._drive((await sending()).submit(self._api))).id)

        return submit()

    def upload(self, data: Any) -> Coroutine[Any, Any, Uploaded]:
        copied = uploaded(data) if is_at_hand(data) else None

        async def upload() -> Uploaded:
            batches = await asyncio.to_thread(uploaded, data) if copied is None else copied
            await self._drive(flows.upload(self._api, batches.payloads))
            return batches

        return upload()

    async def delete_blobs(self, blobs: Uploaded | str) -> None:
        await self._drive(flows.delete_blobs(self._api, blobs))

    def remote(self, model: Any, **fields: Any) -> NoReturn:
        """Only `Client` has it."""
        raise _only_blocking("remote", "Autograd")

    def operator(self, model: Any, data: Any, **fields: Any) -> NoReturn:
        """Only `Client` has it."""
        raise _only_blocking("operator", "SciPy")

    def job(self, job_id: str) -> "AsyncJob":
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
        return await self._drive(
            flows.jobs(self._api, {"status": status, "kind": kind, "tag": tag, "brief": brief or None}, limit)
        )

    async def workers(self) -> list[WorkerInfo]:
        return await self._drive(flows.workers(self._api))

    async def _drive(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    reply = await (self._exchange(step) if isinstance(step, Call) else asyncio.sleep(step))
                except (Exception, asyncio.CancelledError, KeyboardInterrupt) as interruption:
                    step = flow.throw(interruption)
                else:
                    step = flow.send(reply)
        except StopIteration as stop:
            value: T = stop.value
            return value

    async def _exchange(self, call: Call) -> httpx.Response | httpx.TransportError:
        content = call.body if call.body is None or isinstance(call.body, bytes) else _in_thread(call.body)
        try:
            response = await self._http.handle_async_request(call.request(content))
            try:
                if call.sink and response.is_success:
                    async for piece in response.aiter_bytes():
                        call.sink(piece)
                else:
                    await response.aread()
            finally:
                await response.aclose()
        except httpx.TransportError as error:
            return error
        return response


class AsyncJob:
    """`Job`, with everything but `id` awaited: `await job.status`, `await job.result()`."""

    def __init__(self, client: AsyncClient, job_id: str) -> None:
        self.id = job_id
        self._drive, self._api = client._drive, client._api

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id}>"

    @property
    def record(self) -> Awaitable[JobRecord]:
        return self._drive(flows.read(self._api, self.id))

    @property
    async def status(self) -> Status:
        return (await self.record).status

    async def done(self) -> bool:
        return (await self.record).ended

    async def wait(self, timeout: float | None = None) -> JobRecord:
        return await self._drive(flows.wait(self._api, self.id, timeout))

    async def result(self, timeout: float | None = None) -> Result:
        return await self._drive(flows.result(self._api, self.id, timeout))

    async def save(self, path: FilePath) -> None:
        await self._drive(flows.save(self._api, self.id, Path(path)))

    async def logs(self) -> str:
        return await self._drive(flows.logs(self._api, self.id))

    async def cancel(self) -> bool:
        return await self._drive(flows.cancel(self._api, self.id))

    async def delete(self) -> None:
        await self._drive(flows.delete(self._api, self.id))


def _copied_now(
    kind: str, args: tuple[Any, ...], fields: dict[str, Any], *, may_spread: bool
) -> Callable[[], Awaitable[Sending]]:
    """What is wrong with the call is raised when it is awaited, as `gather` and its like expect."""
    copied: Future[Sending] = Future()
    try:
        copied.set_result(Sending(kind, fields_of(kind, args, fields), may_spread=may_spread).copy_tensors())
    except Exception as error:
        copied.set_exception(error)
    return lambda: asyncio.to_thread(copied.result().read_loader)


def _only_blocking(method: str, caller: str) -> RequestError:
    return RequestError(
        f"{caller} cannot await, so an AsyncClient has no {method}. "
        f"Use gradserve.Client(client.url, api_key).{method}, and run the work with asyncio.to_thread."
    )


async def _in_thread(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    remaining = iter(pieces)
    while (piece := await asyncio.to_thread(next, remaining, None)) is not None:
        yield piece
