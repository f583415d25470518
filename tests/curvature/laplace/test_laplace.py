import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import DataError, DataLoss, ModelError, Resources, laplace
from gradserve_curvature._laplace import structures
from tests.curvature.attribution_oracle import covered
from tests.curvature.laplace_oracle import Dense, bernoulli, categorical, gaussian
from tests.curvature.oracle import assert_close, mlp, randn, split

LIKELIHOODS = {
    "cross_entropy": (lambda: torch.randint(3, (9,)), categorical, {}),
    "bce_with_logits": (lambda: torch.randint(2, (9, 3)).double(), bernoulli, {}),
    "mse": (lambda: randn(9, 3), gaussian(0.3), {"noise": 0.3}),
}


class Running(nn.Module):
    """Each sample's output depends on those before it, so no formula gives their gradients."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(4, 3, dtype=torch.float64))

    def forward(self, x):
        return (x @ self.mix).cumsum(0)


@pytest.mark.parametrize("structure", ["full", "diagonal"])
@pytest.mark.parametrize("loss", LIKELIHOODS)
def test_evidence_and_variance_are_the_textbooks(loss, structure):
    model, (targets, likelihood, options) = mlp(), LIKELIHOODS[loss]
    x, y, asked = randn(9, 4), targets(), randn(5, 4)
    dense = Dense(model, x, y, likelihood, is_diagonal=structure == "diagonal")
    of = DataLoss(model, split([4, 5], x, y), loss)
    found = laplace(of, structure=structure, inputs=split([2, 3], asked), **options)
    prior = found.prior_precision
    assert found.log_marginal_likelihood == pytest.approx(dense.evidence(prior), rel=1e-10)
    assert dense.evidence(prior) > max(dense.evidence(prior * 1.001), dense.evidence(prior / 1.001))
    assert_close((found.mean, found.variance), (model(asked).detach(), dense.variance(asked, prior)), 1e-9)
    scaled = found.mean / (1 + math.pi / 8 * found.variance).sqrt()
    expected = {"cross_entropy": scaled.softmax(1), "bce_with_logits": scaled.sigmoid(), "mse": None}[loss]
    assert_close(found.probabilities, expected)


@pytest.mark.parametrize("name", ["reused", "depthwise", "tied table"])
def test_other_layers_and_a_label_for_each_position(name):
    model, x, y = covered(name, 3)
    for structure in ("full", "diagonal"):
        dense = Dense(model, x, y, categorical, is_diagonal=structure == "diagonal")
        found = laplace(DataLoss(model, (x, y), "cross_entropy"), structure=structure, prior_precision=2, inputs=x[:2])
        assert found.log_marginal_likelihood == pytest.approx(dense.evidence(2), rel=1e-6)
        assert_close(found.variance, dense.variance(x[:2], 2), 1e-6)


def test_ekfac_is_exact_for_linear_regression_however_the_loss_is_reduced():
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 3).double(), randn(9, 4), randn(9, 3)
    dense = Dense(model, x, y, gaussian(0.5))
    for loss in ("mse", nn.MSELoss(reduction="sum")):
        found = laplace(DataLoss(model, split([4, 5], x, y), loss), noise=0.5, prior_precision=3, inputs=x)
        assert found.log_marginal_likelihood == pytest.approx(dense.evidence(3), rel=1e-10)
        assert_close(found.variance, dense.variance(x, 3))


def test_nll_of_log_probabilities_has_the_evidence_of_cross_entropy():
    model, x, y = mlp(), randn(9, 4), torch.randint(3, (9,))
    found = laplace(
        DataLoss(nn.Sequential(model, nn.LogSoftmax(1)), (x, y), "nll"), structure="full", prior_precision=2
    )
    assert found.log_marginal_likelihood == pytest.approx(Dense(model, x, y, categorical).evidence(2))


def test_ekfac_lies_between_the_full_matrix_and_its_diagonal_and_probes_change_little(monkeypatch):
    model, x, y = mlp(), randn(300, 4) + 1, torch.randint(3, (300,))
    of = DataLoss(model, (x, y), "cross_entropy")
    full, exact, diagonal = (laplace(of, structure=it, prior_precision=1) for it in ("full", "ekfac", "diagonal"))
    assert full.log_marginal_likelihood > exact.log_marginal_likelihood > diagonal.log_marginal_likelihood
    monkeypatch.setattr(structures, "EXACT_EKFAC_OUTPUTS", 100)
    probed = laplace(of, prior_precision=1)
    assert ("probes" in probed.approximation, "probes" in exact.approximation) == (True, False)
    assert probed.log_marginal_likelihood == pytest.approx(exact.log_marginal_likelihood, abs=1)


def test_full_takes_a_layer_that_the_others_refuse():
    model, x, y = Running(), randn(5, 4), torch.randint(3, (5,))
    of, dense = DataLoss(model, (x, y), "cross_entropy"), Dense(model, x, y, categorical)
    with pytest.raises(ModelError, match="mix") as raised:
        laplace(of)
    assert "structure='full'" in raised.value.hint
    found = laplace(of, structure="full", prior_precision=1, inputs=x)
    assert_close(found.variance, dense.variance(x, 1))


@pytest.mark.parametrize(
    ("loss", "options", "error", "words"),
    [
        ("l1", {}, ModelError, "needs a likelihood"),
        (lambda output, y: F.mse_loss(output, y), {}, ModelError, "needs a likelihood"),
        ("bce_with_logits", {"noise": 1}, ModelError, "noise applies only"),
        ("mse", {"prior_precision": 0}, ModelError, "prior_precision is 0"),
        ("mse", {"structure": "full", "resources": Resources(1000)}, ModelError, "full GGN of 43 parameters"),
        ("mse", {"inputs": [{"other": torch.ones(2, 4, device="cpu")}]}, DataError, "In the inputs"),
        ("mse", {"inputs": torch.ones(4, device="cpu")}, ModelError, "first axis cannot be shared out"),
    ],
)
def test_what_cannot_work_is_refused(loss, options, error, words):
    with pytest.raises(error, match=words):
        laplace(DataLoss(mlp(), (randn(3, 4), randn(3, 3)), loss), **options)


@pytest.mark.parametrize("sizes", [[1], [1, 1], [1, 2, 1]])
@pytest.mark.parametrize("form", ["one output", "classes", "rows"])
@pytest.mark.parametrize("structure", ["full", "diagonal"])
def test_a_lone_input_has_its_rows_whatever_the_model_squeezes(structure, form, sizes):
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze() if x.ndim == 2 else super().forward(x).flatten(0, 1)

    torch.manual_seed(0)
    model, shape = Squeezing(4, 1 if form == "one output" else 3).double(), (2, 4) if form == "rows" else (4,)
    x, asked = randn(6, *shape), randn(5, *shape)
    y = randn(6) if form == "one output" else torch.randint(3, model(x).shape[:1])
    loss, likelihood = ("mse", gaussian(1.0)) if form == "one output" else ("cross_entropy", categorical)
    inputs = asked[: sum(sizes)].split(sizes)
    found = laplace(DataLoss(model, (x, y), loss), structure=structure, prior_precision=2.0, inputs=iter(inputs))
    rows = sum(sizes) * len(model(asked)) // len(asked)
    dense = Dense(model, x, y, likelihood, is_diagonal=structure == "diagonal")
    expected = model(asked).detach()[:rows], dense.variance(asked, 2.0)[:rows]
    assert_close((found.mean, found.variance), expected, 1e-9)
