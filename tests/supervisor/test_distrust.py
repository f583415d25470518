"""A job can write anything to its own socket. None of it may harm the worker, or another's record."""

import gc
import json
import os
import socket
import time

import pytest

import gradserve
from tests.worker.faults import BATCH, Sound, assert_serves


class Says(Sound):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def act(self):
        supervisor = next(it for it in gc.get_objects() if type(it) is socket.socket and it.fileno() > 0)
        supervisor.sendall(self.data)
        time.sleep(60)


def framed(**message):
    body = json.dumps(message).encode()
    return len(body).to_bytes(4, "little") + body


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"\xff\xff\xff\xff", "4,294,967,299 bytes"),
        (b"\x02\0\0\0[]", "cannot be read"),
        (framed(type="ready"), "out of turn"),
        (framed(type="exited", pid=1, status=0), "out of turn"),
        (framed(type="open", blob="sha256:" + "0" * 64), "not its job's"),
        (framed(type="open", blob="../../results"), "not its job's"),
        (framed(type="done"), "result cannot be read"),
        (framed(type="done", error={"code": "fine", "message": ""}), "code that does not exist"),
        (framed(type="done", error={"code": "crashed", "message": "x" * 5_000_000}), "the limit is"),
    ],
    ids=range(9),
)
def test_a_forged_message_fails_that_job_alone(client, data, text):
    with pytest.raises(gradserve.Crashed, match=text):
        client.grad(Says(data), BATCH, loss="cross_entropy")
    assert_serves(client)


def test_a_job_that_closes_its_descriptors_and_lives_on_is_killed(client):
    class Closes(Sound):
        def act(self):
            os.closerange(0, 1024)
            time.sleep(60)

    with pytest.raises(gradserve.Crashed):
        client.grad(Closes(), BATCH, loss="cross_entropy")
    assert_serves(client)
