"""What a batch is: the SDK, the library, files and inline JSON agree."""

import asyncio

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import gradserve
from gradserve_common.batches.reading import UnclearData, Use, batches_in
from gradserve_curvature import DataError, DataLoss, DataOutput, forward, gradient, per_sample_gradient
from tests.sandbox.small_jobs import SmallJobs

generator = torch.Generator().manual_seed(0)
A, B, C = torch.randn(3, 6, 4, generator=generator)
Y = torch.randint(3, (6,), generator=generator)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Linear(4, 3)


def triplet(model, batch):
    return F.triplet_margin_loss(*map(model, batch))


def outputs(model, data):
    found = []
    forward(DataOutput(model, data), lambda result: found.append(result.output))
    return torch.cat(found)


def on_file(tmp_path, content):
    torch.save(content, tmp_path / "data.pt")
    return tmp_path / "data.pt"


@pytest.fixture(params=["sdk", "upload", "file", "library"])
def ways(request, client, tmp_path):
    """The output, and the value of an objective, with the data given in each way."""
    if request.param == "library":
        return outputs, lambda model, data, **loss: gradient(DataLoss(model, data, **loss)).loss
    give = {"sdk": lambda data: data, "upload": client.upload, "file": lambda data: on_file(tmp_path, data)}[
        request.param
    ]
    return (
        lambda model, data: client.forward(model, give(data)).output,
        lambda model, data, **loss: client.grad(model, give(data), **loss).loss,
    )


def test_what_has_one_reading_is_read_so_everywhere(ways, model):
    output_of, loss_of = ways
    for data, inputs in [
        ([A, B, C], [A, B, C]),
        ((A, B, C), [A, B, C]),
        ([(A,), (B,)], [A, B]),
        ((A, Y), [A]),
        ([(A, B)], [A]),
    ]:
        torch.testing.assert_close(output_of(model, data), model(torch.cat(inputs)))
    assert loss_of(model, [(A, B, C)], objective=triplet) == pytest.approx(triplet(model, (A, B, C)).item())
    assert loss_of(model, [(A, B, C), (A, B, C)], objective=triplet) == pytest.approx(triplet(model, (A, B, C)).item())
    assert loss_of(nn.Sequential(nn.PReLU()), [A, B], loss="mse") == pytest.approx(F.mse_loss(nn.PReLU()(A), B).item())


def test_what_has_two_is_refused_with_both_spellings(ways, model):
    output_of, loss_of = ways
    for ask, spellings in [
        (lambda: output_of(model, [A, B]), ["[(a,), (b,)]", "[(a, b)]"]),
        (lambda: output_of(model, (A, B[:2])), ["[(a,), (b,)]"]),
        (lambda: loss_of(model, ({"input": A}, {"input": B}), loss="sum"), ["[(a,), (b,)]"]),
        (lambda: loss_of(model, (A, B, C), objective=triplet), ["[(a, b, c)]", "iter([a, b, c])"]),
        (lambda: loss_of(model, [A, B, C], objective=triplet), ["[(a, b, c)]"]),
    ]:
        with pytest.raises((gradserve.GradserveError, DataError)) as refusal:
            ask()
        assert all(it in f"{refusal.value} {getattr(refusal.value, 'hint', '')}" for it in spellings)


def test_a_model_that_takes_no_target_does_not_drop_a_second_batch(client):
    class Energy(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    with pytest.raises(gradserve.InvalidData, match="shaped like the first"):
        client.grad(Energy(4, 3), [A, B], loss="model")


def test_inline_json(tmp_path):
    jobs = SmallJobs(tmp_path, outputs=4)
    pair = jobs.run("grad", {"inline": [A.tolist(), B.tolist()]}, loss="mse")
    assert pair.values["loss"] == pytest.approx(F.mse_loss(jobs.model(A), B).item())
    for content, inputs in [(A[:2].tolist(), A[:2]), ([{"input": it.tolist()} for it in (A, B)], torch.cat([A, B]))]:
        torch.testing.assert_close(jobs.run("forward", {"inline": content}).tensors["output"], jobs.model(inputs))


TREES = st.recursive(
    st.sampled_from([np.zeros((2, 3)), np.zeros((5, 3)), np.zeros(2, int)]),
    lambda inner: st.lists(inner, min_size=1, max_size=4).flatmap(lambda items: st.sampled_from([items, tuple(items)])),
    max_leaves=6,
)


@given(TREES, st.sampled_from(Use))
def test_data_is_its_own_batch_or_all_its_items_and_a_list_of_it_is_always_one(data, use):
    assert [id(it) for it in batches_in([data], use)] == [id(data)]
    try:
        found = [id(it) for it in batches_in(data, use)]
    except UnclearData:
        assert isinstance(data, tuple | list)
    else:
        assert found in ([id(data)], [id(it) for it in data])


def test_a_batch_keeps_requires_grad(ways, model):
    def slope(model, x):
        return torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0].square().mean()

    x = A.clone().requires_grad_()
    assert ways[1](model, x, objective=slope) == pytest.approx(slope(model, x).item())
    assert x.grad is None


def test_features_with_a_graph_may_still_be_changed_in_place(client, model):
    net, features = nn.Sequential(nn.ReLU(inplace=True), model), A.clone().requires_grad_() * 2
    torch.testing.assert_close(client.forward(net, features).output, model(features.relu()))


@pytest.mark.parametrize("subset", [None, [5, 0, 3]])
def test_rows_are_in_the_data_sets_order(client, model, subset):
    shuffling = {"shuffle": True} if subset is None else {"sampler": SubsetRandomSampler(subset)}
    loader, rows = DataLoader(TensorDataset(A, Y), 2, **shuffling), sorted(subset or range(6))
    plain = [(A[rows], Y[rows])]
    torch.testing.assert_close(client.forward(model, loader).output, model(A[rows]))
    torch.testing.assert_close(outputs(model, loader), model(A[rows]))
    for fields, name in [({"per_sample": True}, "grad"), ({"wrt": "input", "spread": 2}, "input_grad")]:
        found, expected = (client.grad(model, data, loss="cross_entropy", **fields) for data in (loader, plain))
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))
    found, expected = (per_sample_gradient(DataLoss(model, data, "cross_entropy")) for data in (loader, plain))
    torch.testing.assert_close(found.params, expected.params)
    assert isinstance(loader.batch_sampler.sampler, torch.utils.data.RandomSampler | SubsetRandomSampler)


def test_an_order_that_cannot_be_undone_is_refused_only_where_it_matters(client, model):
    drawing = DataLoader(TensorDataset(A, Y), 2, sampler=WeightedRandomSampler([1.0] * 6, 6))
    for data in (drawing, client.upload(DataLoader(TensorDataset(A, Y), 2, shuffle=True))[:2]):
        with pytest.raises(gradserve.RequestError, match="shuffle=False"):
            client.forward(model, data)
        assert client.grad(model, data, loss="cross_entropy").loss > 0


class DataFrame:
    columns = ("x", "y")

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize(
    ("kind", "data", "fields", "words"),
    [
        ("influence", (A, Y), {"loss": "cross_entropy", "query": [(A, Y), (B, Y)]}, "query: this is several batches"),
        (
            "influence",
            (A, Y),
            {"loss": "cross_entropy", "query": DataLoader(TensorDataset(A, Y), 3)},
            "several batches",
        ),
        ("forward", DataFrame(), {}, "DataFrame"),
        ("forward", A, {"params": ["weight"]}, "params: it would be ignored"),
        ("jacobian", A, {"params": ["weight"]}, "params: it would be ignored"),
        ("jvp", A, {"params": ["weight"], "input_vector": A}, "params: it would be ignored"),
        ("grad", A, {"loss": gradserve.Source("loss.py", "f", kwargs={"p": 2})}, "would be ignored"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(client, model, kind, data, fields, words):
    with pytest.raises(gradserve.RequestError, match=words):
        client.run(kind, model, data, **fields)


def test_spread_weighs_a_loss_of_ones_own_as_one_job_does(client, model):
    labels = torch.tensor([0, 0, 2, 2, 1, 2])
    weights, data = torch.tensor([0.1, 1.0, 5.0]), list(zip(A.split(2), labels.split(2), strict=True))
    for loss in (
        lambda o, t: F.cross_entropy(o, t, weight=weights),
        lambda o, t: F.cross_entropy(o, t, reduction="sum"),
    ):
        (expected,) = torch.autograd.grad(loss(model(A), labels), model.weight)
        torch.testing.assert_close(client.grad(model, data, loss=loss, spread=3).grad["weight"], expected)


def test_an_output_may_hold_minus_infinity_and_no_other(client):
    class Masked(nn.Linear):
        def forward(self, x, fill):
            return super().forward(x).masked_fill(torch.tensor([False, False, True]), fill)

    assert client.forward(Masked(4, 3), {"x": A, "fill": -torch.inf}).output[:, 2].isneginf().all()
    with pytest.raises(gradserve.NonFinite):
        client.forward(Masked(4, 3), {"x": A, "fill": torch.inf})


@pytest.mark.parametrize("width", [3, 40_000])  # a large tensor is read again when it is sent
def test_an_async_call_has_the_weights_and_the_batch_of_when_it_was_made(client, width):
    model, x = nn.Linear(4, width), A.clone()

    async def losses():
        async with gradserve.AsyncClient(client.url) as awaited:
            expected, calls = [], []
            for spread in (None, 2, None):
                expected.append(F.cross_entropy(model(x), Y).item())
                calls.append(awaited.grad(model, [(x, Y), (x, Y)], loss="cross_entropy", spread=spread))
                model.weight.data *= 2
                x.neg_()
            *results, refusal = await asyncio.gather(*calls, awaited.grad(3, x), return_exceptions=True)
            assert isinstance(refusal, gradserve.RequestError)
            assert [it.loss for it in results] == pytest.approx(expected, rel=1e-5)

    asyncio.run(losses())
