"""The files of one job, gathered while its arguments are read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gradserve._request.batches import tensor_file
from gradserve._request.payloads import Payload
from gradserve._request.shards import cut, is_worth_cutting


@dataclass(frozen=True)
class FileEntry:
    """A file's place in the job's JSON. Whether it goes as a blob or a part is decided when the job is sent."""

    digest: str
    is_uploaded: bool
    name: str | None
    key: str | None = None
    table: Mapping[str, object] | None = None

    @property
    def labels(self) -> dict[str, object]:
        named = {label: text for label, text in (("name", self.name), ("key", self.key)) if text is not None}
        return {**named, **(self.table or {})}


class Files:
    def __init__(self) -> None:
        self.payloads: dict[str, Payload] = {}
        self.model_tensors: list[Any] = []

    def add(self, payload: Payload, is_uploaded: bool = False) -> FileEntry:
        self.payloads[payload.digest] = payload
        return FileEntry(payload.digest, is_uploaded, payload.name or None, table=payload.table)

    def tensors(self, value: Any, field: str) -> FileEntry:
        """Tensors, a path or an upload, as one file."""
        return self.add(*tensor_file(value, field))

    def shards(self, value: Any, field: str) -> FileEntry | dict[str, Any]:
        """The same for a parameter-shaped value, which may take several files."""
        if not is_worth_cutting(value):
            return self.tensors(value, field)
        shards = [
            replace(self.tensors(content, field if key is None else f"{field}[{key!r}]"), key=key)
            for key, content in cut(value)
        ]
        return {"shards": shards}
