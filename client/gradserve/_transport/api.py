"""All that the SDK says to the service, with no I/O of its own.

A flow yields each step that it needs, and is sent the reply. `Client` and `AsyncClient` only carry the steps out.
"""

import os
import time
from collections.abc import AsyncIterable, Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

import httpx
from pydantic import BaseModel, ValidationError

from gradserve._transport.progress import JobsBar, is_watched
from gradserve._transport.warnings import Warnings
from gradserve.errors import RequestError, Unreachable

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

DEFAULT_URL = "http://127.0.0.1:8000"
FIRST_CONTACT_SECONDS = 2  # a service that has never answered is more likely absent than restarting
QUIET_SECONDS = 120  # for a reply, beyond any time that we asked the service to wait
CONNECTIONS = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=30)
PASSING_STATUSES = (502, 503, 504)


@dataclass(frozen=True)
class Exchange:
    method: str
    url: httpx.URL
    headers: Mapping[str, str]
    body: bytes | Iterable[bytes] | None
    timeout: httpx.Timeout
    sink: Callable[[bytes], object] | None  # takes a successful reply's body as it streams in

    def request(self, content: bytes | Iterable[bytes] | AsyncIterable[bytes] | None) -> httpx.Request:
        extensions = {"timeout": self.timeout.as_dict()}
        return httpx.Request(self.method, self.url, headers=self.headers, content=content, extensions=extensions)


Step = Exchange | float | Callable[[], None]  # a request; a pause, in seconds; work that would hold up an event loop
Flow = Generator[Step, httpx.Response | httpx.TransportError | None, T]


class Api:
    def __init__(self, url: str | None, api_key: str | None, retry_for: float, progress: bool | None) -> None:
        url = (url or os.environ.get("GRADSERVE_URL") or DEFAULT_URL).rstrip("/")
        self.url = url if "://" in url else f"http://{url}"
        try:
            self._base = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise RequestError(f"url: {url!r} is not an address: {error}.") from None
        if self._base.scheme not in ("http", "https") or not self._base.host:
            raise RequestError(f"url: expected an address such as {DEFAULT_URL}, not {url!r}.")
        key = (api_key or os.environ.get("GRADSERVE_API_KEY") or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise RequestError("api_key: a key has only printable ASCII characters. Copy it again.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.recently_sent: frozenset[str] = frozenset()  # the digests in the last job, which the next often shares
        self.retry_for = retry_for
        self.progress = progress
        self.warnings, self.bar = Warnings(), JobsBar()
        self.if_unreachable = "Start one with `gradserve serve`, or set GRADSERVE_URL."
        self._has_answered = False
        self._submit_url = httpx.URL(f"{self.url}/v1/jobs")

    @property
    def proxy(self) -> str | None:
        """The one that the environment names for this address."""
        host, proxies = self._base.host, getproxies()
        if host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(host):
            return None
        proxy = proxies.get(self._base.scheme) or proxies.get("all")
        return proxy if not proxy or "://" in proxy else f"http://{proxy}"

    @property
    def shows_progress(self) -> bool:
        return is_watched() if self.progress is None else self.progress

    @property
    def shows_transfers(self) -> bool:
        return self.shows_progress and not self.bar.is_shared

    def call(
        self,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str] = {},
        body: bytes | Callable[[], Iterator[bytes]] | None = None,
        open_sink: Callable[[], Callable[[bytes], object]] | None = None,
        wait: float = 0,
        deadline: float = float("inf"),
    ) -> Flow[httpx.Response]:
        """One request, repeated through lost connections and 503. A refusal raises `RequestError`."""
        url = self._submit_url if path == "/v1/jobs" else httpx.URL(self.url + path)
        pause, failing_since = 0.05, None
        while True:
            patience = min(wait + QUIET_SECONDS, max(deadline - time.monotonic(), 0) + FIRST_CONTACT_SECONDS)
            content, sink = body() if callable(body) else body, open_sink() if open_sink else None
            timeout = httpx.Timeout(patience, connect=min(patience, 10), pool=None)
            reply = yield Exchange(method, url, {**self._headers, **headers}, content, timeout, sink)
            if isinstance(reply, httpx.Response):
                self._has_answered = True
                if reply.is_success:
                    return reply
                if reply.status_code not in PASSING_STATUSES:
                    raise _refusal(reply, url)
            now = time.monotonic()
            failing_since = failing_since or now
            if now >= deadline:
                raise TimeoutError(f"{self.url} did not answer in time. The job is left as it is.")
            if now - failing_since >= min(
                self.retry_for, float("inf") if self._has_answered else FIRST_CONTACT_SECONDS
            ):
                if isinstance(reply, httpx.Response):
                    raise _refusal(reply, url)
                raise Unreachable(
                    f"No gradserve answers at {self.url}: {str(reply) or type(reply).__name__}. {self.if_unreachable}"
                ) from reply
            yield min(pause, deadline - now)
            pause = min(2 * pause, 1.0)


def job_path(job_id: str, rest: str = "") -> str:
    if not job_id.strip("."):
        raise RequestError(f"{job_id!r} is not a job's id.")
    return f"/v1/jobs/{quote(job_id, safe='')}{rest}"


def parse(shape: type[M], reply: httpx.Response) -> M:
    try:
        return shape.model_validate_json(reply.content)
    except ValidationError as error:
        raise Unreachable("What answers at this address is not gradserve. Check the url, or GRADSERVE_URL.") from error


def _refusal(reply: httpx.Response, url: httpx.URL) -> RequestError:
    status = reply.status_code
    try:
        problem: dict[str, Any] = reply.json()
        return RequestError(problem["detail"], code=problem["code"], details=problem.get("details"), status=status)
    except (ValueError, KeyError, TypeError):  # a HEAD, a proxy, or some other server
        code = {401: "unauthorized", 403: "forbidden", 404: "not_found", 413: "too_large"}.get(status, "unavailable")
        message = f"{url} answered {status} {reply.reason_phrase}. Is that gradserve's address, and key?"
        return RequestError(message, code=code, status=status)
