"""Receiving a job's state disturbs no other job of the worker."""

import asyncio
import os
from types import SimpleNamespace

import uvloop

from gradserve_common.store.buckets.folder import Folder
from gradserve_worker.supervisor.storage.states import JobStates


def test_a_file_that_is_opened_just_after_a_state_has_arrived_stays_open(tmp_path):
    async def send(descriptor):
        os.write(descriptor, b"a state")

    async def receive_and_open():
        states = JobStates(SimpleNamespace(state=None), SimpleNamespace(bucket=Folder(tmp_path, 0)), None)
        await states.receive(send, most_mib=1)
        others = [os.open(os.devnull, os.O_RDONLY) for _ in range(4)]  # they take the pipe's numbers
        await asyncio.sleep(0.01)
        for descriptor in others:
            os.close(descriptor)
        drafts = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.name != "lock"]
        states.drop_draft()
        return drafts

    assert uvloop.run(receive_and_open()) == [b"a state"]
