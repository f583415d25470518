"""What `client.run` and `client.submit` send: one job, or several whose results are merged."""

from collections.abc import Mapping
from typing import Any

from gradserve._request.batches import Sent, is_at_hand
from gradserve._request.request import Order, batches_for
from gradserve._request.surroundings import with_surroundings
from gradserve._results.base import Result
from gradserve._transport import flows as flows
from gradserve._transport.api import Api, Flow
from gradserve_common.protocol.records import JobReply


class Sending:
    """Reads the model, the vectors and any batches that are at hand now. A loader is left for `read_loader`."""

    def __init__(self, kind: str, fields: Mapping[str, Any], *, may_spread: bool) -> None:
        fields = with_surroundings(kind, fields)
        self._has_data = fields.get("data") is not None
        self._unread = batches_for(kind, fields) if self._has_data else iter(())
        self._spread = None
        others = {name: value for name, value in fields.items() if name != "data"}
        if may_spread and fields.get("spread") is not None:
            from gradserve._composite.spread.shares import Spread

            self._spread = Spread(kind, others)
        self._order = Order(kind, others) if self._spread is None else self._spread.common
        self._batches: list[Sent] = list(self._unread) if is_at_hand(fields.get("data")) else []

    def copy_tensors(self) -> "Sending":
        """For a call that is sent later, so that training may go on."""
        self._order.copy_tensors()
        return self

    def read_loader(self) -> "Sending":
        self._batches += self._unread
        return self

    def run(self, api: Api) -> Flow[Result]:
        if self._spread is None or not self._has_data:
            return flows.run(api, self._whole())
        from gradserve._composite.spread import running

        return running.run(api, self._spread, self._batches)

    def submit(self, api: Api) -> Flow[JobReply]:
        return flows.submit(api, self._whole().kept())

    def _whole(self) -> Order:
        return self._order.with_data(self._batches) if self._has_data else self._order
