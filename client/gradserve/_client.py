"""The blocking client."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import httpx

from gradserve._composite.pending import PendingJob
from gradserve._composite.series import run_and_forget
from gradserve._composite.sweep import PendingSweep
from gradserve._kinds.methods import SyncKinds
from gradserve._request.batches import uploaded
from gradserve._request.inputs import FilePath, Uploaded
from gradserve._request.surroundings import with_surroundings
from gradserve._results.base import Result
from gradserve._results.sweep import Sweep
from gradserve._transport import flows, transfers
from gradserve._transport.api import CONNECTIONS, Api, Exchange, Flow, Step
from gradserve._transport.long_reads import long_reads
from gradserve_common.protocol.records import JobRecord, Status, WorkerInfo

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator
    from torch import nn

T = TypeVar("T")


class Client(SyncKinds):
    """A connection to a service, which threads may share.

    Args:
        url: The service's address. By default GRADSERVE_URL, or http://127.0.0.1:8000.
        api_key: By default GRADSERVE_API_KEY.
        retry_for: For how many seconds to repeat a request that finds the service away.
        progress: Whether to show bars. By default they show in a terminal or a notebook.

    Examples:
        >>> with gradserve.Client("http://127.0.0.1:8000") as client:
        ...     result = client.grad(model, (x, y), loss="mse")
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
        """Close the connections. Leaving a `with` block does so too.

        Examples:
            >>> client.close()
        """
        self._http.close()

    def run(self, kind: str, /, *args: Any, **fields: Any) -> Result:
        """Run a job of any kind, and wait for its result.

        Args:
            kind: Such as "grad".
            *args: Those of the kind's own method: for most, the model and the data.
            **fields: The job's other fields.

        Examples:
            >>> client.run("grad", model, data, loss="mse")
        """
        pending = PendingJob.of_call(kind, args, fields).with_loader_read()
        return self._drive(pending.run(self._api))

    def submit(self, kind: str, /, *args: Any, **fields: Any) -> "Job":
        """Queue a job. The model and the data have been copied when this returns, so training may go on.

        Args:
            kind: Such as "grad".
            *args: Those of the kind's own method: for most, the model and the data.
            **fields: The job's other fields.

        Examples:
            >>> job = client.submit("eigen", model, data, loss="mse", k=3)
        """
        pending = PendingJob.of_call(kind, args, fields).with_loader_read()
        return Job(self, self._drive(pending.submit(self._api)).id)

    def sweep(
        self,
        kind: str,
        /,
        *args: Any,
        checkpoints: FilePath | Iterable[Any],
        checkpoint_key: str | None = None,
        **fields: Any,
    ) -> Sweep:
        """Run one job for each checkpoint, on every free worker, and wait for them all. The data is sent once.

        Args:
            kind: Such as "eigen".
            *args: The model and the data.
            checkpoints: A folder, in natural order of name, or a list of paths or state dicts. Each is read when its
                turn comes, and stands in for the model's weights.
            checkpoint_key: Which weights, if a checkpoint has several sets.
            **fields: The jobs' other fields.

        Examples:
            >>> sweep = client.sweep("eigen", model, data, checkpoints="run/", loss="mse")
            >>> sweep.plot("sharpness.svg")
        """
        pending = PendingSweep.of_call(kind, args, fields, checkpoints, checkpoint_key).with_loader_read()
        return self._drive(pending.run(self._api))

    def upload(self, data: Any) -> Uploaded:
        """Send batches once, to stand for `data` in any number of jobs.

        Args:
            data: One batch, or an iterable of them.

        Examples:
            >>> batches = client.upload(loader)
            >>> client.grad(model, batches, loss="mse")
        """
        batches = uploaded(data)
        self._drive(transfers.upload(self._api, batches.payloads))
        return batches

    def delete_blobs(self, blobs: Uploaded | str) -> None:
        """Free the room that an upload takes. A job that has not ended may not name it.

        Args:
            blobs: What `upload` returned, or one blob's digest.

        Examples:
            >>> client.delete_blobs(batches)
        """
        self._drive(transfers.delete_blobs(self._api, blobs))

    def remote(self, model: "nn.Module", **fields: Any) -> "nn.Module":
        """A module that runs `model` on a worker and takes part in local autograd, to the second order.

        Args:
            model: The module, whose parameters and buffers the remote one shares.
            **fields: Any of `device`, `dtype`, `env`, `isolation`, `limits`, `mode`, `seed` and `tags`.

        Examples:
            >>> remote = client.remote(model)
            >>> F.mse_loss(remote(x), y).backward()
        """
        from gradserve._composite.remote.module import Remote

        # Not a bound method, so that a deep copy of the module goes on using this client.
        return Remote(
            lambda request: self._drive(run_and_forget(self._api, request, ("unreached", "dropout"))), model, **fields
        )

    def operator(self, model: Any, data: Any, **fields: Any) -> "LinearOperator":
        """The Hessian (or another `matrix`) of `loss` over `data`, for SciPy.

        The model and the data are sent now, once, so it stays one matrix whatever becomes of them.

        Args:
            model: The model, with its weights.
            data: The batches.
            **fields: Those of `hvp`, but for the vectors, `wrt` and `spread`.

        Examples:
            >>> hessian = client.operator(model, data, loss="mse")
            >>> scipy.sparse.linalg.eigsh(hessian, k=3)
        """
        from gradserve._composite.operator import operator

        fields = with_surroundings("hvp", {"model": model, "data": data, **fields})
        return operator(lambda request: self._drive(run_and_forget(self._api, request)), **fields)

    def job(self, job_id: str) -> "Job":
        """A job that was sent earlier, perhaps by another program.

        Args:
            job_id: Its `id`.

        Examples:
            >>> client.job(job_id).result()
        """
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
        """Your jobs' records, newest first.

        Args:
            status: Only the jobs in this state.
            kind: Only those of this kind.
            tag: Only those with this tag.
            limit: The most to give.
            brief: Whether a long record has only what a list would show.

        Examples:
            >>> client.jobs(status="failed", limit=5)
        """
        return self._drive(
            flows.jobs(self._api, {"status": status, "kind": kind, "tag": tag, "brief": brief or None}, limit)
        )

    def workers(self) -> list[WorkerInfo]:
        """Each live slot, with its device, memory and packages.

        Examples:
            >>> [slot.device for slot in client.workers()]
        """
        return self._drive(flows.workers(self._api))

    def _drive(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    reply = self._take(step)
                except BaseException as interruption:  # such as Ctrl-C: the flow may have jobs to cancel
                    step = flow.throw(interruption)
                else:
                    step = flow.send(reply)
        except StopIteration as stop:
            value: T = stop.value
            return value

    def _take(self, step: Step) -> httpx.Response | httpx.TransportError | None:
        if isinstance(step, Exchange):
            return self._exchange(step)
        if callable(step):
            step()
        else:
            time.sleep(step)
        return None

    def _exchange(self, exchange: Exchange) -> httpx.Response | httpx.TransportError:
        try:
            response = self._http.handle_request(exchange.request(exchange.body))
            try:
                if exchange.sink and response.is_success:
                    with long_reads(response):
                        for piece in response.iter_bytes():
                            exchange.sink(piece)
                else:
                    response.read()
            finally:
                response.close()
        except httpx.TransportError as error:
            return error
        return response


class Job:
    """A job on the service. Each attribute and method asks for its state anew.

    Args:
        client: The client that asks.
        job_id: The job's `id`.

    Examples:
        >>> job = client.submit("grad", model, data, loss="mse")
        >>> job.result().grad
    """

    def __init__(self, client: Client, job_id: str) -> None:
        self.id = job_id
        self._drive, self._api = client._drive, client._api

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def _id_as_input(self) -> str:
        return self.id

    @property
    def record(self) -> JobRecord:
        """As it is now: its status, progress, values and any error."""
        return self._drive(flows.read(self._api, self.id))

    @property
    def request(self) -> dict[str, Any]:
        """What the job was asked, with the defaults filled in. It has no tensors, and only the names of `env`."""
        return self._drive(flows.request_of(self._api, self.id))

    @property
    def status(self) -> Status:
        """`queued`, `running`, `succeeded`, `failed` or `canceled`."""
        return self.record.status

    def done(self) -> bool:
        """Whether the job has ended, well or not.

        Examples:
            >>> job.done()
        """
        return self.record.ended

    def wait(self, timeout: float | None = None) -> JobRecord:
        """The record once the job has ended, well or not. Raises `TimeoutError`, and leaves the job running.

        Args:
            timeout: In seconds. By default there is none.

        Examples:
            >>> record = job.wait(timeout=60)
        """
        return self._drive(flows.wait(self._api, self.id, timeout))

    def result(self, timeout: float | None = None, *, download: bool = False) -> Result:
        """As `wait`, but gives the result, or raises the job's `JobError`.

        Args:
            timeout: In seconds. By default there is none.
            download: Whether to fetch the tensors of a kind whose result stays on the service. Others always are.

        Examples:
            >>> result = job.result(timeout=60)
        """
        return self._drive(flows.result(self._api, self.id, timeout, with_tensors=download))

    def save(self, path: FilePath) -> None:
        """As `result`, but streams the whole answer into a safetensors file, for `gradserve.load`.

        Args:
            path: The file, which appears only once it is whole.

        Examples:
            >>> job.save("result.safetensors")
        """
        self._drive(flows.save(self._api, self.id, Path(path)))

    def logs(self) -> str:
        """The end of what the job's latest attempt printed.

        Examples:
            >>> print(job.logs())
        """
        return self._drive(flows.logs(self._api, self.id))

    def cancel(self) -> bool:
        """Stop the job. False if it had already succeeded or failed.

        Examples:
            >>> job.cancel()
        """
        return self._drive(flows.cancel(self._api, self.id))

    def delete(self) -> None:
        """Have the service forget an ended job.

        Examples:
            >>> job.delete()
        """
        self._drive(flows.delete(self._api, self.id))
