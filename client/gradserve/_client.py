"""The blocking client."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import httpx

from gradserve._composite.running import Sending
from gradserve._composite.series import run_and_forget
from gradserve._kinds import Kinds, fields_of
from gradserve._request.batches import uploaded
from gradserve._request.inputs import FilePath, Uploaded
from gradserve._request.surroundings import with_surroundings
from gradserve._results.base import Result
from gradserve._transport import flows as flows
from gradserve._transport.api import CONNECTIONS, Api, Call, Flow
from gradserve_common.protocol.records import JobRecord, Status, WorkerInfo

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator
    from torch import nn

T = TypeVar("T")


class Client(Kinds):
    """A connection to a service, which threads may share.

    `url` and `api_key` default to GRADSERVE_URL and GRADSERVE_API_KEY. A request that finds the service away is
    repeated for `retry_for` seconds. By default, `progress` shows bars in a terminal or a notebook.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_for: float = 60, progress: bool | None = None
    ) -> None:
        self._api = Api(url, api_key, retry_for, progress)
        self._http = httpx.HTTPTransport(proxy=self._api.proxy, limits=CONNECTIONS)
        self.url = self._api.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def run(self, kind: str, /, *args: Any, **fields: Any) -> Result:
        """Run a job of any kind, and wait for its result."""
        return self._drive(Sending(kind, fields_of(kind, args, fields), may_spread=True).read_loader().run(self._api))

    def submit(self, kind: str, /, *args: Any, **fields: Any) -> "Job":
        """Queue a job. The model and the data have been copied when this returns, so training may go on."""
        sending = Sending(kind, fields_of(kind, args, fields), may_spread=False).read_loader()
        return Job(self, self._drive(sending.submit(self._api)).id)

    def upload(self, data: Any) -> Uploaded:
        """Send batches once, to stand for `data` in any number of jobs."""
        batches = uploaded(data)
        self._drive(flows.upload(self._api, batches.payloads))
        return batches

    def delete_blobs(self, blobs: Uploaded | str) -> None:
        """Free the room that an upload takes, or one blob by its digest. A job that has not ended may not name it."""
        self._drive(flows.delete_blobs(self._api, blobs))

    def remote(self, model: "nn.Module", **fields: Any) -> "nn.Module":
        """A module that runs `model` on a worker and takes part in local autograd, to the second order.

        It shares the model's parameters and buffers. The fields are `device`, `dtype`, `env`, `isolation`, `limits`,
        `mode`, `seed` and `tags`.
        """
        from gradserve._composite.remote.module import Remote

        # Not a bound method, so that a deep copy of the module goes on using this client.
        return Remote(
            lambda order: self._drive(run_and_forget(self._api, order, ("unreached", "dropout"))), model, fields
        )

    def operator(self, model: Any, data: Any, **fields: Any) -> "LinearOperator":
        """The Hessian (or another `matrix`) of `loss` over `data`, for SciPy. The fields are those of `hvp`.

        The model and the data are sent now, once, so it stays one matrix whatever becomes of them.
        """
        from gradserve._composite.operator import operator

        fields = with_surroundings("hvp", {"model": model, "data": data, **fields})
        return operator(lambda order: self._drive(run_and_forget(self._api, order)), fields)

    def job(self, job_id: str) -> "Job":
        return Job(self, job_id)

    def jobs(
        self,
        *,
        status: Status | None = None,
        kind: str | None = None,
        tag: str | None = None,
        limit: int = 50,
        brief: bool = False,
    ) -> list[JobRecord]:
        """Your jobs' records, newest first. With `brief`, a long one has only what a list would show."""
        return self._drive(
            flows.jobs(self._api, {"status": status, "kind": kind, "tag": tag, "brief": brief or None}, limit)
        )

    def workers(self) -> list[WorkerInfo]:
        return self._drive(flows.workers(self._api))

    def _drive(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    if isinstance(step, Call):
                        reply = self._exchange(step)
                    else:
                        reply = None
                        time.sleep(step)
                except BaseException as interruption:  # such as Ctrl-C: the flow may have jobs to cancel
                    step = flow.throw(interruption)
                else:
                    step = flow.send(reply)
        except StopIteration as stop:
            value: T = stop.value
            return value

    def _exchange(self, call: Call) -> httpx.Response | httpx.TransportError:
        try:
            response = self._http.handle_request(call.request(call.body))
            try:
                if call.sink and response.is_success:
                    for piece in response.iter_bytes():
                        call.sink(piece)
                else:
                    response.read()
            finally:
                response.close()
        except httpx.TransportError as error:
            return error
        return response


class Job:
    """A job on the service. Each attribute and method asks for its state anew."""

    def __init__(self, client: Client, job_id: str) -> None:
        self.id = job_id
        self._drive, self._api = client._drive, client._api

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    @property
    def record(self) -> JobRecord:
        return self._drive(flows.read(self._api, self.id))

    @property
    def status(self) -> Status:
        return self.record.status

    def done(self) -> bool:
        return self.record.ended

    def wait(self, timeout: float | None = None) -> JobRecord:
        """The record once the job has ended, well or not. Raises `TimeoutError`, and leaves the job running."""
        return self._drive(flows.wait(self._api, self.id, timeout))

    def result(self, timeout: float | None = None) -> Result:
        """As `wait`, but gives the result, or raises the job's `JobError`."""
        return self._drive(flows.result(self._api, self.id, timeout))

    def save(self, path: FilePath) -> None:
        """As `result`, but streams it into a safetensors file."""
        self._drive(flows.save(self._api, self.id, Path(path)))

    def logs(self) -> str:
        return self._drive(flows.logs(self._api, self.id))

    def cancel(self) -> bool:
        """Stop the job. False if it had already succeeded or failed."""
        return self._drive(flows.cancel(self._api, self.id))

    def delete(self) -> None:
        """Have the service forget an ended job."""
        self._drive(flows.delete(self._api, self.id))
