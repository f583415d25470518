"""A job's files count against its limits, and a dead worker's are swept."""

import asyncio
import gzip
import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gradserve
from gradserve_worker.supervisor.attempt.file_watch import FileWatch
from gradserve_worker.supervisor.sandboxes.holdings import is_in_memory, survey
from gradserve_worker.supervisor.sandboxes.scratch import SlotFolder, sweep

WRITERS = Path(__file__).with_name("writers.py")
ON_DISK = pytest.mark.skipif(is_in_memory(tempfile.gettempdir()), reason="TMPDIR is in memory")


def write(client, way, mib, **limits):
    model = gradserve.Source(WRITERS, "Writes", args=[way, mib])
    return client.grad(model, torch.ones(2, 2), loss="sum", limits=limits)


@pytest.mark.parametrize(
    ("way", "cause"),
    [
        *((way, "scratch files") for way in ("one_file", "saved_by_torch", "sparse_files", "small_files")),
        *((way, "scratch files") for way in ("deep_and_unreadable", "unlinked", "only_mapped")),
        *((way, "in-memory files") for way in ("in_memory", "shared_mapping")),
    ],
)
def test_files_count_as_memory(client, way, cause):
    with pytest.raises(gradserve.OutOfMemory, match=cause) as raised:
        write(client, way, 96, memory_mib=48)
    assert raised.value.details["limit_mib"] == 48
    assert raised.value.details["files_mib"] > 16
    assert "sample" not in raised.value.message
    if way == "one_file":
        assert raised.value.where["code"].endswith("# here")


@pytest.mark.parametrize(("grown_mib", "signals"), [(47, ["stop"]), (48, ["stop", "continue"])])
def test_a_job_may_name_its_line_if_its_file_reaches_the_limit_just_after_a_survey(tmp_path, grown_mib, signals):
    sent, cache = [], tmp_path / "cache.bin"

    def hold_still():
        os.truncate(cache, grown_mib * 2**20)
        sent.append("stop")

    async def must_stop():
        sandbox = SimpleNamespace(pid=0, scratch=str(tmp_path), is_scratch_in_memory=False, exited=asyncio.Future())
        vars(sandbox).update(used_mib=lambda: 3, shared_mib=0, hold_still=hold_still)
        sandbox.wake = lambda: sent.append("continue")
        watch = FileWatch(sandbox, SimpleNamespace(memory_mib=48, scratch_mib=1000, own_scratch_mib=None))
        return await watch.has_ended_past_a_limit() and await watch.must_stop()

    cache.touch()
    os.truncate(cache, 46 * 2**20)
    assert asyncio.run(must_stop())
    assert sent == signals


@pytest.mark.parametrize("way", ["one_at_a_time", "linked_and_mapped"])
def test_only_what_is_held_counts_and_only_once(client, way):
    write(client, way, 96, memory_mib=64)


@ON_DISK
def test_scratch_has_a_bound_of_its_own_for_files_on_disk(client):
    write(client, "one_file", 96, memory_mib=48, scratch_mib=100)
    with pytest.raises(gradserve.OutOfMemory, match="in-memory files"):
        write(client, "in_memory", 96, memory_mib=48, scratch_mib=100)
    with pytest.raises(gradserve.OutOfMemory, match=r"scratch space.*limit is 16 MiB") as raised:
        write(client, "sparse_files", 24, scratch_mib=16)
    assert raised.value.details["memory"] == "scratch"


def test_the_workers_bound_holds(client):
    (slot,) = client.workers()
    with pytest.raises(gradserve.OutOfMemory, match=f"{slot.scratch_mib:,} MiB"):
        write(client, "one_hole", slot.scratch_mib + 1, scratch_mib=2**39)


def test_an_unpacked_archive_counts(client, tmp_path):
    with zipfile.ZipFile(tmp_path / "code.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("net.py", "from torch.nn import Linear\nNet = Linear\n")
        for number in range(6):
            archive.writestr(f"table{number}.bin", bytes(2**24))
    model = gradserve.Source(tmp_path / "code.zip", "Net", args=[2, 2])
    with pytest.raises(gradserve.OutOfMemory, match="unpacked archives"):
        client.grad(model, torch.ones(2, 2), loss="sum", limits={"memory_mib": 48})


def test_a_compressed_batch_counts(client, tmp_path):
    torch.save(torch.zeros(3 * 2**22, 2), saved := io.BytesIO())
    (tmp_path / "batch.pt.gz").write_bytes(gzip.compress(saved.getvalue(), 1))
    with pytest.raises(gradserve.OutOfMemory, match="unpacked archives"):
        client.grad(nn.Linear(2, 2), tmp_path / "batch.pt.gz", loss="sum", limits={"memory_mib": 48})


def test_a_survey_leaves_no_descriptor_open_however_it_ends(tmp_path):
    for branch in "abc":
        (tmp_path / branch / "inner").mkdir(parents=True)
        (tmp_path / branch / "inner" / "file").write_bytes(bytes(2**20))
    before = set(os.listdir("/proc/self/fd"))  # noqa: PTH208
    whole, part = (asyncio.run(survey(os.getpid(), str(tmp_path), enough_mib=mib)).scratch_mib for mib in (9, 1.5))
    assert (whole, part) == pytest.approx((3, 2), abs=0.05)
    assert set(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208


def test_a_killed_workers_scratch_is_swept_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    unlocked, other = tmp_path / "gradserve-slot-released", tmp_path / "other"
    for folder in (unlocked, other):
        folder.mkdir()
    (other / "file").touch()
    (tmp_path / "gradserve-slot-link").symlink_to(other)
    program = (
        "from gradserve_worker.supervisor.sandboxes.scratch import *; print(SlotFolder().path, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(["cat"], cwd=unlocked, **pipes),
        subprocess.Popen(
            [sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes
        ) as worker,
    ):
        live, left = SlotFolder(), Path(worker.stdout.readline().strip())
        (left / "job" / "code").mkdir(parents=True)
        (left / "job" / "link").symlink_to(other)
        sweep(tmp_path)
        assert left.exists()
        worker.kill()
        worker.wait()
        sweep(tmp_path)
        assert [it.exists() for it in (left, live.path, unlocked, other / "file")] == [False, True, True, True]
    live.close()
    assert not live.path.exists()
