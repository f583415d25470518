import argparse
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.files import Tensors
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.tensor_files import read_tensors
from tests.folder_host import FolderHost

X = torch.arange(6.0).view(2, 3)


def saved(save, *args, **kwargs):
    buffer = io.BytesIO()
    save(*args, buffer, **kwargs) if save is torch.save else save(buffer, *args, **kwargs)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    host = FolderHost(tmp_path)

    def read(content):
        file = Tensors(**host.add(content)) if isinstance(content, bytes) else Tensors(inline=content)
        return read_tensors(Job(None, torch.device("cpu"), host), file, what="batch 2", code="invalid_data")

    return read


FORMATS = {
    "safetensors": safetensors.torch.save({"x": X}),
    "npz": saved(np.savez, x=X.numpy()),
    "compressed": saved(np.savez_compressed, x=X.numpy()),
    "fortran": saved(np.savez, x=np.asfortranarray(X.numpy())),
    "big-endian": saved(np.savez, x=X.numpy().astype(">f4")),
    "torch": saved(torch.save, {"x": torch.nn.Parameter(X)}),
    "old torch": saved(torch.save, {"x": X}, _use_new_zipfile_serialization=False),
    "protocol 4": saved(torch.save, {"x": X}, pickle_protocol=4),
    "arrays": saved(torch.save, {"x": X.numpy(), "step": np.int64(3), "args": argparse.Namespace(lr=1)}),
    "old arrays": saved(torch.save, {"x": X.numpy()}, _use_new_zipfile_serialization=False, pickle_protocol=5),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_whole_and_is_refused_when_cut_off(read, name):
    content = FORMATS[name]
    x = read(content)["x"]
    assert torch.equal(x, X)
    assert not x.requires_grad
    for size in (len(content) // 2, len(content) - 5):
        with pytest.raises(JobFailure, match=r"Batch 2 .*cut off"):
            read(content[:size])


def test_inline(read):
    tree = read({"input/0": [[0.1, 2]], "input/1": [True], "target": [1], "batch_weight": 2})
    assert tree["input"][0].tolist() == [[0.1, 2.0]]
    assert (tree["input"][1].dtype, tree["target"].dtype, tree["batch_weight"]) == (torch.bool, torch.int64, 2)
    assert [it.shape for it in read([[[1.0, 2.0]], [0]])] == [(1, 2), (1,)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"a,b\n1,2", "not a safetensors"),
        (pickle.dumps({"x": [1]}), "plain pickle"),
        (saved(np.savez, x=np.array([[1], [1, 2]], dtype=object)), "Python objects"),
        ({"input": [[1, 2], [3]]}, "rows of input differ"),
        ({"input": [1, None]}, "other than numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named_for_what_it_is(read, content, words):
    with pytest.raises(JobFailure, match=words) as caught:
        read(content)
    assert caught.value.code == "invalid_data"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused(read):
    with pytest.raises(JobFailure, match="TorchScript"):
        read(torch.jit.trace(torch.nn.Linear(3, 1), X).save_to_buffer())


def test_a_pickle_calls_nothing(read, tmp_path):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    read(saved(torch.save, {"x": X, "extra": Maker()}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_running_out_of_memory_is_not_the_files_fault(read, monkeypatch, error):
    def load(*args, **kwargs):
        raise error

    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(type(error)):
        read(FORMATS["torch"])
