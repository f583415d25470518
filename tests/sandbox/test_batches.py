"""Batches as people save them, and as they get them wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gradserve_curvature import DataError
from tests.curvature.oracle import assert_close, flat, plain_gradient
from tests.sandbox.small_jobs import SmallJobs
from tests.sandbox.test_tensor_files import saved

X, Y = torch.tensor([[1.0, 0, 2, -1], [0, 3, 1, 1]]), torch.tensor([2, 0])

SAVED = {
    "x and y": saved(np.savez, x=X.double().numpy(), y=Y.int().numpy()),
    "capitals": saved(np.savez, Images=X.numpy(), TARGETS=Y.byte().numpy()),
    "unnamed": saved(np.savez, np.asfortranarray(X.numpy()), Y.numpy().astype(">i2")),
    "inputs and labels": saved(torch.save, {"inputs": X, "labels": Y}),
    "tuple": saved(torch.save, (X, Y)),
    "list": [X, Y],
    "by keyword": {"features": X, "labels": Y},
    "nested": {"input": {"features": X}, "target": Y},
    "inline": {"inline": {"input": X.tolist(), "target": Y.tolist()}},
    "whole numbers": {"inline": {"input": X.long().tolist(), "target": Y.tolist()}},
    "inline pair": {"inline": [X.long().tolist(), Y.tolist()]},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAVED)
def test_each_has_one_reading(tmp_path, name):
    jobs = SmallJobs(tmp_path)
    grad = jobs.run("grad", SAVED[name], loss="cross_entropy").tensors["grad"]
    assert_close(flat(grad), plain_gradient(jobs.model, lambda: F.cross_entropy(jobs.model(X), Y)), 1e-6)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ((X[:, :3], Y), r"shape \(2, 3\).*first: Linear\(in_features=4"),
        ((X.byte(), Y), "uint8"),
        (X, "needs a target"),
        ({"input": "cat.png", "target": Y}, "no tensor"),
        ({"input": X, "answer": Y}, "needs a target.*'answer'"),
        ({"pixels": X, "target": Y}, "takes 'features'.*'pixels'"),
        ({"x": X, "images": X, "y": Y}, "could be the input"),
        ((X, Y, Y), "tuple of length 3"),
        (((X, X), Y), "2 by position"),
        ((X, Y + 1), "label 3.*3 classes"),
        ((X, Y - 1), "label -1"),
        ((X, Y[:1]), r"shape \(2,\).*\(1,\)"),
        ((X, Y[:, None]), r"shape \(2,\).*\(2, 1\)"),
        ((X, Y.float()), "must be integers"),
        ({"input": X, "target": Y, "batch_weight": -1}, "batch_weight"),
    ],
)
@pytest.mark.filterwarnings("ignore:Ignored")
def test_a_wrong_batch_is_named_with_what_was_expected(tmp_path, batch, words):
    with pytest.raises(DataError, match=f"Batch 1: .*{words}") as caught:
        SmallJobs(tmp_path).run("grad", (X, Y), batch, loss="cross_entropy")
    assert (caught.value.code, caught.value.details["batch"]) == ("invalid_data", 1)


@pytest.mark.parametrize("loss", ["mse", "l1", "bce_with_logits", "vjp"])
def test_a_target_is_never_broadcast(tmp_path, loss):
    with pytest.raises(DataError, match=r"\(2,\).*\(2, 1\)"):
        SmallJobs(tmp_path, outputs=1).run("grad", (X, Y.float()), loss=loss)


def test_a_fault_deeper_in_the_model_is_the_models(tmp_path):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        SmallJobs(tmp_path, "Faulty").run("grad", X, loss="sum")


def test_an_alias_that_forward_names_is_an_input(tmp_path):
    jobs, x = SmallJobs(tmp_path, "Pair"), X.clone().requires_grad_()
    outcome = jobs.run("grad", {"x": X, "y": X + 1, "steps": Y, "target": Y}, loss="cross_entropy", wrt="input")
    (expected,) = torch.autograd.grad(F.cross_entropy(jobs.model(x, X + 1, Y), Y), x)
    assert list(outcome.tensors["input_grad"]) == ["x", "y"]
    assert_close(outcome.tensors["input_grad"]["x"], expected, 1e-6)
