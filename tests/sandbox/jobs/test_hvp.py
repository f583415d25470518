import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gradserve_curvature import DataError
from tests.curvature.oracle import assert_close, dense_hessian, differenced_product, flat, randn, split
from tests.sandbox.loading.test_tensor_files import saved
from tests.sandbox.small_jobs import SmallJobs


@pytest.fixture
def jobs(tmp_path):
    return SmallJobs(tmp_path)


def test_a_vector_in_every_kind_of_file(jobs):
    model, x, y = jobs.model.double(), randn(5, 4), randn(5, 3)
    named = {name: torch.randn_like(it) for name, it in model.named_parameters()}
    expected = differenced_product(model, lambda: F.mse_loss(model(x), y), flat(named)) + 0.5 * flat(named)
    for file in (
        jobs.file(named),
        jobs.file(list(named.values())),
        jobs.file(flat(named)),
        jobs.file(saved(np.savez, flat(named).numpy())),
        jobs.file(saved(np.savez, *(it.numpy() for it in named.values()))),
        {"inline": flat(named).tolist()},
        {"inline": [it.tolist() for it in named.values()]},
        {"inline": {name: it.tolist() for name, it in named.items()}},
        {"shards": [jobs.file({name: it}) for name, it in reversed(named.items())]},
    ):
        outcome = jobs.run("hvp", *split([3, 2], x, y), loss="mse", vector=file, damping=0.5, dtype="float64")
        assert list(outcome.tensors) == ["hvp"]
        assert list(outcome.tensors["hvp"]) == outcome.values["parameters"] == list(named)
        assert_close(flat(outcome.tensors["hvp"]), expected, 1e-7)


def test_several_vectors_by_the_input(jobs):
    x, y, u = randn(5, 4).requires_grad_(), randn(5, 3), randn(2, 5, 4)
    dense = dense_hessian(F.mse_loss(jobs.model.double()(x), y), [x])
    outcome = jobs.run("hvp", *split([3, 2], x, y), loss="mse", wrt="input", input_vector=jobs.file(u), dtype="float64")
    assert_close(outcome.tensors, {"input_hvp": (u.flatten(1) @ dense).view_as(u)})


@pytest.mark.parametrize(
    ("field", "vector", "words"),
    [
        ("vector", {"fc.weight": torch.ones(3, 5)}, "lacks 'fc.bias'"),
        ("vector", {"fc.weight": torch.ones(3, 5), "fc.bias": torch.ones(3), "b": torch.ones(1)}, "has 'b'"),
        ("vector", [torch.ones(5, 3), torch.ones(3)], r"'fc.weight' has shape \(5, 3\), but \(3, 5\)"),
        ("vector", [torch.ones(2, 3, 5), torch.ones(3)], r"\(3,\), but \(2, 3\)"),
        ("vector", [torch.ones(3, 5)], "1 tensors for 2"),
        ("vector", torch.ones(17), r"\(18,\).*\(17,\)"),
        ("vector", torch.ones(0, 18), "empty"),
        ("input_vector", torch.ones(3, 4), r"\(3, 4\).*at least 4"),
        ("input_vector", torch.ones(5, 4), r"\(5, 4\).*\(4, 4\)"),
        ("input_vector", torch.ones(16), r"\(16,\)"),
    ],
)
def test_a_wrong_vector_is_told_what_was_expected(jobs, field, vector, words):
    with pytest.raises(DataError, match=words):
        jobs.run("hvp", randn(2, 4), randn(2, 4), loss="sum", wrt="both", params=["fc.*"], **{field: jobs.file(vector)})
