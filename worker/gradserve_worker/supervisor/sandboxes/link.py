"""The supervisor's end of a socket to a zygote or a sandbox."""

import asyncio
import fcntl
import socket
import termios
from collections.abc import Sequence
from contextlib import suppress

from pydantic import ValidationError

from gradserve_worker.messages import LENGTH_BYTES, MESSAGE, Message, frame

MAX_MESSAGE_BYTES = 8 * 2**20


class Garbled(Exception):
    """The other end said something that it never should."""


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._received = bytearray()

    async def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """A peer that has gone shows in `receive`, not here."""
        data = frame(message)
        with suppress(ConnectionError):
            while True:
                try:
                    sent = socket.send_fds(self._connection, [data], descriptors)
                    break
                except BlockingIOError:
                    await asyncio.sleep(0.01)
            if sent < len(data):
                await asyncio.get_running_loop().sock_sendall(self._connection, data[sent:])

    async def receive(self) -> Message:
        """Raises `EOFError` once the other end has gone."""
        await self._fill(LENGTH_BYTES)
        end = LENGTH_BYTES + int.from_bytes(self._received[:LENGTH_BYTES], "little")
        if end > MAX_MESSAGE_BYTES:
            raise Garbled(f"a message of {end:,} bytes")
        await self._fill(end)
        body = self._received[LENGTH_BYTES:end]
        del self._received[:end]
        try:
            return MESSAGE.validate_json(body)
        except ValidationError:
            raise Garbled("a message that cannot be read") from None

    def is_unread(self) -> bool:
        """Whether the other end has yet to read something that was sent."""
        with suppress(OSError, ValueError):
            return any(fcntl.ioctl(self._connection, termios.TIOCOUTQ, bytes(4)))
        return False

    def stop_sending(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._connection.close()

    async def _fill(self, count: int) -> None:
        while len(self._received) < count:
            await readable(self._connection.fileno())
            try:
                piece = self._connection.recv(2**16)
            except BlockingIOError:
                continue
            except ConnectionError:
                raise EOFError from None
            if not piece:
                raise EOFError
            self._received += piece


async def readable(descriptor: int) -> None:
    """Not `sock_recv`, which loses what it has read if it is cancelled at that moment. Nor a pipe's transport, which
    uvloop closes on a later turn of the loop, when the descriptor's number may be another job's."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
