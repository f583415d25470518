"""The files of one job. Small ones are parts of its request; the others it names by digest."""

from collections.abc import Container
from typing import Any

from gradserve._request.batches import tensor_file
from gradserve._request.payloads import SMALL_BYTES, Payload, Spool
from gradserve._request.shards import cut, is_worth_cutting

MAX_PARTS, MAX_BYTES_IN_PARTS = 64, 4 * 2**20


class Files:
    """Each method gives a file's place in the job's JSON, which `place` fills in."""

    def __init__(self) -> None:
        self.payloads: dict[str, Payload] = {}
        self.model_tensors: list[Any] = []
        self._places: list[tuple[dict[str, str], Payload, bool]] = []

    def copy(self) -> "Files":
        files = Files()
        files.payloads, files._places = dict(self.payloads), list(self._places)
        return files

    def copy_tensors(self) -> None:
        spool = Spool()
        self.payloads = {digest: spool.copy_of(payload) for digest, payload in self.payloads.items()}

    def add(self, payload: Payload, uploaded: bool = False) -> dict[str, Any]:
        file: dict[str, str] = {}
        self._places.append((file, payload, uploaded))
        self.payloads[payload.digest] = payload
        return file

    def tensors(self, value: Any, field: str) -> dict[str, Any]:
        """Tensors, a path or an upload, as one file."""
        return self.add(*tensor_file(value, field))

    def shards(self, value: Any, field: str) -> dict[str, Any]:
        """The same for a parameter-shaped value, which may take several files."""
        if not is_worth_cutting(value):
            return self.tensors(value, field)
        shards = []
        for key, content in cut(value):
            shards.append(self.tensors(content, field if key is None else f"{field}[{key!r}]"))
            if key is not None:
                shards[-1]["key"] = key
        return {"shards": shards}

    def place(self, known: Container[str]) -> dict[str, Payload]:
        """Returns the request's parts. Files whose digests are `known` to the service are not among them."""
        parts: dict[str, Payload] = {}
        room = MAX_BYTES_IN_PARTS
        for file, payload, uploaded in self._places:
            file.pop("blob", None)
            file.pop("part", None)
            if payload.name:
                file["name"] = payload.name
            if uploaded or payload.digest in known or payload.size > min(SMALL_BYTES, room) or len(parts) == MAX_PARTS:
                file["blob"] = payload.digest
            else:
                file["part"] = name = str(len(parts))
                parts[name] = payload
                room -= payload.size
        return parts
