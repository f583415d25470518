"""Large files are mapped: they cost neither a second copy nor a descriptor."""

import gc
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from gradserve_common.protocol.files import Shards
from gradserve_worker.sandbox.loading.checkpoints.weights import load_checkpoint
from gradserve_worker.sandbox.loading.files import mapped
from gradserve_worker.sandbox.loading.vectors import read_vector
from tests.folder_host import FolderHost
from tests.sandbox.loading.test_tensor_files import saved


@pytest.fixture
def job(tmp_path):
    return FolderHost(tmp_path).job(kind="interp1d", data=[{"inline": {}}])


def mappings(folder):
    """The addresses, permissions and resident KiB of each mapping of a file in the folder."""
    pattern = rf"^(\w+)-(\w+) (\S+) [^\n]*{re.escape(str(folder))}.*?^Rss: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return [(range(int(start, 16), int(end, 16)), access, int(kib)) for start, end, access, kib in found]


@pytest.mark.parametrize("write", [safetensors.torch.save, lambda tree: saved(torch.save, tree)])
def test_a_checkpoint_is_released_as_it_is_copied(job, monkeypatch, write):
    monkeypatch.setattr(mapped, "COPY_STEP_BYTES", 3 * 2**20)
    weights, model, seen = nn.Linear(2048, 3000).state_dict(), nn.Linear(2048, 3000), []
    release = mapped.release
    monkeypatch.setattr(mapped, "release", lambda it: (seen.extend(mappings(job.host.blobs)), release(it)))
    load_checkpoint(job, model, Shards(**job.host.add(write(weights))), None)
    assert all(torch.equal(it, weights[name]) for name, it in model.state_dict().items())
    assert {access for _, access, _ in seen} == {"r--p"}  # which the memory limit does not count
    assert max(kib for *_, kib in seen) < 12 * 1024  # of 23 MiB
    gc.collect()
    assert mappings(job.host.blobs) == []


def test_the_shards_of_a_vector_are_neither_copied_nor_kept_open(job):
    vector = {f"layer{index}.weight": torch.randn(70_000) for index in range(20)}
    shards = Shards.model_validate({"shards": [job.host.add_tensors({name: it}) for name, it in vector.items()]})
    descriptors = list(Path("/proc/self/fd").iterdir())
    read = read_vector(job, shards, "vector")
    assert len(list(Path("/proc/self/fd").iterdir())) <= len(descriptors)
    ranges = [addresses for addresses, *_ in mappings(job.host.blobs)]
    assert all(any(it.data_ptr() in addresses for addresses in ranges) for it in read.values())
    assert list(read) == list(vector)
    assert all(torch.equal(read[name], it) for name, it in vector.items())
    del read
    assert mappings(job.host.blobs) == []
