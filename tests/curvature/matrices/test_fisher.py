"""Both Fisher matrices, against dense ones built sample by sample."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import Fisher, ModelError, UnsplittableError
from tests.curvature.oracle import assert_close, dense_hessian, mlp, randn, random_vector
from tests.curvature.sample_oracle import COUNT, LAYERS, LIKELIHOODS, TWICE_DIFFERENTIABLE, make, quartic, rows
from tests.curvature.sample_oracle import seeded_on_one_thread as seeded_on_one_thread


class Outputs(nn.Module):
    """Its parameters are the outputs, so that J is the identity and the GGN is the loss's Hessian."""

    def __init__(self, outputs, normalises):
        super().__init__()
        self.table, self.normalises = nn.Parameter(torch.stack(outputs).detach()), normalises

    def forward(self, samples):
        output = self.table[samples].flatten(0, 1)
        return output.log_softmax(1) if self.normalises else output


def dense(matrix):
    return matrix @ torch.eye(matrix.size, dtype=torch.float64)


@pytest.mark.parametrize("name", TWICE_DIFFERENTIABLE)
def test_empirical(name):
    case = make(name)
    matrix = Fisher(case.model, case.data, empirical=True, damping=0.5, **case.options)
    vectors = randn(2, matrix.size)
    for _ in range(2):
        assert_close(matrix @ vectors, vectors @ case.empirical_fisher() + 0.5 * vectors)


@pytest.mark.parametrize("name", ["batch norm", "layer norm", "group norm", "deq", "reversible"])
def test_empirical_through_layers(name):
    model, x, y = LAYERS[name]().double(), randn(5, 4), randn(5, 4)
    vector, g = random_vector(model), rows((model(x) - y).square().mean(1), model)
    assert_close(Fisher(model, (x, y), "mse", empirical=True) @ vector, g.T @ (g @ vector) / 5)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_mean_over_seeds_is_the_ggn(name):
    case, copies, seeds = make(name), 1000, 8
    model = Outputs([case.model(x) for x, _ in case.samples], name == "nll")
    targets = [y for _, y in case.samples]
    ggn = dense_hessian(case.loss(model(torch.arange(COUNT)), torch.cat(targets)), [model.table])
    # Many copies of the data in ragged batches draw as many labels as so many seeds would.
    data = [(it.repeat(copies), torch.cat([targets[at] for at in it] * copies)) for it in torch.arange(COUNT).split(4)]
    vector = randn(len(ggn))
    draws = torch.stack([Fisher(model, data, seed=seed, **case.options) @ vector for seed in range(seeds)])
    error = draws.mean(0) / (1 if case.weight else copies) - ggn @ vector
    assert error.norm() < 0.04 * (ggn @ vector).norm()


def test_a_sampled_matrix_is_the_empirical_one_of_some_labels():
    model, x = mlp(), randn(2, 4)
    sampled = dense(Fisher(model, (x, torch.tensor([0, 0])), "cross_entropy"))
    options = [
        rows(F.cross_entropy(model(x), it, reduction="none"), model)
        for it in torch.cartesian_prod(torch.arange(3), torch.arange(3))
    ]
    assert min((sampled - g.T @ g / 2).abs().max() for g in options) < 1e-12


@pytest.mark.parametrize("budget", [0, None])
def test_the_labels_are_fixed_by_the_seed(budget):
    case = make("flattened")
    first, same, other = (
        Fisher(case.model, case.data, seed=it, memory_budget=budget, **case.options) for it in (1, 1, 2)
    )
    vector, state = random_vector(case.model), torch.get_rng_state()
    product = first @ vector
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(first @ vector, product)
    assert_close(same @ vector, product)
    assert not torch.allclose(other @ vector, product)


@pytest.mark.parametrize("options", [{"loss": "l1"}, {"loss": "sum"}, {"loss": quartic}, {"objective": quartic}])
def test_a_loss_with_no_likelihood(options):
    with pytest.raises(ModelError, match="likelihood"):
        Fisher(mlp(), (randn(2, 4), randn(2, 3)), **options)


def test_nll_needs_log_probabilities():
    model = mlp()
    with pytest.raises(ModelError, match="log-probabilities"):
        Fisher(model, (randn(2, 4), torch.tensor([0, 1])), "nll") @ random_vector(model)


def test_unknown_weights_are_refused():
    model = mlp()
    matrix = Fisher(model, (randn(3, 4), randn(3, 3)), lambda output, y: (output - y).norm(), empirical=True)
    with pytest.raises(ModelError, match="each sample's weight"):
        matrix @ random_vector(model)


def test_pieces():
    case = make("flattened")
    vector = random_vector(case.model)
    matrix = Fisher(case.model, case.data, empirical=True, pieces=2, **case.options)
    assert_close(matrix @ vector, case.empirical_fisher() @ vector)
    with pytest.raises(UnsplittableError):
        Fisher(case.model, case.data, pieces=2, **case.options)
