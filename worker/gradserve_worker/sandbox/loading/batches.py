"""A job's batches, each read from its file only when its turn comes."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch

from gradserve_common.batches.reading import UnclearData, Use, batches_in, names_a_target
from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.protocol.fields import ModelRequest, Request
from gradserve_common.protocol.files import BatchFile
from gradserve_common.protocol.registry import KINDS
from gradserve_common.protocol.roles import Role
from gradserve_common.protocol.tensorfile import looks_like_safetensors
from gradserve_common.wire.trees import Tree
from gradserve_worker.sandbox.job import Job, Share
from gradserve_worker.sandbox.loading.files.inline import read_inline
from gradserve_worker.sandbox.loading.files.pickles import Stub
from gradserve_worker.sandbox.loading.files.reading import opened, parse, read_tensors
from gradserve_worker.sandbox.loading.files.sniffing import start_of
from gradserve_worker.sandbox.loading.files.stored import tensors_in_result
from gradserve_worker.sandbox.loading.saved_batches import batches_in_file
from gradserve_worker.sandbox.loading.tables.batches import Tables, TargetForm

WHOLE = slice(None)
_NEVER_FLOATS = re.compile(r".*(ids|index|indices|mask|lengths)", re.IGNORECASE)


@dataclass(frozen=True)
class Batches:
    """It keeps none of them, so memory does not grow with their number."""

    job: Job[Request]
    inline_inputs_are_floats: bool = False
    target_form: TargetForm = TargetForm.LABELS
    field: str = "data"  # of the request
    tables: Tables = dataclasses.field(default_factory=Tables)
    _further: dict[int, int] = dataclasses.field(default_factory=dict)  # by file: the batches after its first

    def __len__(self) -> int:
        """A file counts as one batch until it has been read."""
        share = self._share
        return len(self.files if share is None else share.batches) + sum(self._further.values())

    def __iter__(self) -> Iterator[Tree]:
        share = self._share
        done = 0 if share is None else share.batches.start
        for index, own in (dict.fromkeys(range(len(self.files)), WHOLE) if share is None else share.files).items():
            what = f"batch {done}" if self.field == "data" else f"batch {done} of the {self.field}"
            batches = self._read_all(self.files[index], what)[own]
            done += len(batches)
            if len(batches) > 1 and own == WHOLE:
                self._further[index] = len(batches) - 1
                if share is not None and not share.is_last:
                    warn(
                        "other_draws",
                        "A file holds several batches, so random draws differ from those of a single job.",
                    )
            while batches:
                yield batches.pop(0)

    def counts(self) -> list[int]:
        """Of the batches in each file."""
        counts, done = [], 0
        for file in self.files:
            counts.append(len(self._read_all(file, f"batch {done}")))
            done += counts[-1]
        return counts

    def before_share(self) -> Iterator[Tree]:
        """The batches of the shares that come before this one."""
        assert self._share is not None
        first, own = next(iter(self._share.files.items()))
        for index, file in enumerate(self.files[: first + 1]):
            yield from self._read_all(file, "an earlier batch")[: (own.start or 0) if index == first else None]

    @property
    def _share(self) -> Share | None:
        return self.job.share if self.field == "data" else None

    @property
    def files(self) -> list[BatchFile]:
        return getattr(self.job.request, self.field) or []

    def of_field(self, field: str) -> "Batches":
        """The batches in another of the request's fields, read as its data is."""
        return replace(self, field=field, _further={})

    def of_every_field(self) -> Iterator[tuple["Batches", BatchFile]]:
        """Each of the request's files of batches, with what reads it."""
        for field, form in KINDS[self.job.request.kind].forms.items():
            if form.role is Role.BATCH and (given := getattr(self.job.request, field)) is not None:
                yield from ((self.of_field(field), file) for file in (given if form.is_list else [given]))

    def read(self, file: BatchFile, what: str) -> Tree:
        """The one batch in a file."""
        batches = self._read_all(file, what)
        if len(batches) > 1:
            message = f"{what.capitalize()} is a list of {len(batches)} batches, where one is needed."
            raise JobFailure("invalid_data", message, "Join them into one batch.", file=what)
        return batches[0]

    def first(self, file: BatchFile) -> Tree:
        return self._read_all(file, "the first batch")[0]

    def _read_all(self, file: BatchFile, what: str) -> list[Tree]:
        if file.job is not None:
            return [tensors_in_result(self.job, file, what, as_batch=True)]
        request = self.job.request
        use = Use.of(getattr(request, "loss", None), getattr(request, "objective", None))
        if self.field in KINDS[request.kind].without_targets:
            use = Use.INPUT
        if file.is_table:
            return self.tables.batches(self.job, file, use, self.target_form)
        try:
            batches = self._saved(file, what, use) if file.inline is None else self._inline(file, what, use)
        except UnclearData as unclear:
            raise JobFailure(
                "invalid_data", f"{what.capitalize()} is {unclear.found}.", unclear.hint, file=what
            ) from None
        if not batches:
            raise JobFailure("invalid_data", f"{what.capitalize()} is an empty list.", "Send a batch.", file=what)
        return batches

    def _saved(self, file: BatchFile, what: str, use: Use) -> list[Tree]:
        with opened(self.job, file, what=what, code="invalid_data") as stream:
            if looks_like_safetensors(start_of(stream)):  # as the SDK sends a batch, in exactly its own shape
                return [parse(stream, self.job.host.scratch, as_batch=True)]
            saved = parse(stream, self.job.host.scratch, as_batch=True)
        _refuse_objects(saved, what)
        return batches_in_file(saved, what, use) if isinstance(self.job.request, ModelRequest) else [saved]

    def _inline(self, file: BatchFile, what: str, use: Use) -> list[Tree]:
        content = read_tensors(self.job, file, what=what, code="invalid_data")
        # JSON writes a pair of equal shapes as it writes a tensor of two rows.
        axes = 2 if use is Use.TOKENS else 1  # of an input, at least
        if isinstance(content, torch.Tensor) and content.ndim > axes and len(content) == 2 and use is not Use.INPUT:
            items = [read_inline(item) for item in cast(list[Any], file.inline)]
            content = tuple(items) if use is Use.TOKENS else items
        batches = list(batches_in(content, use))
        return [with_float_inputs(batch) for batch in batches] if self.inline_inputs_are_floats else batches


def with_float_inputs(batch: Tree) -> Tree:
    if isinstance(batch, tuple | list):
        return [*map(_floats, batch[:1]), *batch[1:]]
    return _floats(batch)


def _floats(node: Tree) -> Tree:
    if isinstance(node, dict):
        kept = [key for key in node if names_a_target(key) or _NEVER_FLOATS.fullmatch(key)]
        return {key: item if key in kept else _floats(item) for key, item in node.items()}
    if isinstance(node, tuple | list):
        return type(node)(map(_floats, node))
    return node.double() if isinstance(node, torch.Tensor) and node.dtype is torch.int64 else node


def _refuse_objects(node: Tree, what: str) -> None:
    if isinstance(node, Stub | np.ndarray):
        found = f"a pickled {node.class_name}" if isinstance(node, Stub) else f"an array of dtype {node.dtype}"
        raise JobFailure(
            "invalid_data",
            f"{what.capitalize()} holds {found}, which is not a tensor.",
            "Save a batch as a tensor, as (input, target) or as a dict of tensors.",
        )
    if isinstance(node, dict | tuple | list):
        for item in node.values() if isinstance(node, dict) else node:
            _refuse_objects(item, what)
