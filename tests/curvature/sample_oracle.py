"""References for what concerns single samples: a loop over them with plain autograd, and the cases that tests share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradserve_layers import DEQ, AdditiveCoupling, Reversible
from tests.curvature.oracle import flat, mlp, randn

SIZES = [4, 1, 2]
COUNT, LENGTH = sum(SIZES), 4  # as long as a batch, so that the two axes could be taken for each other
CLASS_WEIGHTS = torch.tensor([0.5, 2.0, 1.25], dtype=torch.float64)


class Tagger(nn.Module):
    def __init__(self, flattens):
        super().__init__()
        self.flattens = flattens
        self.tokens, self.positions = nn.Embedding(5, 4, padding_idx=0), nn.Parameter(torch.randn(LENGTH, 4))
        self.block = nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(4, 3)

    def forward(self, ids):
        logits = self.head(self.block(self.tokens(ids) + self.positions))
        return logits.flatten(0, 1) if self.flattens else logits.movedim(-1, 1)


@dataclass
class Case:
    model: nn.Module
    samples: list  # batches of one
    options: dict
    loss: Callable  # of a batch of one
    weight: Callable = field(default=lambda target: 1.0)  # None for a sum

    @property
    def data(self):
        rest = iter(self.samples)
        groups = [[next(rest) for _ in range(size)] for size in SIZES]
        return [tuple(torch.cat(column) for column in zip(*group, strict=True)) for group in groups]

    def weights(self):
        return torch.tensor(
            [float(self.weight(y)) if self.weight else 1.0 for _, y in self.samples], dtype=torch.float64
        )

    def gradients(self):
        pairs = zip(self.samples, self.weights(), strict=True)
        return rows([self.loss(self.model(x), y) if w else self.model(x).sum() * 0 for (x, y), w in pairs], self.model)

    def empirical_fisher(self):
        g, w = self.gradients(), self.weights()
        return g.T @ (w[:, None] * g) / (w.sum() if self.weight else 1)


def rows(losses, model):
    by = list(model.parameters())
    return torch.stack([flat(torch.autograd.grad(it, by, retain_graph=True, materialize_grads=True)) for it in losses])


def stacked(params):
    return torch.cat([it.flatten(1) for it in params.values()], 1)


def _vectors(target, loss, weight=lambda target: 1.0):
    model = mlp()
    return Case(model, [(randn(1, 4), target()) for _ in range(COUNT)], {"loss": loss}, loss, weight)


def _sequences(flattens, **arguments):
    model, samples = Tagger(flattens).double(), []
    for at in range(COUNT):
        labels = torch.randint(3, (1, LENGTH))
        labels[:, (3 * at + 1) % 5 :] = -100  # none is left of the fourth sample, which shares its batch
        samples.append((torch.randint(5, (1, LENGTH)), labels[0] if flattens else labels))
    weights = arguments.get("weight", torch.ones(3))
    options = {"loss": "cross_entropy", "loss_args": arguments}
    return Case(model, samples, options, partial(F.cross_entropy, **arguments), lambda y: weights[y[y >= 0]].sum())


def _log_probabilities():
    case = _vectors(_label, partial(F.nll_loss, weight=CLASS_WEIGHTS), lambda y: CLASS_WEIGHTS[y])
    case.model.append(nn.LogSoftmax(1))
    return case


def _label():
    return torch.randint(3, (1,))


def _values():
    return randn(1, 3)


def _probabilities():
    return randn(1, 3).softmax(1)


def quartic(output, target):
    return (output - target).pow(4).mean()


def _quartic_in_place(output, target):
    output -= target.mul_(2) / 2
    return output.pow(4).mean()


LIKELIHOODS = {
    "cross_entropy": lambda: _vectors(_label, F.cross_entropy),
    "summed": lambda: _vectors(_label, nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction="sum"), None),
    "soft labels": lambda: _vectors(_probabilities, nn.CrossEntropyLoss(CLASS_WEIGHTS)),
    "nll": _log_probabilities,
    "mse": lambda: _vectors(_values, F.mse_loss),
    "bce": lambda: _vectors(_probabilities, nn.BCEWithLogitsLoss(CLASS_WEIGHTS.flip(0), pos_weight=CLASS_WEIGHTS)),
    "sequences": lambda: _sequences(False),
    "flattened": lambda: _sequences(True, weight=CLASS_WEIGHTS, label_smoothing=0.2),
}
CASES = LIKELIHOODS | {
    "l1": lambda: _vectors(_values, F.l1_loss),
    "batchmean": lambda: _vectors(_probabilities, nn.KLDivLoss(reduction="batchmean")),
    "margin": lambda: _vectors(_label, nn.MultiMarginLoss(weight=CLASS_WEIGHTS)),
    "multilabel": lambda: _vectors(_probabilities, nn.MultiLabelSoftMarginLoss()),
    "sum": lambda: _named("sum"),
    "vjp": lambda: _named("vjp"),
    "own": lambda: _vectors(_values, quartic),
    "in place": lambda: _given(quartic, loss=_quartic_in_place),
    "objective": lambda: _given(quartic, objective=lambda model, batch: quartic(model(batch[0]), batch[1])),
}

TWICE_DIFFERENTIABLE = [name for name in CASES if name != "margin"]


def _given(reference, **options):
    case = _vectors(_values, reference)
    case.options = options
    return case


def _named(name):
    case = _given(lambda output, target: (output * (target if name == "vjp" else 1)).sum(), loss=name)
    case.weight = None
    return case


def make(name):
    torch.manual_seed(0)
    return CASES[name]()


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, z, x):
        return torch.tanh(0.4 * self.linear(z) + x)


class Wrapped(nn.Module):
    def __init__(self, inner, run):
        super().__init__()
        self.inner, self.run = inner, run

    def forward(self, x):
        return self.run(self.inner, x)


def convolutional(norm):
    return nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 4, 3, padding=2, groups=2), norm, nn.Tanh(),
        nn.ConvTranspose1d(4, 1, 2, stride=2), nn.Flatten(), nn.Linear(8, 4),
    )  # fmt: skip


def tied():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer)


LAYERS = {
    "batch norm": lambda: convolutional(nn.BatchNorm1d(4)),
    "frozen batch norm": lambda: convolutional(nn.BatchNorm1d(4)).eval(),
    "group norm": lambda: convolutional(nn.GroupNorm(2, 4)),
    "layer norm": lambda: convolutional(nn.LayerNorm(4)),
    "prelu": lambda: convolutional(nn.PReLU(4)),
    "tied": tied,
    "partly covered": lambda: Wrapped(nn.Linear(4, 4), lambda it, x: it(x) * it.weight.diagonal()),
    "mixing": lambda: Wrapped(nn.Linear(4, 4), lambda it, x: it(x) + 1e-6 * it(x).sum(0)),
    "lstm": lambda: Wrapped(nn.LSTM(2, 2, batch_first=True), lambda it, x: it(x.view(-1, 2, 2))[0].flatten(1)),
    "checkpoint": lambda: Wrapped(tied(), lambda it, x: checkpoint(it, x, use_reentrant=False)),
    "deq": lambda: DEQ(Cell(), tol=1e-13),
    "reversible": lambda: Reversible(AdditiveCoupling(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh()))),
}
