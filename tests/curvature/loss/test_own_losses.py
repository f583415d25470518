"""A loss of the user's own over several batches: that of one batch of all the samples, by length, or refused."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gradserve_curvature import GGN, DataError, DataLoss, Hessian, gradient, per_sample_gradient
from tests.curvature.oracle import assert_close, dense_hessian, flat, mlp, plain_gradient, randn, random_vector, split

pytestmark = pytest.mark.filterwarnings("error")
SIZES = [4, 1, 6, 3]


def class_weights(like):
    return torch.tensor([0.1, 1.0, 5.0]).to(like)


def each(output, target):
    """Shaped (samples, positions), and zero at padding."""
    return F.cross_entropy(output.mT, target, reduction="none")


def tokens(output, target, **options):
    return F.cross_entropy(output.flatten(0, 1), target.flatten(), **options)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g


def padded(seed=0, count=14):
    """The first batch has no padding, and in the third every row has the same."""
    torch.manual_seed(seed)
    model, x, y = mlp(), randn(count, 5, 4), torch.randint(3, (count, 5))
    y[4:5, 3:], y[5:11, 1:], y[12:, 2:] = -100, -100, -100
    return model, x, y


COUNTED = {
    "padding": tokens,
    "class weights": lambda o, t: tokens(o, t, weight=class_weights(o)),
    "smoothing": lambda o, t: tokens(o, t, weight=class_weights(o), label_smoothing=0.1),
    "shifted": lambda o, t: tokens(o[:, 1:], t[:, :-1]),
    "scaled": lambda o, t: 0.5 * tokens(o, t) / 3 + 1,
    "by a mask": lambda o, t: each(o, t).sum() / (t >= 0).sum(),
    "by a clamped mask": lambda o, t: each(o, t).sum() / (t >= 0).sum().clamp(min=1),
    "divided first": lambda o, t: (each(o, t) / (t >= 0).sum()).sum(),
    "indexed": lambda o, t: each(o, t)[t >= 0].mean(),
    "two terms": lambda o, t: tokens(o, t) + 0.1 * o.logsumexp(-1)[t >= 0].square().mean(),
    "of each row's mean": lambda o, t: (each(o, t).sum(1) / (t >= 0).sum(1)).mean(),
    "in a loop": lambda o, t: sum(F.cross_entropy(a, b) for a, b in zip(o, t, strict=True)) / len(o),
    "over padding too": lambda o, t: each(o, t).mean(),
}
ONLY_BY_TRIAL = {
    "a sum": lambda o, t: tokens(o, t, reduction="sum"),
    "half a sum": lambda o, t: each(o, t).sum() / 2,
    "a mean made a sum": lambda o, t: each(o, t).mean() * len(o),
    "an opaque sum": lambda o, t: Opaque.apply(each(o, t).sum()),
    "an opaque mean": lambda o, t: Opaque.apply(each(o, t).mean()),
}
UNKNOWN = {
    "hidden": lambda o, t: Opaque.apply(tokens(o, t)),
    "normalised weights": lambda o, t: (each(o, t) * ((t >= 0) / (t >= 0).sum().double())).sum(),
    "two counts": lambda o, t: tokens(o, t) + o.square().mean(),
    "a mean and a sum": lambda o, t: tokens(o, t) + o.square().sum(),
}
COUPLED = {
    "contrastive": lambda o, t: F.cross_entropy(o @ t.T, torch.arange(len(o))),
    "contrastive sum": lambda o, t: F.cross_entropy(o @ t.T, torch.arange(len(o)), reduction="sum"),
    "pairs": lambda o, t: (o @ o.T - t @ t.T).square().mean(),
    "mined pairs": lambda o, t: (o @ o.T)[t @ t.T > 0].mean(),
    "pairs beside a mean": lambda o, t: F.mse_loss(o, t) + (o @ o.T).square().mean(),
    "hardest": lambda o, t: (o - t).square().sum(1).topk(2).values.mean(),
    "root": lambda o, t: F.mse_loss(o, t).sqrt(),
    "dice": lambda o, t: (o * t).sum() / (o.square().sum() + t.square().sum()),
}


class Scoring(nn.Module):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.score = net, loss

    def forward(self, x, labels):
        return self.score(self.net(x), labels)


def given_as(form, model, loss):
    if form == "model":
        return Scoring(model, loss), {"loss": "model"}
    return model, {"loss": loss} if form == "loss" else {"objective": lambda net, batch: loss(net(batch[0]), batch[1])}


def assert_gives(reference, model, data, **options):
    result = gradient(DataLoss(model, data, **options))
    assert result.loss == pytest.approx(reference().item(), rel=1e-9)
    assert_close(flat(result.params), plain_gradient(model, reference), 1e-9)
    return result


def by_length(model, data, loss):
    return lambda: sum(len(x) * loss(model(x), y) for x, y in data) / sum(len(x) for x, _ in data)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        *((form, name) for form in ("loss", "objective", "model") for name in COUNTED),
        *(("loss", it) for it in ONLY_BY_TRIAL),
    ],
)
def test_it_is_the_loss_of_one_batch_of_all_the_samples(form, name):
    net, x, y = padded()
    loss = (COUNTED | ONLY_BY_TRIAL)[name]
    model, options = given_as(form, net, loss)
    assert_gives(lambda: loss(net(x), y), model, iter(split(SIZES, x, y)), **options)


@settings(max_examples=40)
@given(
    st.sampled_from(["padding", "class weights", "by a clamped mask", "a sum", "over padding too"]),
    st.lists(st.integers(1, 4), min_size=2, max_size=4),
    st.integers(0, 999),
)
def test_over_any_split_and_any_padding(name, sizes, seed):
    model, loss = mlp(), (COUNTED | ONLY_BY_TRIAL)[name]
    torch.manual_seed(seed)
    x, y = randn(sum(sizes), 2, 4), torch.randint(3, (sum(sizes), 2))
    y = y.masked_fill(torch.rand(y.shape) < 0.5, -100)
    y[-1, 0] = 1
    assert_gives(lambda: loss(model(x), y), model, split(sizes, x, y), loss=loss)


@pytest.mark.parametrize("form", ["loss", "objective", "model"])
def test_batches_that_are_padded_to_lengths_of_their_own(form):
    net, x, y = padded()
    model, options = given_as(form, net, tokens)
    data = [(x[11:], y[11:]), (x[5:11, :1], y[5:11, :1]), (x[:5], y[:5])]
    assert_gives(lambda: tokens(net(x), y), model, data, **options)


@pytest.mark.parametrize("name", ["class weights", "a sum"])
@pytest.mark.parametrize("budget", [0, None])
def test_every_product_weighs_alike(name, budget):
    (model, x, y), loss = padded(), (COUNTED | ONLY_BY_TRIAL)[name]
    vector, data = random_vector(model), split(SIZES, x, y)
    hessian = Hessian(model, data, loss, memory_budget=budget)
    expected = dense_hessian(loss(model(x), y), list(model.parameters())) @ vector
    for _ in range(2):
        assert_close(hessian @ vector, expected)
    assert_close(flat(hessian.product(vector, progress=lambda _: None).params), expected)
    assert_close(GGN(model, data, loss) @ vector, GGN(model, (x, y), loss) @ vector)


def test_a_samples_gradient_is_that_of_its_own_sum():
    (model, x, y), loss = padded(), ONLY_BY_TRIAL["a sum"]
    found = per_sample_gradient(DataLoss(model, split(SIZES, x, y), loss)).params
    assert_close(flat(it.sum(0) for it in found.values()), plain_gradient(model, lambda: loss(model(x), y)))


@pytest.mark.parametrize("form", ["loss", "objective", "model"])
@pytest.mark.parametrize("name", UNKNOWN)
def test_a_weight_that_cannot_be_told_is_refused_but_never_in_one_batch(form, name):
    (net, x, y), loss = padded(), UNKNOWN[name]
    model, options = given_as(form, net, loss)
    data = split(SIZES, x, y)
    with pytest.raises(DataError, match="cannot be told") as refusal:
        gradient(DataLoss(model, data, **options))
    assert "batch_weight" in refusal.value.hint
    for one in ((x, y), iter([(x, y)])):
        assert_gives(lambda: loss(net(x), y), model, one, **options)
    assert_gives(lambda: sum(loss(net(a), b) for a, b in data), model, data, reduction="sum", **options)


def test_what_is_stated_wins():
    (model, x, y), loss = padded(), ONLY_BY_TRIAL["a sum"]
    data = split(SIZES, x, y)
    assert_gives(by_length(model, data, loss), model, data, loss=loss, reduction="mean")
    weighted = [{"input": a, "target": b, "batch_weight": len(a)} for a, b in data]
    assert_gives(by_length(model, data, loss), model, weighted, loss=loss)


@pytest.mark.parametrize("form", ["loss", "objective"])
@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_samples_weighs_by_length(form, name):
    net, data = mlp(), split([7, 7, 6], randn(20, 4), randn(20, 3))
    model, options = given_as(form, net, COUPLED[name])
    assert assert_gives(by_length(net, data, COUPLED[name]), model, data, **options).loss_weight == 20


def test_an_objective_with_no_sign_of_padding_weighs_by_length():
    net, data = mlp(), [(randn(3, 2, 4), randn(3, 2, 3)), (randn(2, 5, 4), randn(2, 5, 3))]
    for loss in (F.mse_loss, lambda o, t: (o - t).square().sum()):
        model, options = given_as("objective", net, loss)
        assert_gives(by_length(net, data, loss), model, data, **options)


def test_an_objective_with_weights_of_samples_and_weight_decay():
    model, whole = mlp(), (randn(9, 4), randn(9, 3), randn(9).exp())

    def objective(model, batch):
        x, y, w = batch
        decay = sum(p.square().sum() for p in model.parameters())
        return (w * (model(x) - y).square().sum(1)).sum() / w.sum() + 1e-2 * decay

    assert_gives(lambda: objective(model, whole), model, split([4, 4, 1], *whole), objective=objective)


def test_a_models_own_sum_adds_up():
    net, x, y = padded()
    loss = ONLY_BY_TRIAL["a sum"]
    assert_gives(lambda: loss(net(x), y), Scoring(net, loss), split(SIZES, x, y), loss="model")


@pytest.mark.parametrize("form", ["loss", "objective"])
def test_shares_merge_by_their_loss_weight(form):
    net, x, y = padded()
    loss, data = COUNTED["by a mask"], split(SIZES, x, y)
    model, options = given_as(form, net, loss)
    shares = [gradient(DataLoss(model, [batch], share_of=data[0], **options)) for batch in data]
    merged = sum(it.loss_weight * flat(it.params) for it in shares) / sum(it.loss_weight for it in shares)
    assert_close(merged, plain_gradient(net, lambda: loss(net(x), y)))


def test_the_trials_leave_no_trace_and_run_no_model():
    class Annealed(nn.Module):
        calls = 0

        def forward(self, output, target):
            self.calls += 1
            return tokens(output, target)

    (model, x, y), loss, seen = padded(), Annealed(), []
    model.register_forward_hook(lambda *_: seen.append(1))
    gradient(DataLoss(model, split(SIZES, x, y), loss))
    assert loss.calls == len(seen) == len(SIZES)


def test_a_loss_that_draws_numbers_is_weighed_by_its_graph():
    model, x, y = padded()
    noisy = lambda o, t: tokens(o + 0 * torch.randn_like(o), t)  # noqa: E731
    assert_gives(lambda: tokens(model(x), y), model, split(SIZES, x, y), loss=noisy)
