"""What a job kind is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Generic, Literal, Protocol, Self, TypeVar

import torch

from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.files import File
from gradserve_common.protocol.plots import Panel
from gradserve_common.wire.calls.call import ModelCall
from gradserve_common.wire.trees import Tree
from gradserve_curvature.hosting import Division, Journal, Spill
from gradserve_worker.messages import Code, Vectors

R_co = TypeVar("R_co", bound=Request, covariant=True)


class Host(Protocol):
    """The world outside a job."""

    @property
    def scratch(self) -> Path:
        """A folder of this sandbox's own."""

    @property
    def code(self) -> Mapping[str, Code]:
        """The user's files that have been declared, by their paths in tracebacks."""

    @property
    def warnings(self) -> dict[str, str]:
        """The job's so far: each one's code, by its text."""

    def open(self, file: File) -> BinaryIO:
        """One of the job's blobs, read-only and at its start. The caller closes it."""

    def open_result(self, job_id: str) -> tuple[BinaryIO, str]:
        """A result that the job names, read-only, and the kind of the job that made it. The caller closes it."""

    def open_state(self, *, of_parent: bool) -> BinaryIO | None:
        """The job's saved state, or that of the job of which it is a share, unless it is lost."""

    def open_draft(self, *, must: bool) -> BinaryIO | None:
        """A file to save the job's state in, if it is time to. `close_draft` must follow."""

    def close_draft(self, *, is_whole: bool, is_last: bool) -> None:
        """With `is_last`, the job stops short, and a later one may go on from this state."""

    def progress(self, done: int, total: int, unit: str) -> None:
        """Tell the user how far the job is."""

    def declare_vectors(self, vectors: Vectors) -> None:
        """Before they are allocated, so that running out of memory is not blamed on the batch alone."""

    def declare_code(self, filename: str, text: str) -> None:
        """Before it runs, mark code compiled under `filename` as the user's, so that errors can quote it."""


@dataclass(frozen=True)
class Share:
    """This process's part of the job's batches."""

    batches: range
    files: Mapping[int, slice]  # by the place in `data`: which of its batches
    is_last: bool


@dataclass(frozen=True)
class Job(Generic[R_co]):
    request: R_co
    device: torch.device
    host: Host
    pieces: int = 1  # above 1, the job has run out of memory, and each batch is to be cut into so many
    memory_bytes: int | None = None  # the limit on its device
    keep_graphs: bool = True  # between products
    spill: Spill | None = None
    share: Share | None = None  # with `devices` or `spread`
    division: Division = field(default_factory=Division)
    may_keep_call: bool = False  # this process could wait for the backward job of a remote call
    kept_call: ModelCall | None = None  # the job's model, as its forward job has left it
    has_chosen_dtype: bool = False  # the request's `dtype` is ours, and not the user's

    def in_dtype(self, dtype: Literal["float32", "float64"]) -> Self:
        return replace(self, request=self.request.model_copy(update={"dtype": dtype}), has_chosen_dtype=True)

    @property
    def journal(self) -> Journal:
        return self.division.journal


@dataclass(frozen=True)
class Outcome:
    """`values` go into the job's record, as JSON, and `tensors` and the `panels` of its plot into its result file."""

    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tree] = field(default_factory=dict)
    panels: list[Panel] = field(default_factory=list)
    awaited_stage: str | None = None  # in place of them all: the pass that the shares of a spread are to make
    kept_call: ModelCall | None = None  # for the backward job
