"""The definition of a kind, from which the SDK, the command line, the reference and the OpenAPI description follow."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple, get_args

from gradserve_common.protocol.fields import FreshNoise, LossRequest, Request
from gradserve_common.protocol.returns import InResultFile, Returns
from gradserve_common.protocol.roles import FieldForm, form_of


class Returned(NamedTuple):
    name: str
    is_array: bool  # and so in the result file, not the record
    description: str


@dataclass(frozen=True)
class Kind:
    """Each module in `kinds/` has one, as `KIND`. The worker's `sandbox/jobs/` has a runner of the same name.

    Args:
        request: Its fields. The class's docstring says what the kind does.
        returns: Its values and tensors.
        example: The fields, but for `kind`, of a request that runs as plain JSON.
        in_pieces: Whether a job that ran out of memory may run again with each batch cut into pieces.
        row_for_each_sample: Whether its result has one, so that a loader must be read in its data set's order.
        as_vector: Which of its tensors its result stands for where another job takes one shaped like the parameters.
        stays_on_service: Whether its result is meant for later jobs. It is always kept as a submitted job's is, and
            the SDK downloads it only when asked to.
        uses_shelf: Whether it keeps large tensors in scratch files, so that its files on disk have the worker's
            bound on scratch space, and do not count as memory.
        without_targets: Its fields of batches whose targets are not read, though it has a loss.
        curve: What it returns that a sweep's plot shows.
        batch_entries: For a kind with one batch and no model, the entries that the SDK takes in place of `data`, each
            with its description. The first `required_entries` of them must be given.
    """

    request: type[Request]
    returns: type[Returns]
    _: KW_ONLY
    example: Mapping[str, Any]
    in_pieces: bool = False
    row_for_each_sample: bool = False
    as_vector: str | None = None
    stays_on_service: bool = False
    uses_shelf: bool = False
    without_targets: tuple[str, ...] = ()
    curve: str = "loss"
    batch_entries: Mapping[str, str] | None = None
    required_entries: int = 0

    @cached_property
    def name(self) -> str:
        name: str = get_args(self.request.model_fields["kind"].annotation)[0]
        return name

    @cached_property
    def forms(self) -> dict[str, FieldForm]:
        """Of each field but `kind`."""
        return {name: form_of(field) for name, field in self.request.model_fields.items() if name != "kind"}

    @property
    def returned(self) -> list[Returned]:
        """Its own come before those that it shares with other kinds."""
        fields = sorted(
            self.returns.model_fields.items(), key=lambda entry: entry[0] not in self.returns.__annotations__
        )
        return [
            Returned(name, any(isinstance(mark, InResultFile) for mark in field.metadata), field.description or "")
            for name, field in fields
        ]

    @property
    def positional(self) -> list[str]:
        """The arguments that the SDK's method takes by position."""
        return list(self.batch_entries or [name for name in ("model", "data") if name in self.forms])

    @property
    def optional_entries(self) -> list[str]:
        return list(self.batch_entries or ())[self.required_entries :]

    @property
    def needs_loss(self) -> bool:
        return issubclass(self.request, LossRequest) and self.request.needs_loss

    @property
    def draws_fresh_noise(self) -> bool:
        return issubclass(self.request, FreshNoise)

    @property
    def example_request(self) -> dict[str, Any]:
        return {"kind": self.name, **self.example}

    @property
    def example_json(self) -> str:
        """With a line for each field."""
        fields = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in self.example_request.items())
        return f"{{\n{fields}\n}}"
