"""Batches as people save them, and as they get them wrong."""

import pickle
from collections import UserDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from gradserve_common.protocol.errors import JobFailure
from gradserve_curvature import DataError
from tests.curvature.oracle import assert_close, flat, plain_gradient
from tests.sandbox.loading.test_tensor_files import saved
from tests.sandbox.small_jobs import SOURCE, SmallJobs

X, Y = torch.tensor([[1.0, 0, 2, -1], [0, 3, 1, 1]]), torch.tensor([2, 0])


class Encoding(UserDict):
    """Pickled as a tokenizer's output is."""

    def __getstate__(self):
        return {"data": self.data, "encodings": None}


SAVED = {
    "half precision": saved(torch.save, {"X": X.half(), "Y": Y.short()}),
    "bfloat16": saved(torch.save, [X.bfloat16(), Y]),
    "unsigned": saved(np.savez_compressed, x=X.numpy(), y=Y.numpy().astype("u8")),
    "one-hot": saved(np.savez, x=X.numpy(), y=np.eye(3)[Y]),
    "one-hot integers": saved(np.savez, x=X.numpy(), y=np.eye(3, dtype=bool)[Y]),
    "a column of labels": saved(np.savez, x=X.numpy(), y=Y[:, None].byte().numpy()),
    "whole floats": saved(np.savez, x=X.numpy(), y=Y.double().numpy()),
    "pickled arrays": pickle.dumps({"data": X.numpy(), "labels": Y.tolist()}),
    "pickled lists": pickle.dumps((X.tolist(), Y.tolist())),
    "keys of bytes": pickle.dumps({b"data": X.numpy(), b"labels": Y.tolist()}, protocol=0),
    "list of samples": saved(torch.save, list(zip(X, Y.tolist(), strict=True))),
    "data set": saved(torch.save, TensorDataset(X, Y)),
    "part of a data set": saved(torch.save, Subset(TensorDataset(torch.cat([-X, X]), Y.repeat(2)), range(2, 4))),
    "encoding": saved(torch.save, Encoding(features=X, labels=Y)),
    "encoding of lists": saved(torch.save, Encoding(features=X.tolist(), labels=Y.tolist())),
    "list of pairs": saved(torch.save, list(DataLoader(TensorDataset(X, Y)))),
    "list of mappings": saved(torch.save, [{"x": x[None], "y": y[None]} for x, y in zip(X, Y, strict=True)]),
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
        (saved(np.savez, x_train=X, y_train=Y, x_test=X, y_test=Y), "x_train"),
        ({"input": "cat.png", "target": Y}, "no tensor"),
        ({"input": X, "answer": Y}, "needs a target.*'answer'"),
        ({"pixels": X, "target": Y}, "takes 'features'.*'pixels'"),
        ({"x": X, "images": X, "y": Y}, "could be the input"),
        ((X, Y, Y), "tuple of length 3"),
        (((X, X), Y), "2 by position"),
        ((X, Y + 1), "label 3.*3 classes"),
        ((X, Y - 1), "label -1"),
        ((X, Y[:1]), r"shape \(2,\).*\(1,\)"),
        ((X, torch.ones(2, 3).long()), r"shape \(2,\).*\(2, 3\)"),
        ((X, Y + 0.5), "must be integers"),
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


def test_batches_in_one_file_are_counted_as_if_each_had_its_own(tmp_path):
    jobs, batches = SmallJobs(tmp_path), [(X, Y), (X[:1] + 1, Y[:1]), (-X, Y)]
    together = jobs.run("grad", saved(torch.save, batches), (X, Y), loss="cross_entropy")
    assert jobs.host.steps == [(done, 4, "batches") for done in (1, 2, 3, 4)]
    apart = jobs.run("grad", *batches, (X, Y), loss="cross_entropy")
    torch.testing.assert_close(together.tensors, apart.tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ((X, Y, Y), "one batch or several"),
        ([(X[0], 1), (X[0, :2], 0)], "samples that cannot be stacked"),
        (DataLoader(TensorDataset(X, Y)), r"pickled torch\.utils\.data\.dataloader\.DataLoader"),
        ({"x": np.array([[1], [1, 2]], dtype=object), "y": Y}, "array of dtype object"),
        ({"features": [[1.0], [1.0, 2.0]], "labels": [0, 1]}, "different lengths in its 'features'"),
    ],
)
def test_a_saved_object_with_no_one_reading_is_refused(tmp_path, content, words):
    jobs = SmallJobs(tmp_path)
    with pytest.raises(JobFailure, match=f"Batch 0 .*{words}"):
        jobs.run("grad", saved(torch.save, content), loss={"source": jobs.source, "name": "quartic"})


def test_a_fault_deeper_in_the_model_is_the_models(tmp_path):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        SmallJobs(tmp_path, "Faulty").run("grad", X, loss="sum")


@pytest.mark.parametrize("wrapped", ["DataParallel(net)", "compile(DataParallel(compile(net)))"])
@pytest.mark.filterwarnings("error:Ignored")
def test_aliases_see_through_wrappers(tmp_path, wrapped):
    jobs = SmallJobs(tmp_path, "Pair")
    wrapping = "from torch.nn import DataParallel\ncompile = lambda it: torch.compile(it, backend='eager')\n"
    jobs.spec |= {"source": jobs.host.add(f"{SOURCE}{wrapping}net = Pair()\nnet = {wrapped}"), "factory": "net"}
    outcome = jobs.run("grad", {"x": X, "y": X + 1, "steps": Y, "target": Y}, loss="cross_entropy")
    assert outcome.values["loss"] == pytest.approx(F.cross_entropy(jobs.model(X, X + 1, Y), Y).item())


def test_an_alias_that_forward_names_is_an_input(tmp_path):
    jobs, x = SmallJobs(tmp_path, "Pair"), X.clone().requires_grad_()
    outcome = jobs.run("grad", {"x": X, "y": X + 1, "steps": Y, "target": Y}, loss="cross_entropy", wrt="input")
    (expected,) = torch.autograd.grad(F.cross_entropy(jobs.model(x, X + 1, Y), Y), x)
    assert list(outcome.tensors["input_grad"]) == ["x", "y"]
    assert_close(outcome.tensors["input_grad"]["x"], expected, 1e-6)
