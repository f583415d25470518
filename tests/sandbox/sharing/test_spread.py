"""Several jobs give what one would."""

import asyncio
import time

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradserve
from tests.sandbox.sharing.jobs import SIZES, SPREAD, assert_same_answer, batches, network


def assert_same(ours, theirs):
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-12)
    assert (type(ours), ours.loss_weight, ours.warnings) == (type(theirs), theirs.loss_weight, theirs.warnings)
    assert ours.record.tensors == theirs.record.tensors
    torch.testing.assert_close(ours.tensors, theirs.tensors, rtol=1e-10, atol=1e-12)


@pytest.mark.filterwarnings("ignore::gradserve.JobWarning")
@pytest.mark.parametrize("name", SPREAD)
def test_the_answer_is_that_of_one_job(client, name):
    assert_same_answer(client, name, spread=2)


def test_a_submitted_spread_needs_no_client_and_leaves_only_its_result(client):
    model, data = network(), batches()
    with gradserve.Client(client.url) as laptop:
        job_id = laptop.submit("grad", model, data, loss="cross_entropy", spread=3).id
    result = client.job(job_id).result(60)
    assert_same(result, client.grad(model, data, loss="cross_entropy"))
    shares = [client.job(share).record for share in result.jobs]
    assert [(share.parent, share.result_evicted) for share in shares] == [(job_id, True)] * 3


@settings(max_examples=12)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.integers(1, 7), st.integers(0, 2**12))
def test_the_gradient_is_that_of_one_batch_of_all_the_samples(client, sizes, spread, ignored):
    model, data = network(), batches(sizes)
    for index, (_, y) in enumerate(data[1:]):
        if ignored >> 2 * index & 3 == 0:
            y.fill_(-100)
    x, y = (torch.cat(parts) for parts in zip(*data, strict=True))
    loss = F.cross_entropy(model(x.requires_grad_()), y)
    *grad, input_grad = torch.autograd.grad(loss, [*model.parameters(), x])
    result = client.grad(model, iter(data), loss="cross_entropy", wrt="both", spread=spread)
    assert result.loss == pytest.approx(loss.item())
    torch.testing.assert_close([*result.grad.values(), result.input_grad], [*grad, input_grad])


@pytest.mark.parametrize("fields", [{}, {"per_sample": True, "wrt": "both"}, {"first_batch": 7, "seed": 3}])
def test_each_batch_keeps_its_dropout_mask(client, fields):
    model, data = network(nn.Dropout()), client.upload(batches())
    result = client.grad(model, data, loss="cross_entropy", spread=3, **fields)
    assert_same(result, client.grad(model, data, loss="cross_entropy", **fields | {"seed": result.record.seed}))
    assert len(set(result.jobs)) == 3


@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss(reduction="sum")], ids=["mean", "sum"])
@pytest.mark.parametrize("form", ["mapping", "list", "flat", "uploaded"])
@pytest.mark.parametrize("stack", [(), (sum(SIZES),)], ids=["one", "stacked"])
def test_damped_products_by_parameters_and_input(client, loss, form, stack):
    model, data = network(), batches()
    named = {name: torch.randn(*stack, *it.shape, dtype=it.dtype) for name, it in model.named_parameters()}
    vector = {
        "mapping": lambda: dict(reversed(named.items())),
        "list": lambda: list(named.values()),
        "flat": lambda: torch.cat([it.reshape(*stack, -1) for it in named.values()], -1),
        "uploaded": lambda: client.upload(named),
    }[form]()
    fields = {"loss": loss, "vector": vector, "wrt": "both", "damping": 0.5}
    if form != "list":
        fields["input_vector"] = torch.randn(*stack, sum(SIZES), 3, dtype=torch.float64)
    assert_same(client.hvp(model, data, spread=3, **fields), client.hvp(model, data, **fields))


def test_the_async_client_spreads_too(client):
    model, data = network(), batches()

    async def spread():
        async with gradserve.AsyncClient(client.url) as asynchronous:
            return await asynchronous.grad(model, data, loss="cross_entropy", spread=2)

    assert_same(asyncio.run(spread()), client.grad(model, data, loss="cross_entropy"))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3, dtype=torch.float64)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("unset", torch.tensor(float("nan")))

    def forward(self, x):
        self.calls += len(x) > 4
        return super().forward(x)


def test_a_gradient_that_changes_buffers_is_refused(client):
    for model, name in ((network(nn.BatchNorm1d(4)), "1.running_mean"), (Counting(), "calls")):
        with pytest.raises(gradserve.InvalidModel, match=f"changes buffers, such as {name}"):
            client.grad(model, batches([2, 2, 5]), loss="cross_entropy", spread=2)
    assert client.grad(Counting(), batches([2, 2, 2]), loss="cross_entropy", spread=2).buffers["calls"] == 0
    assert client.grad(network(nn.BatchNorm1d(4)), batches(), loss="cross_entropy", spread=2, mode="eval").grad


class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(60 * (len(x) == 2))
        return super().forward(x)


def test_one_failure_cancels_the_rest(client):
    data = batches([1, 3, 2, 2])
    data[1][1][0] = 9
    with pytest.raises(gradserve.InvalidData, match="Among all the batches, it is 1") as caught:
        client.grad(Slow(3, 3).double(), data, loss="cross_entropy", spread=4, tags="one-fails")
    assert caught.value.details["batch"] == 1
    assert [it.status for it in client.jobs(tag="one-fails")] == [
        "canceled",
        "canceled",
        "failed",
        "succeeded",
        "failed",
    ]


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        ("eigen", {"spread": 2}, "spread"),
        ("grad", {"spread": 0}, "spread: .*greater than 0"),
        ("grad", {"spread": 2, "devices": 2}, "not both"),
        ("attribution", {"spread": 2, "refine": 1, "queries": batches([1])}, "Use devices"),
        ("hvp", {"spread": 2, "wrt": "input", "input_vector": torch.ones(16, 3)}, "input_vector has shape"),
    ],
)
def test_what_cannot_be_spread_is_named(client, kind, fields, words):
    with pytest.raises(gradserve.GradserveError, match=words):
        client.run(kind, network(), batches(), loss="cross_entropy", **fields)
