"""Tensors in scratch files, and writing them in pieces."""

import io

import pytest
import torch

from gradserve_common.wire import tensors
from gradserve_worker.sandbox.loading.files import mapped
from gradserve_worker.sandbox.passes.shelf import ScratchShelf


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (300, 200), (1, 2, 40_000)])
def test_a_kept_tensor_is_written_as_it_was_given(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(mapped, "COPY_STEP_BYTES", 4096)
    given = torch.randn(shape[::-1], dtype=torch.float64).permute(tuple(reversed(range(len(shape)))))
    file = io.BytesIO()
    tensors.write([ScratchShelf(tmp_path).keep(given), given], file, cut=mapped.released_in_steps)
    assert all(written.equal(given) for written in tensors.decode(bytearray(file.getvalue())))
    assert not list(tmp_path.iterdir())
