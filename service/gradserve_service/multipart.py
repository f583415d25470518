"""Reads a multipart body as it arrives, straight into blobs."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from gradserve_common.protocol.errors import Refusal


@dataclass(frozen=True)
class PartStart:
    name: str
    filename: str | None


class _Events:
    """Turns the parser's callbacks into a list of what it has read."""

    def __init__(self) -> None:
        self.read: list[PartStart | bytes] = []
        self.ended = False
        self._field = self._value = self._disposition = b""

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        if self._field.lower() == b"content-disposition":
            self._disposition = self._value
        self._field = self._value = b""

    def on_headers_finished(self) -> None:
        _, options = parse_options_header(self._disposition)
        if b"name" not in options:
            raise FormParserError("a part has no name in its Content-Disposition")
        filename = options.get(b"filename", b"").decode(errors="replace")[-255:]
        self.read.append(PartStart(options[b"name"].decode(errors="replace"), filename or None))
        self._disposition = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self.read.append(data[start:end])

    def on_end(self) -> None:
        self.ended = True


async def read_parts(content_type: str, body: AsyncIterator[bytes]) -> AsyncIterator[PartStart | bytes]:
    """The start of each part, followed by the pieces of its content."""
    events = _Events()
    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise FormParserError("Content-Type gives no boundary")
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": events.on_header_field,
                "on_header_value": events.on_header_value,
                "on_header_end": events.on_header_end,
                "on_headers_finished": events.on_headers_finished,
                "on_part_data": events.on_part_data,
                "on_end": events.on_end,
            },
        )
        async for piece in body:
            parser.write(piece)
            for event in events.read:
                yield event
            events.read.clear()
        if not events.ended:
            raise FormParserError("it ends before its closing boundary")
    except ValueError as error:
        raise Refusal("invalid_request", f"The multipart body is malformed: {error}.") from None
