"""A pass in pieces gives what plain autograd gives on the whole batch, or is refused."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import workloads
from gradserve_curvature import DataError, DataLoss, Hessian, NonFiniteError, UnsplittableError, gradient


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 5), middle, nn.Linear(5, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x)).tanh())


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, tokens, padding, causal, shift, gain):
        return self.block(gain * tokens + shift, causal, padding).flatten(0, 1)


def plain(loss, variables, vector):
    grads = torch.autograd.grad(loss, variables, create_graph=True)
    return grads, torch.autograd.grad(grads, variables, vector)


def assert_near(found, expected, tolerance=1e-10):
    assert [it.shape for it in found] == [it.shape for it in expected]
    found, expected = (torch.cat([it.detach().double().flatten() for it in part]) for part in (found, expected))
    assert (found - expected).norm() <= tolerance * expected.norm()


@settings(max_examples=15)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(2, 14), st.booleans(), st.integers(0, 99))
def test_any_cut_gives_the_whole_answer(sizes, pieces, weighted, seed):
    torch.manual_seed(seed)
    model = Around(nn.BatchNorm1d(5)).double().eval()
    x, y = torch.randn(sum(sizes), 4).double().requires_grad_(), torch.randint(3, (sum(sizes),))
    y[: len(y) // 2] = -100
    args = {"label_smoothing": 0.1} | ({"weight": torch.rand(3).double() + 0.1} if weighted else {})
    variables = [*model.parameters(), x]
    vector = [torch.randn_like(it) for it in variables]
    loss = F.cross_entropy(model(x), y, **args)
    grads, products = plain(loss, variables, vector)

    data, steps = list(zip(x.split(sizes), y.split(sizes), strict=True)), []
    options = {"loss_args": args, "wrt": "both", "pieces": pieces}
    g = gradient(DataLoss(model, data, "cross_entropy", **options), steps.append)
    h = Hessian(model, data, "cross_entropy", **options).product(vector[:-1], vector[-1])
    assert_near([*g.params.values(), g.input], grads)
    assert_near([*h.params.values(), h.input], products)
    assert g.loss == pytest.approx(loss.item())
    assert g.loss_weight == pytest.approx(float(args.get("weight", torch.ones(3))[y[y >= 0]].sum()))
    assert steps == list(range(1, len(sizes) + 1))


@pytest.mark.parametrize("name", ["resnet20", "gpt"])
def test_the_benchmark_models_split(name):
    model, (x, y) = workloads.curvature_case(name)
    x, y = x[:6], y[: 6 * len(y) // len(x)]
    vector = [torch.randn_like(it) for it in model.parameters()]
    with sdpa_kernel(SDPBackend.MATH):
        grads, products = plain(F.cross_entropy(model(x), y), list(model.parameters()), vector)
    tolerance = 2e-3  # rounding may move a unit across ReLU's kink
    assert_near(gradient(DataLoss(model, (x, y), "cross_entropy", pieces=2)).params.values(), grads, tolerance)
    assert_near(Hessian(model, (x, y), "cross_entropy", pieces=2) @ vector, products, tolerance)


@pytest.mark.parametrize("samples", [1, 3, 4, 6, 7])  # some share a length with what has no samples
def test_masks_and_tensors_without_samples(samples):
    model = Masked().double().eval()
    floats = {"tokens": torch.randn(samples, 6, 4).double(), "shift": torch.randn(4).double()}
    padding = torch.arange(6) >= torch.randint(1, 7, (samples, 1))
    rest = {"padding": padding, "causal": torch.ones(6, 6).triu(1).bool(), "gain": 2}
    labels = torch.randint(4, (samples, 6)).masked_fill(padding, -100).flatten()
    variables = [it.requires_grad_() for it in floats.values()]
    vectors = {key: torch.randn(2, *it.shape).double() for key, it in floats.items()}
    with sdpa_kernel(SDPBackend.MATH):
        loss = F.cross_entropy(model(**floats, **rest), labels)
    grads, products = plain(loss, variables, [it[1] for it in vectors.values()])

    batch, options = floats | rest | {"labels": labels}, {"wrt": "input", "pieces": 3}
    assert_near(gradient(DataLoss(model, batch, "cross_entropy", **options)).input.values(), grads)
    assert_near([it[1] for it in (Hessian(model, batch, "cross_entropy", **options) @ vectors).values()], products)


class FirstBatchSetsScale(nn.Module):
    scale = None

    def forward(self, x):
        self.scale = x.detach().std() if self.scale is None else self.scale
        return x / self.scale


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (nn.BatchNorm1d(5), r"layer middle \(BatchNorm1d\) mixes samples in train mode"),
        (nn.BatchNorm1d(5, track_running_stats=False).eval(), "no running statistics"),
        (nn.Dropout(0.1), "layer middle .* random"),
        (lambda x: x + 1e-9 * torch.randn_like(x), "random"),
        (lambda x: x + 1e-9 * random.random(), "random"),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)), "changes its|together"),
        (FirstBatchSetsScale(), "changes its scale"),
        (lambda x: x - 0.01 * x.mean(0), "together"),
        (lambda x: x + x.mean(0) - x.mean(0).detach(), "together"),
        (lambda x: x / len(x), "together"),
        (lambda x: x.cumsum(0), "together"),
        (lambda x: x / (x - x.mean(0)).norm(dim=0) * (x - x.mean(0)), "on its own"),
        (lambda x: x + torch.ones(32, 5), "on its own"),
        (lambda x: x * (2 if len(x) > 12 else 1), "share a piece|otherwise"),
        (lambda x: x * (2 if len(x) > 20 else 1), "calls mul otherwise"),
        (lambda x: x.sin() if len(x) > 20 else x, "calls sin otherwise"),
        (lambda x: x if len(x) > 20 else x.sin(), "calls sin for a piece"),
        (lambda x: x * (x >= x.topk(min(len(x), 20), 0).values[-1]), "calls topk otherwise"),
    ],
)
def test_what_could_change_the_answer_is_refused(middle, reason, device):
    batch = torch.randn(32, 4), torch.randint(3, (32,))
    with pytest.raises(UnsplittableError, match=reason):
        gradient(DataLoss(Around(middle).to(device), batch, "cross_entropy", pieces=2))


def test_a_loss_of_your_own_splits_only_if_it_adds_up():
    model, batch = Around(nn.Identity()).double(), (torch.randn(32, 4).double(), torch.randn(32, 3).double())

    def quartic(output, target):
        return (output - target).pow(4).sum()

    def contrastive(output, target):
        return F.cross_entropy(output @ target.T, torch.arange(len(output)), reduction="sum")

    found = gradient(DataLoss(model, batch, quartic, reduction="sum", pieces=2))
    assert_near(found.params.values(), torch.autograd.grad(quartic(model(batch[0]), batch[1]), model.parameters()))
    for loss, reduction, reason in [(quartic, "mean", "weighs"), (contrastive, "sum", "together")]:
        with pytest.raises(UnsplittableError, match=reason):
            gradient(DataLoss(model, batch, loss, reduction=reduction, pieces=2))


def test_a_loss_that_mixes_samples_only_in_a_large_batch_is_not_split():
    model, batch = Around(nn.Identity()).double(), (torch.randn(64, 4).double(), torch.randint(3, (64,)))

    def hardest(output, target):
        return F.cross_entropy(output, target, reduction="none").topk(min(len(output), 40)).values.sum()

    class Mining(Around):
        def forward(self, x, labels):
            return hardest(super().forward(x), labels)

    for sent, options, reason in [
        (model, {"loss": hardest}, "outputs together"),
        (model, {"objective": lambda net, batch: hardest(net(batch[0]), batch[1])}, "objective"),
        (Mining(nn.Identity()).double(), {"loss": "model"}, "each of its labels"),
    ]:
        with pytest.raises(UnsplittableError, match=reason):
            gradient(DataLoss(sent, batch, reduction="sum", pieces=2, **options))


class Scored(nn.Linear):
    """Returns its own loss: a mean over the scored labels, or over all positions."""

    over_all = False

    def forward(self, features, labels):
        total = F.cross_entropy(super().forward(features).mT, labels, reduction="sum")
        return total / (labels.numel() if self.over_all else (labels >= 0).sum())


def test_a_models_own_loss_splits_if_it_is_a_mean_of_its_labels_losses():
    model, batch = Scored(4, 3).double(), {"features": torch.randn(32, 5, 4).double()}
    batch["labels"] = torch.randint(3, (32, 5))
    batch["labels"][1, 2:] = -100  # in a sample that the trial does not take
    found = gradient(DataLoss(model, batch, "model", pieces=2))
    assert_near(found.params.values(), torch.autograd.grad(model(**batch), model.parameters()))
    assert found.loss_weight == 157
    model.over_all = True
    found = gradient(DataLoss(model, batch, "model", pieces=2))
    assert_near(found.params.values(), torch.autograd.grad(model(**batch), model.parameters()))


def test_half_precision_splits():
    model, x, y = Around(nn.LayerNorm(5)).bfloat16(), torch.randn(32, 4).bfloat16(), torch.randint(3, (32,))
    expected = torch.autograd.grad(F.cross_entropy(model(x).float(), y), model.parameters())
    assert_near(gradient(DataLoss(model, (x, y), "cross_entropy", pieces=8)).params.values(), expected, 0.02)


@pytest.mark.parametrize("sample", [0, 7])  # within the trial, and outside it
def test_errors_name_the_batch_and_not_the_piece(sample):
    model, x, y = Around(nn.Identity()), torch.randn(8, 4), torch.randint(3, (8,))
    at = torch.tensor(sample)
    for bad, error in [((x, y.index_fill(0, at, 9)), DataError), ((x.index_fill(0, at, torch.nan), y), NonFiniteError)]:
        with pytest.raises(error) as raised:
            gradient(DataLoss(model, [(x, y), bad], "cross_entropy", pieces=4))
        assert raised.value.details["batch"] == 1


def test_only_the_first_product_pays_for_trials():
    sizes = []
    model = Around(lambda x: x if x.is_meta else sizes.append(len(x)) or x)
    hessian = Hessian(model, (torch.randn(8, 4), torch.randn(8, 3)), "mse", pieces=2)
    first = hessian @ list(model.parameters())
    assert max(sizes) == 4
    sizes.clear()
    assert_near(hessian @ list(model.parameters()), first, 0)
    assert sizes == [4, 4]
