import pytest
import torch
import torch.nn.functional as F

from gradserve_curvature import DataError
from tests.curvature.oracle import assert_close, flat, plain_gradient, randn, split
from tests.sandbox.small_jobs import SmallJobs


@pytest.fixture
def jobs(tmp_path):
    return SmallJobs(tmp_path)


def test_by_parameters_and_input_over_ragged_batches(jobs):
    model, x, y = jobs.model.double(), randn(6, 4).requires_grad_(), torch.tensor([0, 2, 1, 1, 2, 0])
    args = {"weight": [0.1, 2.0, 3.0], "ignore_index": 1}
    fields = {"loss": "cross_entropy", "loss_args": args, "wrt": "both", "params": ["fc.*"], "dtype": "float64"}
    outcome = jobs.run("grad", *split([2, 2, 1, 1], x, y), **fields)
    loss = F.cross_entropy(model(x), y, torch.tensor(args["weight"], dtype=torch.float64), ignore_index=1)
    weight, bias, by_input = torch.autograd.grad(loss, [model.fc.weight, model.fc.bias, x])
    assert_close(outcome.tensors, {"grad": {"fc.weight": weight, "fc.bias": bias}, "input_grad": by_input})
    assert outcome.values == {
        "reports": {},
        "loss": pytest.approx(loss.item()),
        "loss_weight": pytest.approx(6.2),
        "parameters": ["fc.weight", "fc.bias"],
    }
    assert jobs.host.steps == [(done, 4, "batches") for done in (1, 2, 3, 4)]


def test_two_inline_rows_of_tokens_are_two_texts(jobs):
    jobs.spec = {"format": "layers", "layers": [{"type": "Embedding", "args": [5, 5]}]}
    jobs.spec["checkpoint"] = jobs.file({"0.weight": torch.randn(5, 5)})
    texts = [[0, 1, 2], [3, 4, 0]]
    causal = jobs.run("grad", {"inline": texts}, loss="causal_lm").values
    shifted = {"input": [text[:-1] for text in texts], "target": [text[1:] for text in texts]}
    plain = jobs.run("grad", {"inline": shifted}, loss="cross_entropy", loss_args={"class_axis": -1}).values
    assert (causal["loss"], causal["loss_weight"]) == (pytest.approx(plain["loss"]), 4)
    assert jobs.run("grad", {"inline": [texts, texts]}, loss="causal_lm").values["loss"] == causal["loss"]


def test_train_mode_returns_the_buffers_of_a_training_loop(jobs):
    model, batches = jobs.model.train(), split([4, 2], torch.randn(6, 4), torch.randn(6, 3))
    outcome = jobs.run("grad", *batches, loss="mse", mode="train")
    expected = plain_gradient(model, lambda: sum(F.mse_loss(model(x), y) * len(x) / 6 for x, y in batches))
    assert_close(flat(outcome.tensors["grad"]), expected, 1e-5)
    assert_close(outcome.tensors["buffers"], dict(model.named_buffers()), 1e-6)


def test_the_users_loss_and_objective(jobs):
    model, x, y = jobs.model, torch.randn(5, 4), torch.randn(5, 3)
    outcome = jobs.run("grad", *split([3, 2], x, y), loss={"source": jobs.source, "name": "quartic"})
    assert_close(flat(outcome.tensors["grad"]), plain_gradient(model, lambda: jobs.code["quartic"](model(x), y)), 1e-5)
    batches = [{"a": a, "b": b} for a, b in split([3, 2], x, y)]
    outcome = jobs.run("grad", *batches, objective={"source": jobs.source, "name": "penalised"})
    expected = plain_gradient(model, lambda: jobs.code["penalised"](model, {"a": x, "b": y}))
    assert_close(flat(outcome.tensors["grad"]), expected, 1e-5)


def test_integer_inputs_have_no_gradient(jobs, tmp_path):
    with pytest.raises(DataError, match="integers have no derivative"):
        jobs.run("grad", torch.ones(2, 4, dtype=torch.int64), loss="sum", wrt="input")
    (tmp_path / "pair").mkdir()
    batch = [(torch.randn(2, 4), torch.randn(2, 4), torch.arange(2))]
    outcome = SmallJobs(tmp_path / "pair", "Pair").run("grad", batch, batch, loss="sum", wrt="input")
    assert [getattr(it, "shape", None) for it in outcome.tensors["input_grad"]] == [(4, 4), (4, 4), None]
