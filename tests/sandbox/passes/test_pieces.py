"""Jobs that come again with `pieces`."""

import asyncio
import io
import json

import pytest
import torch
import torch.nn.functional as F

from gradserve_common.protocol.errors import ErrorInfo, JobFailure
from gradserve_common.protocol.registry import KINDS
from gradserve_worker.messages import Done, Run
from gradserve_worker.sandbox.jobs import invertible
from gradserve_worker.sandbox.process.computing import run_job
from gradserve_worker.supervisor.attempt.reruns import run_with_reruns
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


def test_a_split_job_has_the_whole_answer(jobs):
    batches = [batch(9), batch(1), batch(4)]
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
    outcome = invertible.run(job)
    x = torch.cat(inputs).requires_grad_()
    torch.testing.assert_close(outcome.tensors["output"], model(x))
    torch.testing.assert_close(outcome.tensors["input_grad"], torch.autograd.grad(model(x).sum(), x)[0])


def test_whole_numbers_inline_still_become_floats(jobs):
    sent = {"inline": {"input": [[1, 2, 3, 4], [0, 1, 0, 2]], "target": [0, 2]}}
    split = jobs.run("grad", sent, loss="cross_entropy", pieces=2)
    torch.testing.assert_close(split.tensors, jobs.run("grad", sent, loss="cross_entropy").tensors)


def starved_until(jobs, fits, kind, size, **fields):
    """The supervisor's schedule over real runs, of which those run out of memory whose manner does not fit."""
    request = json.dumps({"kind": kind, "model": jobs.spec, "data": [jobs.file(batch(size))], **fields})
    tried = []

    async def run(manner):
        tried.append((manner.pieces, manner.keep_graphs))
        schedule = {name: getattr(manner, name) for name in ("pieces", "failed_pieces", "keep_graphs")}
        message = Run(request=request, blobs=[], memory_mib=10_000, **schedule)
        try:
            run_job(request, torch.device("cpu"), jobs.host, io.BytesIO(), message)
        except JobFailure as failure:
            return Done(error=failure.info())
        return Done() if fits(manner) else Done(error=ErrorInfo(code="out_of_memory", message="It did not fit."))

    return asyncio.run(run_with_reruns(run, KINDS[kind], lambda: False, lambda: False)), tried


@pytest.mark.parametrize(
    ("kind", "size", "fields", "pieces", "reason"),
    [
        ("grad", 8, {"mode": "train"}, [1, 2], "layer norm (BatchNorm1d) mixes samples in train mode"),
        ("grad", 1, {}, [1, 2], "even a single sample does not fit"),
        ("grad", 8, {}, [1, 2, 8, 32], "even a single sample does not fit"),
        ("trace", 2, {"max_products": 4}, [1, 1, 8, 32], "even a single sample does not fit"),
        ("probe", 8, {"taps": ["fc"]}, [1], "jobs of the kind probe are not split"),
    ],
)
def test_a_job_that_never_fits_says_why_pieces_did_not_help(jobs, kind, size, fields, pieces, reason):
    done, tried = starved_until(jobs, lambda _: False, kind, size, loss="cross_entropy", **fields)
    assert [count for count, _ in tried] == pieces
    assert done.error.details == {"unsplittable": reason}
    assert done.error.message == f"It did not fit. Smaller pieces are no way out: {reason}."


@pytest.mark.parametrize(
    ("enough", "expected", "words"),
    [(1, [(1, True), (1, False)], "without keeping"), (8, [(1, True), (1, False), (8, False)], "up to 8 pieces")],
)
def test_an_estimator_first_gives_up_its_graphs(jobs, enough, expected, words):
    def fits(manner):
        return not manner.keep_graphs and manner.pieces >= enough

    done, tried = starved_until(jobs, fits, "trace", 2, loss="cross_entropy", max_products=4)
    assert (tried, done.error) == (expected, None)
    assert [(words in text, code) for text, code in done.warnings.items()] == [(True, "ran_again")]


@pytest.mark.parametrize("size", [2, 3])
def test_an_estimator_splits_the_smallest_batches(jobs, size):
    data = batch(size)
    split = jobs.run("diagonal", data, loss="cross_entropy", pieces=8)
    torch.testing.assert_close(split.tensors, jobs.run("diagonal", data, loss="cross_entropy").tensors)
