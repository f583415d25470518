"""EKFAC, against dense matrices in float64."""

import argparse
import copy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import EKFAC, DataError, DataLoss, Factors, ModelError, factors
from tests.curvature.attribution_oracle import covered, ggn
from tests.curvature.oracle import assert_close, dense_ggn, mlp, randn, split
from tests.curvature.sample_oracle import make, stacked
from tests.curvature.sample_oracle import seeded_on_one_thread as seeded_on_one_thread


def dense(matrix):
    return (matrix @ torch.eye(matrix.size, dtype=torch.float64)).cpu()


def test_with_one_output_it_is_the_ggn_of_a_linear_model():
    model, x, y = nn.Linear(3, 1).double(), randn(9, 3), randn(9, 1)
    matrix = EKFAC(model, split([4, 5], x, y), "mse", damping=0.5)
    assert_close(dense(matrix) - 0.5 * torch.eye(4, device="cpu"), ggn(model, x, y, F.mse_loss))


@pytest.mark.cpu_only("the mathematics is the same on any device")
@pytest.mark.parametrize("name", ["cross_entropy", "summed", "bce", "flattened", "own"])
def test_the_eigenvalues_are_the_ggns_diagonal_in_the_basis(name):
    case = make(name)
    x, y = (torch.cat(column) for column in zip(*case.samples, strict=True))
    truth = dense_ggn(case.model(x), lambda output: case.loss(output, y), list(case.model.parameters()))
    repeats = 1500  # each has a probe of its own
    data = x.repeat(repeats, 1), y.repeat(repeats, *[1] * (y.ndim - 1))
    found = dense(EKFAC(case.model, data, damping=1e-12, **case.options)) / (1 if case.weight else repeats)
    values, vectors = torch.linalg.eigh(found)
    assert ((vectors.T @ truth @ vectors).diagonal() - values).norm() < 0.06 * values.norm()


@pytest.mark.parametrize("name", ["depthwise", "tied table"])
def test_solves_draws_and_the_determinant_are_of_one_matrix(name):
    model, x, y = covered(name)
    matrix = EKFAC(model, (x, y), "cross_entropy")
    whole, vector = dense(matrix), randn(matrix.size)
    assert_close(matrix.solve(vector), torch.linalg.solve(whole, vector.cpu()))
    assert matrix.logdet() == pytest.approx(float(whole.logdet()))
    whitened = stacked(matrix.sample(20_000)).cpu() @ torch.linalg.cholesky(whole)
    assert (whitened.T.cov() - torch.eye(matrix.size, device="cpu")).abs().max() < 0.05


def test_pieces_change_nothing():
    model, x, y = mlp(), randn(12, 4), torch.randint(3, (12,))
    whole, cut = (EKFAC(model, split([7, 1, 4], x, y), "cross_entropy", pieces=count) for count in (1, 2))
    assert_close(dense(cut), dense(whole), 1e-8)


def test_max_samples_come_from_all_over_the_data():
    model, x = nn.Linear(1, 1, bias=False).double(), torch.arange(40.0, dtype=torch.float64)[:, None] // 20
    fitted = factors(DataLoss(model, split(2, x, x), "mse"), max_samples=21)
    assert fitted.samples == 21
    assert fitted.mean_eigenvalue == pytest.approx(1, abs=0.5)


def test_factors_are_refused_for_other_weights_parameters_or_loss():
    model, batch = mlp(), (randn(5, 4), torch.randint(3, (5,)))
    saved = factors(DataLoss(model, batch, "cross_entropy")).state_dict()
    fitted, moved = Factors.from_state_dict(saved), copy.deepcopy(model)
    EKFAC(moved, batch, nn.CrossEntropyLoss(), factors=fitted)
    moved[0].bias.data += 1e-3
    for differs, of in {
        "weights": DataLoss(moved, batch, "cross_entropy"),
        "parameters": DataLoss(model, batch, "cross_entropy", params="0.*"),
        "loss": DataLoss(model, batch, "cross_entropy", loss_args={"label_smoothing": 0.1}),
    }.items():
        with pytest.raises(ModelError) as refusal:
            EKFAC(of, factors=fitted)
        assert refusal.value.details["differs"] == differs
    with pytest.raises(DataError, match="version 2"):
        Factors.from_state_dict(saved | {"version": 2})


def test_factors_are_refused_for_another_function_of_the_same_weights():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(), nn.LayerNorm(5), nn.Linear(5, 3)).double().eval()
    batch = randn(5, 4), torch.randint(3, (5,))
    fitted = factors(DataLoss(model, batch, "cross_entropy"))
    others = [copy.deepcopy(model) for _ in range(4)]
    others[0][1], others[1][2].training, others[2][3].eps, others[3][0].training = nn.ReLU(), True, 0.1, True
    for other, words in zip(others, [r"'1' is ReLU\(\), and was Tanh", "training=True", "eps=0.1"], strict=False):
        with pytest.raises(ModelError, match=words):
            EKFAC(other, batch, "cross_entropy", factors=fitted)
    EKFAC(others[3], batch, "cross_entropy", factors=fitted)


class Recording(nn.Linear):
    size = 0.0

    def forward(self, x):
        self.size = x.norm().item()
        return super().forward(x)


def test_what_a_layer_records_is_not_one_of_its_settings():
    of = DataLoss(Recording(4, 3).double(), (randn(5, 4), randn(5, 3)), "mse")
    fitted = factors(of)
    assert EKFAC(of, factors=fitted).factors is fitted


class Task:
    def __init__(self, temperature, unread):
        self.temperature, self.unread, self.history, self.calls = temperature, unread, [], 0

    def cooled(self, output):
        return output / self.temperature

    def loss(self, output, target):
        self.history.append(len(output))
        self.calls += 1
        return F.cross_entropy(self.cooled(output), target)


def of_arguments(temperature, unread):
    arguments = argparse.Namespace(training=SimpleNamespace(temperature=temperature), log=unread)
    return lambda output, target: F.nll_loss((output / arguments.training.temperature).softmax(1).log(), target)


@dataclass(slots=True)
class Slotted:
    temperature: float
    unread: str


def of_slots(*settings):
    config = Slotted(*settings)
    return lambda output, target: F.cross_entropy(cooled(output, config), target)


def cooled(output, config):
    return output / config.temperature


def of_array(temperature, _):
    temperatures = np.array([temperature, 1.0, 1.0])
    return lambda output, target: F.cross_entropy(output / torch.tensor(temperatures, device=output.device), target)


@pytest.mark.parametrize("loss_with", [of_arguments, of_slots, of_array, lambda *settings: Task(*settings).loss])
def test_a_loss_is_known_by_the_numbers_that_it_reads_wherever_they_are_held(loss_with):
    model, batch = mlp(), (randn(5, 4), torch.randint(3, (5,)))
    fitted = factors(DataLoss(model, batch, loss := loss_with(1.0, "one run")))
    EKFAC(model, batch, loss, factors=fitted)
    EKFAC(model, batch, loss_with(1.0, "another run"), factors=fitted)
    with pytest.raises(ModelError, match="other arguments or code"):
        EKFAC(model, batch, loss_with(10.0, "one run"), factors=fitted)


@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({"reduction": "mean"}, nn.CrossEntropyLoss()),
        ({"reduction": "sum"}, nn.CrossEntropyLoss(reduction="sum")),
        ({"loss_args": {"weight": [1, 2, 3]}}, nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))),
    ],
)
def test_a_loss_may_be_spelt_another_way(options, same):
    model, batch = mlp(), (randn(5, 4), torch.randint(3, (5,)))
    fitted = factors(DataLoss(model, batch, "cross_entropy", **options))
    assert EKFAC(model, batch, same, factors=fitted).factors is fitted


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("sum", "GGN is zero"),
        (lambda output, target: (output.mean(0) - target).square().mean(), "compares the samples"),
    ],
)
def test_a_loss_whose_samples_have_no_curvature(loss, message):
    with pytest.raises(ModelError, match=message):
        factors(DataLoss(mlp(), (randn(5, 4), randn(5, 3)), loss))
