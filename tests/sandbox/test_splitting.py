"""Jobs that come again with `pieces`."""

import pytest
import torch
import torch.nn.functional as F

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.sandbox.jobs import invertible
from tests.sandbox.small_jobs import SmallJobs

FLOW = """
from torch import nn
from gradserve_layers import AdditiveCoupling

def flow():
    return nn.Sequential(*(AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2)))
"""


@pytest.fixture
def jobs(tmp_path):
    return SmallJobs(tmp_path)


def batch(size):
    return torch.randn(size, 4), torch.randint(3, (size,))


def test_a_split_job_has_the_whole_answer_and_says_so(jobs):
    batches = [batch(9), batch(1), batch(4)]
    with pytest.warns(UserWarning, match="split into up to 8 pieces"):
        outcome = jobs.run("grad", *batches, loss="cross_entropy", wrt="both", pieces=8)
    x, y = (torch.cat(it) for it in zip(*batches, strict=True))
    loss = F.cross_entropy(jobs.model(x.requires_grad_()), y)
    expected = torch.autograd.grad(loss, [*jobs.model.parameters(), x])
    torch.testing.assert_close([*outcome.tensors["grad"].values(), outcome.tensors["input_grad"]], list(expected))
    assert (outcome.values["loss"], outcome.values["loss_weight"]) == pytest.approx((loss.item(), 14))
    assert jobs.host.steps == [(done, 3, "batches") for done in (1, 2, 3)]


def test_an_invertible_job_joins_the_outputs_of_its_pieces(jobs):
    host, code = jobs.host, {}
    exec(FLOW, code)
    model, inputs = code["flow"](), [torch.randn(7, 4), torch.randn(1, 4)]
    weights = host.add_tensors(model.state_dict())
    spec = {"format": "source", "source": host.add(FLOW), "factory": "flow", "checkpoint": weights}
    job = host.job(kind="invertible", model=spec, data=[host.add_tensors(it) for it in inputs], loss="sum", pieces=2)
    with pytest.warns(UserWarning, match="pieces"):
        outcome = invertible.run(job)
    x = torch.cat(inputs).requires_grad_()
    torch.testing.assert_close(outcome.tensors["output"], model(x))
    torch.testing.assert_close(outcome.tensors["input_grad"], torch.autograd.grad(model(x).sum(), x)[0])


def test_whole_numbers_inline_still_become_floats(jobs):
    sent = {"inline": {"input": [[1, 2, 3, 4], [0, 1, 0, 2]], "target": [0, 2]}}
    with pytest.warns(UserWarning, match="pieces"):
        split = jobs.run("grad", sent, loss="cross_entropy", pieces=2)
    torch.testing.assert_close(split.tensors, jobs.run("grad", sent, loss="cross_entropy").tensors)


@pytest.mark.parametrize(
    ("kind", "size", "fields", "reason"),
    [
        ("grad", 8, {"mode": "train", "pieces": 2}, "layer norm (BatchNorm1d) mixes samples in train mode"),
        ("grad", 1, {"pieces": 2}, "even a single sample does not fit"),
        ("grad", 8, {"pieces": 32}, "even a single sample does not fit"),
        ("probe", 8, {"taps": ["fc"], "pieces": 2}, "jobs of the kind probe are not split"),
        ("deq", 8, {"pieces": 2}, "jobs of the kind deq are not split"),
    ],
)
def test_a_refusal_gives_its_reason(jobs, kind, size, fields, reason):
    with pytest.raises(JobFailure) as raised:
        jobs.run(kind, batch(size), loss="cross_entropy", **fields)
    assert (raised.value.code, raised.value.details) == ("out_of_memory", {"unsplittable": reason})


@pytest.mark.parametrize("size", [2, 3])
def test_an_estimator_splits_the_smallest_batches(jobs, size):
    """Its first rerun cut nothing, so its second has still to try."""
    data = batch(size)
    with pytest.warns(UserWarning, match="split into up to 8 pieces"):
        split = jobs.run("diagonal", data, loss="cross_entropy", pieces=8)
    torch.testing.assert_close(split.tensors, jobs.run("diagonal", data, loss="cross_entropy").tensors)
    with pytest.raises(JobFailure, match="single sample"):
        jobs.run("diagonal", data, loss="cross_entropy", pieces=32)
