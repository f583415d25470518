import argparse
import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.files import Tensors
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.files.reading import read_tensors
from gradserve_worker.sandbox.loading.files.sniffing import exported_model
from tests import torchscript
from tests.folder_host import FolderHost

X = torch.arange(6.0).view(2, 3)


def saved(save, *args, **kwargs):
    buffer = io.BytesIO()
    save(*args, buffer, **kwargs) if save is torch.save else save(buffer, *args, **kwargs)
    return buffer.getvalue()


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(content):
    buffer, member = io.BytesIO(), tarfile.TarInfo("run/batch")
    member.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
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
    "pickled arrays": pickle.dumps({"x": np.asfortranarray(X.numpy())}, protocol=5),
    "pickled tensors": pickle.dumps({"x": X.clone().requires_grad_()}, protocol=2),
    "gzip": gzip.compress(saved(torch.save, {"x": X})),
    "bzip2": bz2.compress(pickle.dumps({"x": X.numpy()})),
    "xz": lzma.compress(safetensors.torch.save({"x": X})),
    "tar": tarred(saved(np.savez, x=X.numpy())),
    "zip from macOS": zipped({"run/": "", "run/a.pt": saved(torch.save, {"x": X}), "__MACOSX/run/._a.pt": "fork"}),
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


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_large_torch_file_reads_the_same_when_zipped_again(read, compression):
    large = torch.randn(300, 300, dtype=torch.float64)
    tree = {"all": large, "view": large[5:, 7:].T, "half": X.bfloat16(), "none": X[:0], "sparse": X.to_sparse()}
    content = saved(torch.save, tree)
    if compression is not None:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            content = zipped({name: archive.read(name) for name in archive.namelist()}, compression)
    read(content)["all"].zero_()  # which must not reach the file
    torch.testing.assert_close(read(content), tree, rtol=0, atol=0)


def test_one_array(read):
    assert torch.equal(read(saved(np.save, X.numpy().astype(">f2"))), X.half())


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
        ("<html>".encode("utf-16"), "HTML"),
        (b"a,b\n1,2", "CSV"),
        ("a;b\r\n1,5;2".encode("utf-16"), "CSV"),
        (b"1.0e+00 2.0e+00\n", "table as text"),
        (b'\xef\xbb\xbf{"x": [1]}', "JSON"),
        (b"# A net, small.\nimport torch\n", "Python source"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"\x89PNG\r\n\x1a\n", "an image"),
        (b"\xff\xd8\xff\xe0", "an image"),
        (b"PAR1\x15\x04", "Parquet"),
        (gzip.compress(b"\0\0\x08\x01\0\0\0\x01\x07"), "MNIST"),
        (b"\x08\x08\x12\x07pytorch\x1a\x062.13.0", "ONNX"),
        (zipped({"a.pt": "", "b.pt": ""}), r"2 files \(a.pt, b.pt\)"),
        (zipped({}), "empty zip"),
        (b"\x01\x02\x03", "not a safetensors"),
        (pickle.dumps(X.numpy()) * 2, "several pickles"),
        (saved(np.save, {"x": X.numpy()}), "Python objects"),
        (saved(np.save, np.zeros(2, "f4,i4")), "has dtype"),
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
        read(torchscript.trace(torch.nn.Linear(3, 1), X).save_to_buffer())


def test_an_exported_program_is_refused(read):
    content = saved(lambda file: torch.export.save(torch.export.export(torch.nn.Tanh(), (X,)), file))
    with pytest.raises(JobFailure, match=r"torch\.export") as caught:
        read(content)
    assert "state_dict" in caught.value.hint


def test_no_file_of_tensors_is_taken_for_an_exported_model():
    assert [name for name, content in FORMATS.items() if exported_model(io.BytesIO(content))] == []


@pytest.mark.parametrize("write", [pickle.dumps, lambda tree: saved(torch.save, tree)])
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_pickle_calls_nothing(read, tmp_path, write, size):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    read(write({"x": torch.ones(size), "extra": Maker()}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_running_out_of_memory_is_not_the_files_fault(read, monkeypatch, error):
    def load(*args, **kwargs):
        raise error

    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(type(error)):
        read(FORMATS["torch"])
