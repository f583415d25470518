"""Jobs that follow one another about one model, for a caller who sees none of them."""

from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from gradserve._request.request import Order
from gradserve._results.base import Result
from gradserve._transport import flows as flows
from gradserve._transport.api import Api, Flow
from gradserve.errors import GradserveError

Run = Callable[[Order], Result]


def run_and_forget(api: Api, order: Order, expected: Container[str] = ("unreached",)) -> Flow[Result]:
    """A job that failed is kept, for its logs."""
    result = yield from flows.run(api, order, expected)
    with suppress(GradserveError):  # the result is here, and the service forgets every job in time
        yield from flows.delete(api, result.id)
    return result


class Series:
    """The first job sends the order's files. The others name them by digest, and so see the model as it was then."""

    def __init__(self, run: Run, order: Order, *, is_lasting: bool = False) -> None:
        """The files of one that `is_lasting` are kept, and not only cached: the model may have moved on by then."""
        self._run, self._order, self._is_lasting = run, order, is_lasting
        self._is_first = True

    def run(self, kind: str, **fields: Any) -> Result:
        order = self._order.extended(kind, fields)
        result = self._run(order.kept() if self._is_first and self._is_lasting else order)
        if self._is_first:
            device = "cpu" if result.stats.device == "cpu" else "cuda"  # another type would draw other dropout masks
            self._order, self._is_first = self._order.extended(kind, {"device": device}).fixed(), False
        return result
