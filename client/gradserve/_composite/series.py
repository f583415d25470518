"""Jobs that follow one another about one model, for a caller who sees none of them."""

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import replace

from gradserve._request.request import JobRequest
from gradserve._results.base import Result
from gradserve._transport import flows
from gradserve._transport.api import Api, Flow
from gradserve.errors import GradserveError

Run = Callable[[JobRequest], Result]


def run_and_forget(api: Api, request: JobRequest, expected: Container[str] = ("unreached",)) -> Flow[Result]:
    """A job that failed is kept, for its logs."""
    result = yield from flows.run(api, request, expected)
    with suppress(GradserveError):  # the result is here, and the service forgets every job in time
        yield from flows.delete(api, result.id)
    return result


class Series:
    """The first job sends the request's files. The others name them by digest, and so see the model as it was then."""

    def __init__(self, run: Run, request: JobRequest, *, is_lasting: bool = False) -> None:
        """The files of one that `is_lasting` are kept, and not only cached: the model may have moved on by then."""
        self._run, self._request, self._is_lasting = run, request, is_lasting
        self._is_first = True

    def run(self, own: JobRequest) -> Result:
        """`own` has the job's kind, and the fields that the others do not share."""
        request = self._request.joined(own)
        result = self._run(request.kept() if self._is_first and self._is_lasting else request)
        if self._is_first:
            device = "cpu" if result.stats.device == "cpu" else "cuda"  # another type would draw other dropout masks
            pinned = self._request.joined(JobRequest(own.kind, {"device": device}, {}))
            self._request, self._is_first = replace(pinned, already_sent=frozenset(pinned.payloads)), False
        return result
