"""`groups` and `preconditioner`, through the real service."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradserve
from tests.curvature.attribution_oracle import ggn
from tests.curvature.oracle import dense_hessian, flat, mlp, randn, split

LOSS = {"loss": "cross_entropy"}
LAYERS = {"0": slice(25), "2": slice(25, 43)}


@pytest.fixture(scope="module")
def case():
    model, x, y = mlp(), randn(9, 4), torch.randint(3, (9,))
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), eps=1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    hessian = dense_hessian(F.cross_entropy(model(x), y), list(model.parameters()))
    return model, split([4, 5], x, y), hessian, optimizer


def test_each_layer_has_its_own_blocks_values(client, case, tmp_path):
    model, data, hessian, _ = case
    eigen = client.eigen(model, data, groups="layer", k=2, tol=1e-9, **LOSS)
    trace = client.trace(model, data, groups="layer", **LOSS)
    density = client.density(model, data, groups="layer", steps=30, probes=1, **LOSS)
    assert_close(eigen.eigenvalues, torch.linalg.eigvalsh(hessian).flip(0)[:2])
    assert list(eigen.groups) == list(trace.groups) == list(density.groups) == list(LAYERS)
    for name, part in LAYERS.items():
        block, own = hessian[part, part], eigen.groups[name]
        assert_close(own["eigenvalues"], torch.linalg.eigvalsh(block).flip(0)[:2])
        vector = flat(stack[0] for stack in own["eigenvectors"].values())
        assert_close(block @ vector, own["eigenvalues"][0] * vector)
        assert eigen.values["groups"][name]["eigenvalues"] == own["eigenvalues"].tolist()
        assert (trace.groups[name]["trace"], trace.groups[name]["std_error"]) == (
            pytest.approx(float(block.trace())),
            0,
        )
        assert_close(density.groups[name]["nodes"].max(), own["eigenvalues"][0])
    for result in (eigen, trace, density):
        assert "by group" in repr(result.plot(tmp_path / "groups.svg"))


def test_patterns_may_overlap_and_a_small_group_has_fewer_eigenvalues(client, case):
    model, data, hessian, _ = case
    found = client.eigen(model, data, groups=["2", "2.bias", "*.weight"], k=4, tol=1e-9, **LOSS)
    assert [len(group["eigenvalues"]) for group in found.groups.values()] == [4, 3, 4]
    assert found.groups["*.weight"]["parameters"] == ["0.weight", "2.weight"]
    assert_close(found.groups["2.bias"]["eigenvalues"], torch.linalg.eigvalsh(hessian[40:, 40:]).flip(0))
    with pytest.raises(gradserve.InvalidModel, match=r"'0\.\*' in groups matches none"):
        client.trace(model, data, groups=["0.*"], params="2.*", **LOSS)


@pytest.mark.parametrize("groups", ["layer", ["0"]])
def test_each_group_has_the_products_to_itself_and_an_honest_error(client, case, groups):
    model, data, hessian, _ = case
    found = client.trace(model, data, groups=groups, max_products=20, **LOSS)
    first = found.groups["0"]
    assert 0 < abs(first["trace"] - float(hessian[:25, :25].trace())) < 4 * first["std_error"]
    assert 0 < abs(found.trace - float(hessian.trace())) < 4 * found.std_error
    assert found.trace == pytest.approx(sum(found.per_parameter.values()))
    assert (found.method, found.products) == ("sketch", 38 if groups == "layer" else 40)
    assert found.loss == pytest.approx(client.grad(model, data, **LOSS).loss)


def test_an_adam_optimizer_is_a_preconditioner(client, case):
    model, data, hessian, optimizer = case
    roots = (flat(optimizer.state[p]["exp_avg_sq"] for p in model.parameters()) / (1 - 0.99**3)).sqrt() + 1e-3
    scaled, last = hessian / roots.sqrt() / roots.sqrt()[:, None], LAYERS["2"]
    fields = LOSS | {"preconditioner": optimizer}
    assert client.trace(model, data, params="2.*", **fields).trace == pytest.approx(float(scaled[last, last].trace()))
    top = client.eigen(model, data, groups="layer", tol=1e-9, **fields).groups["2"]["eigenvalues"]
    assert_close(top, torch.linalg.eigvalsh(scaled[last, last])[-1:])
    assert_close(client.density(model, data, probes=1, **fields).nodes.max(), torch.linalg.eigvalsh(scaled)[-1])
    b, damped = randn(43), hessian + torch.eye(43)
    solved = client.solve(model, data, vector=b, start=b, damping=1, tol=1e-10, **fields)
    assert_close(flat(solved.solution), torch.linalg.solve(damped, b))
    for other, words in [(torch.optim.Adam, "taken no step"), (torch.optim.SGD, "SGD keeps no second moments")]:
        with pytest.raises(gradserve.RequestError, match=words):
            client.trace(model, data, preconditioner=other(model.parameters()), **LOSS)


def test_a_relu_networks_layers_and_any_ggn_diagonal_are_exact_in_few_passes(client):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 30), nn.ReLU(), nn.Linear(30, 3)).double()
    x, y = randn(9, 4), torch.randint(3, (9,))
    exact = dense_hessian(F.cross_entropy(model(x), y), list(model.parameters())).diagonal()
    trace = client.trace(model, split([4, 5], x, y), groups="layer", **LOSS)
    assert (trace.method, trace.products, trace.loss) == (
        "exact",
        5,
        pytest.approx(F.cross_entropy(model(x), y).item()),
    )
    assert trace.groups["0"]["trace"] == pytest.approx(float(exact[:150].sum()))
    model[1] = nn.Tanh()
    diagonal = client.diagonal(model, split([4, 5], x, y), matrix="ggn", **LOSS)
    assert (diagonal.method, diagonal.products) == ("exact", 3)
    assert_close(flat(diagonal.diagonal), ggn(model, x, y).diagonal())
    mixing = nn.Sequential(model, nn.BatchNorm1d(3).double())
    assert client.diagonal(mixing, (x, y), matrix="ggn", max_products=8, **LOSS).method == "sketch"


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(0) if len(x) == 2 else super().forward(x)


def root_mean_square(output, y):
    return F.mse_loss(output, y).sqrt()


@pytest.mark.parametrize(
    ("model", "sizes", "shape", "loss"),
    [
        (nn.Linear(3, 1), [2000], (3,), root_mean_square),  # it couples the samples, faintly
        (Branching(3, 2), [3, 2], (3,), F.mse_loss),  # only the second batch mixes them
        (nn.Conv1d(1, 1, 3), [2], (1, 200), F.mse_loss),  # it has more outputs than products, and few weights
    ],
)
def test_where_samples_gradients_do_not_serve_the_answer_is_still_exact(client, model, sizes, shape, loss):
    inputs = [randn(size, *shape) for size in sizes]
    data = [(x, 3 + randn(*model.double()(x).shape)) for x in inputs]
    total = sum(len(x) / sum(sizes) * loss(model(x), y) for x, y in data)
    exact = dense_hessian(total, list(model.parameters())).diagonal()  # of a linear model, so it is the GGN
    assert_close(flat(client.diagonal(model, data, loss=loss, matrix="ggn").diagonal), exact)
    assert client.trace(model, data, loss=loss, groups="layer").trace == pytest.approx(float(exact.sum()))
