"""What `client.run` and `client.submit` make of a call."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from gradserve._request.arguments import batches_for, by_name, make_request
from gradserve._request.batches import Sent, is_at_hand
from gradserve._request.request import JobRequest
from gradserve._request.stored import are_results
from gradserve._request.surroundings import with_surroundings
from gradserve._results.base import Result
from gradserve._transport import flows
from gradserve._transport.api import Api, Flow
from gradserve_common.protocol.records import JobReply


@dataclass(frozen=True)
class PendingJob:
    request: JobRequest  # without its batches
    batches: Iterable[Sent] | None

    @classmethod
    def of_call(cls, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        """Reads the model, the vectors and any batches that are at hand. A loader is left for `with_loader_read`."""
        arguments = with_surroundings(kind, by_name(kind, args, kwargs))
        data = arguments.get("data")
        batches = None if data is None or are_results(data) else batches_for(kind, arguments)
        others = arguments if batches is None else arguments | {"data": None}
        return cls(make_request(kind, **others), tuple(batches) if batches and is_at_hand(data) else batches)

    def with_tensors_copied(self) -> Self:
        """For a call that is sent later, so that training may go on."""
        return replace(self, request=self.request.with_tensors_copied())

    def with_loader_read(self) -> Self:
        return self if self.batches is None else replace(self, batches=tuple(self.batches))

    def run(self, api: Api) -> Flow[Result]:
        return flows.run(api, self.whole())

    def submit(self, api: Api) -> Flow[JobReply]:
        return flows.submit(api, self.whole().kept())

    def whole(self) -> JobRequest:
        return self.request if self.batches is None else self.request.with_data(tuple(self.batches))
