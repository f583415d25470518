import copy
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradserve_curvature import DataError, DataLoss, Hessian, NonFiniteError, gradient
from tests.curvature.oracle import (
    assert_close,
    dense_hessian,
    differenced_product,
    flat,
    mlp,
    plain_gradient,
    randn,
    random_vector,
    split,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_every_form_of_vector_against_the_dense_hessian():
    model, x, y = mlp(), randn(7, 4), torch.randint(3, (7,))
    dense = dense_hessian(F.cross_entropy(model(x), y), list(model.parameters()))
    dense += 0.3 * torch.eye(len(dense), dtype=dense.dtype)
    hessian = Hessian(model, split([4, 3], x, y), loss=F.cross_entropy, damping=0.3)
    assert_close(hessian @ torch.eye(len(dense)), dense)
    named = {name: torch.randn_like(it) for name, it in model.named_parameters()}
    expected = dense @ flat(named)
    assert_close(hessian @ flat(named), expected)
    assert_close(flat(hessian @ list(named.values())), expected)
    assert_close(flat(hessian @ dict(reversed(named.items()))), expected)
    stacked = hessian @ {name: torch.stack([it, 2 * it]) for name, it in named.items()}
    assert_close(flat(it[1] for it in stacked.values()), 2 * expected)


@pytest.mark.parametrize("stack", [(), (2,)])
@pytest.mark.parametrize("given", ["vector", "input_vector", "both"])
def test_by_parameters_and_input_with_a_model_that_changes_its_input(given, stack):
    model, x, y = nn.Sequential(nn.ELU(inplace=True), mlp()), randn(5, 4), randn(5, 3)
    original, leaf = x.clone(), x.clone().requires_grad_()
    dense = dense_hessian(F.mse_loss(model(leaf.clone()), y), [*model.parameters(), leaf])
    v = None if given == "input_vector" else randn(*stack, len(dense) - 20)
    u = None if given == "vector" else randn(*stack, 5, 4)
    whole = torch.cat(
        [
            0 * randn(*stack, len(dense) - 20) if v is None else v,
            (0 * randn(*stack, 5, 4) if u is None else u).flatten(-2),
        ],
        -1,
    )
    result = Hessian(model, split([3, 2], x, y), "mse", wrt="both", damping=0.5).product(v, u)
    actual = torch.cat([it.reshape(*stack, -1) for it in (*result.params.values(), result.input)], -1)
    assert_close(actual, whole @ dense + 0.5 * whole)
    assert torch.equal(x, original)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True)

    def forward(self, x):
        return self.block(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        Attention,
        Recurrent,
        lambda: nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2), nn.Tanh()),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.GroupNorm(1, 2), nn.LayerNorm(4)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4), dim=1),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_layers_against_finite_differences(build, training):
    torch.manual_seed(0)
    model, x, y = build().double().train(training), randn(3, 2, 4), randn(3, 2, 4)
    vector = random_vector(model)
    product = Hessian(model, (x, y), "mse") @ vector
    assert_close(product, differenced_product(model, lambda: F.mse_loss(model(x), y), vector), 1e-6)
    assert_close((Hessian(model.float(), (x, y), "mse") @ vector).double(), product, 1e-3)


def noisy():
    torch.manual_seed(0)
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 5))
    return nn.Sequential(first, nn.BatchNorm1d(5), nn.Dropout(), nn.Tanh(), nn.Linear(5, 3)).double()


def test_train_mode_is_one_symmetric_matrix_and_leaves_no_trace():
    model = noisy()
    loader = DataLoader(TensorDataset(randn(9, 4), randn(9, 3)), batch_size=5, shuffle=True)
    model[4].bias.grad = torch.ones(3, dtype=torch.float64)
    before, u, v = copy.deepcopy(model.state_dict()), random_vector(model), random_vector(model)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    hessian = Hessian(model, loader, "mse")
    with torch.inference_mode():
        product = hessian @ v
    assert_close(u @ product, v @ (hessian @ u))
    gradient(hessian.of)
    assert_close(model.state_dict(), before, 0)
    assert [it.grad.sum() for it in model.parameters() if it.grad is not None] == [3]
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_batch_draws_from_the_seed_and_its_own_number():
    model, batch = noisy(), (randn(4, 4), randn(4, 3))
    vector = random_vector(model)

    def product(count, **options):
        return Hessian(model, [batch] * count, "mse", **options) @ vector

    first, second = product(1, seed=7), product(1, seed=7, first_batch=1)
    assert_close(product(2, seed=7), (first + second) / 2)
    assert not torch.allclose(first, second)
    assert not torch.allclose(second, product(1, seed=8))


def test_tied_frozen_unused_and_sparse_parameters():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Tanh(), nn.Linear(3, 5, bias=False)).double()
    model[2].weight = model[0].weight
    ids, vector = torch.tensor([0, 3, 3, 1]), random_vector(model)
    expected = differenced_product(model, lambda: F.cross_entropy(model(ids), ids), vector)
    model[0].sparse = True
    model.requires_grad_(False)
    hessian = Hessian(model, split([3, 1], ids, ids), "cross_entropy", params=["2.*"])
    assert list(hessian.parameters) == ["0.weight"]
    assert_close(hessian @ vector, expected, 1e-6)
    assert model[0].sparse
    assert not model[0].weight.requires_grad
    model.spare = nn.Parameter(randn(2))
    with pytest.warns(UserWarning, match="'spare'"):
        assert not (Hessian(model, (ids, ids), "cross_entropy") @ randn(2)).any()


def test_a_sparse_gradient_from_the_functional_embedding(device):
    if device == "standin":
        pytest.skip("the stand-in has no sparse tensors")
    model, ids = nn.Embedding(5, 3).double(), torch.tensor([0, 3, 3])
    vector = random_vector(model)

    def objective(model, ids, sparse=True):
        return F.embedding(ids, model.weight, sparse=sparse).sin().sum()

    result = gradient(DataLoss(model, ids, objective=objective))
    assert_close(flat(result.params), plain_gradient(model, lambda: objective(model, ids, False)))
    expected = differenced_product(model, lambda: objective(model, ids, False), vector)
    assert_close(Hessian(model, ids, objective=objective) @ vector, expected, 1e-6)


@pytest.mark.parametrize("loss", ["sum", "l1"])
def test_a_loss_that_is_linear_in_the_parameters(loss):
    model = nn.Linear(4, 3).double()
    vector = random_vector(model)
    assert_close(Hessian(model, [(randn(2, 4), randn(2, 3))] * 3, loss, damping=2.0) @ vector, 2 * vector)


def test_bfloat16_accumulates_wider():
    model, batch = mlp().bfloat16(), (randn(2, 4), randn(2, 3))
    one, many = (gradient(DataLoss(model, [batch] * count, "mse")) for count in (1, 600))
    assert many.params["0.weight"].dtype == torch.bfloat16
    assert_close(many.params, one.params, 1e-3)


def test_batches_and_graphs_are_let_go_one_by_one():
    model, outputs = mlp(), []
    model[1].register_forward_hook(lambda _, args, output: outputs.append(weakref.ref(output)))

    def batches():
        for _ in range(4):
            assert not any(output() is not None for output in outputs)
            yield randn(2, 4), randn(2, 3)

    hessian = Hessian(model, batches(), "mse", memory_budget=0)
    assert not (hessian @ random_vector(model)).requires_grad
    with pytest.raises(DataError, match="no batches"):
        hessian @ random_vector(model)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_a_nan_is_an_error_that_says_where():
    good, bad = (randn(2, 4), randn(2, 3)), (randn(2, 4), randn(2, 3) * torch.nan)
    with pytest.raises(NonFiniteError, match=r"batch 1.*entry '1'"):
        gradient(DataLoss(mlp(), [good, bad], "mse"))
    with pytest.raises(NonFiniteError, match=r"1 \(Root\)"):
        gradient(DataLoss(nn.Sequential(mlp(), Root()), good, "mse"))
    with pytest.raises(NonFiniteError, match=r"gradient of batch 0.*'0\.weight'"):
        gradient(DataLoss(mlp(), good, lambda output, _: (0 * output).sqrt().sum()))
    with pytest.raises(NonFiniteError, match="The vector"):
        Hessian(mlp(), good, "mse") @ (random_vector(mlp()) / 0)
