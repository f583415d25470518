"""Where other libraries go wrong: both matrices against dense float64 ones, however many graphs are kept."""

import copy
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from gradserve_curvature import GGN, Hessian
from gradserve_layers import DEQ, AdditiveCoupling, Reversible
from tests.curvature.oracle import assert_close, dense_ggn, dense_hessian, randn, split

SIZES = [5, 2, 4]


class Through(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def around(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 3))


def attend(x):
    tokens = x.view(-1, 1, 2, 2)
    return F.scaled_dot_product_attention(tokens, tokens.sin(), tokens, is_causal=True).flatten(1)


def tied():
    model = around(nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


class Cell(nn.Linear):
    def forward(self, z, x):
        return torch.tanh(0.3 * super().forward(z) + x)


def unrolled(x, deq):
    z = torch.zeros_like(x)
    for _ in range(40):
        z = deq.cell(z, x)
    return z


def coupled(x, net):
    (block,) = (it for it in net.modules() if isinstance(it, AdditiveCoupling))
    x1, x2 = x.chunk(2, 1)
    y1 = x1 + block.f(x2)
    return torch.cat([y1, x2 + block.g(y1)], 1)


def branch():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh())


MODELS = {
    "layer_norm": lambda: around(nn.LayerNorm(4)),
    "group_norm": lambda: around(nn.GroupNorm(1, 4)),
    "batch_norm_train": lambda: around(nn.BatchNorm1d(4), nn.ReLU(inplace=True)),
    "batch_norm_eval": lambda: around(nn.BatchNorm1d(4)).eval(),
    "attention": lambda: around(Through(attend)),
    "rnn": lambda: around(Through(lambda x, rnn: rnn(x.view(-1, 2, 2))[0].flatten(1), nn.GRU(2, 2, batch_first=True))),
    "unused": lambda: around(Through(lambda x, _: x, nn.Linear(2, 2))),
    "tied": tied,
    "checkpoint": lambda: around(Through(lambda x, f: checkpoint(f, x, use_reentrant=False), nn.BatchNorm1d(4))),
    "deq": lambda: around(Through(lambda x, deq: deq(x), DEQ(Cell(4, 4), tol=1e-14))),
    "reversible": lambda: around(Through(lambda x, net: net(x), Reversible(AdditiveCoupling(branch(), branch())))),
}
PLAIN = {"deq": unrolled, "reversible": coupled}


def dense(matrix, model, data, loss):
    """Of one loss over the joined outputs, so that no batch has to be weighed."""
    variables = list(model.parameters())
    with sdpa_kernel(SDPBackend.MATH):
        output, target = torch.cat([model(x) for x, _ in data]), torch.cat([y for _, y in data])
        if matrix is Hessian:
            return dense_hessian(loss(output, target), variables)
        return dense_ggn(output, lambda it: loss(it, target), variables)


@pytest.mark.parametrize("matrix", [Hessian, GGN])
@pytest.mark.parametrize("name", MODELS)
def test_ragged_and_padded_batches_at_every_budget(name, matrix):
    torch.manual_seed(0)
    model = MODELS[name]().double()
    data = split(SIZES, randn(11, 4), torch.tensor([0, -100, -100, 1, -100, 2, 1, 0, 2, -100, 1]))
    plain, state = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    if name in PLAIN:
        plain[1].function = PLAIN[name]
    expected = dense(matrix, plain, data, F.cross_entropy)
    expected += 0.5 * torch.eye(len(expected))
    budget = None
    for kept in (3, 2, 0):
        operator = matrix(model, data, "cross_entropy", damping=0.5, memory_budget=budget)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The loss does not reach")
            for count in (1, 2, 1):
                rows = randn(count, operator.size)
                assert_close(operator.apply(rows), rows @ expected)
        assert operator.kept_batches == kept
        assert budget is None or operator.kept_bytes <= budget
        budget = operator.kept_bytes - 1 if kept == 3 else 0
    assert all(torch.equal(state[key], it) for key, it in model.state_dict().items())
    assert all(it.grad is None for it in model.parameters())


def live_tensors():
    gc.collect()
    return sum(type(it) is torch.Tensor for it in gc.get_objects())


@pytest.mark.parametrize("training", [False, True])
def test_a_loop_of_products_on_a_vgg_holds_no_more_as_it_goes(training):
    torch.manual_seed(0)
    stages = [(nn.Conv2d(n, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)) for n in (3, 4)]
    model = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(16, 3)).train(training)
    data = [(torch.randn(4, 3, 8, 8), torch.randint(3, (4,))) for _ in range(6)]
    state = copy.deepcopy(model.state_dict())
    whole = Hessian(model, data, "cross_entropy", memory_budget=200_000)
    vector, counts, held = torch.randn(whole.size), [], set()
    for _ in range(3):
        results = [Hessian(model, batch, "cross_entropy") @ vector for batch in data]
        assert_close(whole @ vector, sum(results) / len(data), 1e-4)
        assert all(it.grad_fn is None for it in results)
        counts.append(live_tensors())
        held.add(whole.kept_bytes)
    assert counts[1] == counts[2]
    assert len(held) == 1
    assert whole.kept_bytes <= 200_000
    assert all(torch.equal(state[key], it) for key, it in model.state_dict().items())


def test_a_view_of_a_buffer_sees_what_forward_writes_to_it():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor([1.0, 2.0]))
            self.register_buffer("table", torch.ones(4))
            self.register_buffer("head", self.table[:2])
            self.tail = self.table[2:]

        def forward(self, x):
            self.table += 2
            return (self.weight * self.head * self.tail).square() * x

    model = Counting()
    product = Hessian(model, [torch.ones(1, 2)], loss="sum") @ {"weight": torch.ones(2)}
    assert product["weight"].tolist() == [2 * 81, 2 * 81]
    assert model.table.tolist() == [1] * 4
    assert model.tail.data_ptr() == model.table[2:].data_ptr()
