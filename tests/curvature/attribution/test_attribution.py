"""Attribution's scores, against each sample's gradient by plain autograd and dense matrices in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradserve_curvature import (
    EKFAC,
    GGN,
    DataError,
    DataLoss,
    Index,
    ModelError,
    Resources,
    attribution,
    choose_damping,
    index,
    self_influence,
)
from tests.curvature.attribution_oracle import COVERED, covered, ggn, gradients
from tests.curvature.oracle import assert_close, mlp, randn, split
from tests.curvature.sample_oracle import LAYERS, Wrapped, make, rows
from tests.curvature.sample_oracle import seeded_on_one_thread as seeded_on_one_thread


def classified(samples=7):
    model, x, y = mlp(), randn(samples, 4), torch.randint(3, (samples,))
    return model, x, y, DataLoss(model, split([3, 1, samples - 4], x, y), "cross_entropy")


def dense(matrix):
    return (matrix @ torch.eye(matrix.size, dtype=torch.float64)).cpu()


@pytest.mark.parametrize("name", COVERED)
def test_every_layer_is_exact(name):
    model, x, y = covered(name, 9)
    of, g = DataLoss(model, split([4, 4, 1], x, y), "cross_entropy"), gradients(model, x, y).cpu()
    assert_close(attribution(of, (x[:2], y[:2]), method="dot").scores, g[:2] @ g.T)
    matrix = EKFAC(of)
    scores = g @ torch.linalg.solve(dense(matrix), g.T)
    assert_close(attribution(of, (x[:1], y[:1]), factors=matrix.factors).scores, scores[:1], 1e-8)
    assert_close(self_influence(of, factors=matrix.factors).scores, scores.diagonal(), 1e-8)


@pytest.mark.parametrize("name", ["summed", "soft labels", "mse", "flattened", "own", "objective"])
def test_a_sample_has_its_own_loss(name):
    case = make(name)
    g = case.gradients()
    scores = attribution(DataLoss(case.model, case.data, **case.options), case.data, method="dot").scores
    assert_close(scores, g @ g.T)


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        ("mixing", "inner.weight"),
        ("batch norm", "layer 2"),
        ("reentrant", "inner.weight"),
        ("bilinear", "inner.weight"),
    ],
)
def test_what_cannot_be_proven_is_refused_by_name(layer, named):
    layers = LAYERS | {
        "mixing": lambda: Wrapped(nn.Linear(4, 4), lambda inner, x: inner(x).cumsum(0)),
        "reentrant": lambda: Wrapped(
            nn.Linear(4, 4), lambda inner, x: checkpoint(inner, x.requires_grad_(), use_reentrant=True)
        ),
        "bilinear": lambda: Wrapped(nn.Bilinear(4, 4, 4), lambda inner, x: inner(x, x)),
    }
    batch = randn(5, 4), randn(5, 4)
    with pytest.raises(ModelError, match=named):
        attribution(DataLoss(layers[layer]().double(), batch, "mse"), batch, method="dot")


def test_a_batch_with_another_graph_is_proven_too():
    model = Wrapped(nn.Linear(4, 4), lambda inner, x: inner(x) if len(x) == 3 else inner(x).cumsum(0)).double()
    data = split([3, 2], randn(5, 4), randn(5, 4))
    with pytest.raises(ModelError, match=r"inner\.weight"):
        attribution(DataLoss(model, data, "mse"), data[0], method="dot")


def test_refinement_reaches_the_inverse_of_the_true_ggn():
    model, x, y, of = classified()
    g, queries = gradients(model, x, y).cpu(), (x[:2], y[:2])
    result = attribution(of, queries, refine=40)
    matrix = ggn(model, x, y).cpu() + result.damping * torch.eye(g.shape[1], device="cpu", dtype=g.dtype)
    assert_close(result.scores, g[:2] @ torch.linalg.solve(matrix, g.T), 1e-7)
    assert result.ranking_change == 0
    assert attribution(of, queries, refine=2, damping=1e-4).ranking_change > 0


def test_measures():
    model, x, y, of = classified()
    g, logits = gradients(model, x, y), model(x)
    p = logits.softmax(1)[torch.arange(7), y]
    margins = rows(p.log() - (1 - p).log(), model)
    assert_close(attribution(of, (x, y), method="dot", measure="margin").scores, -margins @ g.T)
    scores = attribution(of, (x, y), method="dot", measure=lambda output, _: output[:, 0]).scores
    assert_close(scores, rows(logits[:, 0], model) @ g.T)


@pytest.mark.parametrize("per", ["sample", "token", "parameter"])
def test_the_best_and_the_worst_are_those_of_all_scores(per):
    case = make("sequences")
    of = DataLoss(case.model, case.data, "cross_entropy")
    g = case.gradients().cpu()
    expected = g[:3] @ g.T
    for name, sign in ("top_k", 1), ("bottom_k", -1):
        result = attribution(of, case.samples[:3], method="dot", per=per, **{name: 2})
        best = (sign * expected).argsort(dim=1, descending=True, stable=True)[:, :2]
        assert result.indices.tolist() == best.tolist()
        assert_close(result.scores if per == "sample" else result.scores.sum(2), expected.gather(1, best))


def test_a_token_has_the_score_of_its_own_term():
    case = make("sequences")
    (x, y), g = case.data[0], case.gradients()
    terms = F.cross_entropy(case.model(x), y, reduction="none") / (y >= 0).sum(1, keepdim=True).clamp(min=1)
    result = attribution(DataLoss(case.model, (x, y), "cross_entropy"), case.samples[0], method="dot", per="token")
    assert_close(result.scores[0], (rows(terms.flatten(), case.model) @ g[0]).view(y.shape))
    assert result.labels.tolist() == y.tolist()


def test_groups_that_fit_a_small_budget_change_nothing():
    _, x, y, of = classified()
    stages = []
    small = Resources(memory_budget=1, progress=lambda stage, done, _: stages.append(stage) if done == 1 else None)
    assert_close(attribution(of, (x, y), resources=small).scores, attribution(of, (x, y)).scores, 1e-8)
    assert (stages.count("batches for the bases"), stages.count("batches scored")) == (2, 7)


def test_an_index_estimates_the_scores(tmp_path):
    model, x, y, of = classified()
    exact, queries = attribution(of, (x, y)), DataLoss(model, (x, y), "cross_entropy")
    torch.save(index(of, dimensions=4096).state_dict(), tmp_path / "index.pt")
    result = Index.from_state_dict(torch.load(tmp_path / "index.pt", weights_only=True)).attribution(queries)
    assert (result.scores - exact.scores).norm() < 0.1 * exact.scores.norm()
    assert result.damping == exact.damping


def test_the_chosen_damping_follows_the_mean_eigenvalue():
    model, x, y, of = classified()
    assert choose_damping(GGN(of, damping=5.0)) == pytest.approx(4 * float(ggn(model, x, y).diagonal().mean()), rel=0.4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 1, "bottom_k": 1}, "Both"),
        ({"method": "dot", "refine": 1}, "no effect"),
        ({"damping": 0.0}, "damping is 0"),
        ({"measure": "accuracy"}, "measure is"),
    ],
)
def test_options_that_do_not_fit(options, message):
    _, x, y, of = classified()
    with pytest.raises(ModelError, match=message):
        attribution(of, (x, y), **options)


def test_a_bad_query_is_named_before_the_fit():
    _, x, y, of = classified()
    stages = []
    with pytest.raises(DataError, match="quer"):
        attribution(of, (x, y + 3), resources=Resources(progress=lambda stage, *_: stages.append(stage)))
    assert not stages
