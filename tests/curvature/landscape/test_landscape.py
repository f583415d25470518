import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import vector_to_parameters

from gradserve_curvature import CurvatureWarning, DataError, DataLoss, ModelError, gradient, landscape
from tests.curvature.oracle import assert_close, dense_hessian, flat, mlp, randn, split


def by_hand(model, loss, origin, directions, steps):
    twin = copy.deepcopy(model)

    def at(weights):
        vector_to_parameters(weights, twin.parameters())
        return loss(twin).item()

    if len(directions) == 1:
        return torch.tensor([at(origin + a * directions[0]) for a in steps], dtype=torch.float64)
    grid = [[at(origin + a * directions[0] + b * directions[1]) for b in steps] for a in steps]
    return torch.tensor(grid, dtype=torch.float64)


def rows(directions):
    return torch.cat([part.flatten(1) for part in directions.values()], 1)


@pytest.fixture
def case():
    model, x, y = mlp(), randn(7, 4), torch.randint(3, (7,))
    return model, DataLoss(model, split([5, 2], x, y), "cross_entropy"), lambda net: F.cross_entropy(net(x), y)


def test_vectors_are_used_as_given_in_any_form(case):
    model, of, loss = case
    origin, vectors = flat(model.parameters()).detach(), randn(2, 43)
    plane = by_hand(model, loss, origin, vectors, [-0.5, 0, 0.5])
    named = [
        dict(zip(of.parameters, map(torch.Tensor.view_as, v.split([20, 5, 15, 3]), model.parameters()), strict=True))
        for v in vectors
    ]
    for given in (vectors, list(vectors), named, [list(vector.values()) for vector in named]):
        assert_close(landscape(of, given, span=0.5, points=3).losses, plane)
    for given in (vectors[0], [vectors[0]], named[0], list(named[0].values())):
        assert_close(landscape(of, given, span=0.5, points=3).losses, plane[:, 1])
    assert torch.equal(flat(model.parameters()), origin)


def test_random_directions_have_the_norms_of_the_filters_and_eigen_those_of_the_hessian(case):
    model, of, loss = case
    found = landscape(of, points=2)
    for name, weight in of.parameters.items():
        lengths = found.directions[name].reshape(2, len(weight), -1).norm(dim=2)
        assert_close(lengths, weight.detach().norm(dim=1).expand(2, -1) if weight.ndim > 1 else 0 * lengths)
    assert_close(found.losses, by_hand(model, loss, flat(found.origin), rows(found.directions), [-1, 1]))
    assert not torch.equal(landscape(of.replace(seed=1), points=2).losses, found.losses)

    top, step = torch.linalg.eigvalsh(dense_hessian(loss(model), list(model.parameters())).cpu()).flip(0)[:2], 1e-3
    z = landscape(of, "eigen", span=step, points=3).losses
    bends = torch.stack([z[0, 1] + z[2, 1], z[1, 0] + z[1, 2]]) - 2 * z[1, 1]
    assert_close(bends / step**2, top, 1e-5)


def trained(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2)).double()
    batch, path, own = (randn(8, 4), randn(8, 2)), [], []
    for _ in range(steps):
        for weight, slope in zip(
            model.parameters(),
            torch.autograd.grad(F.mse_loss(model.train()(batch[0]), batch[1]), list(model.parameters())),
            strict=True,
        ):
            weight.data -= 0.5 * slope
        path.append(copy.deepcopy(model.state_dict()))
        own.append(F.mse_loss(model.eval()(batch[0]), batch[1]).item())
    return DataLoss(model, batch, "mse"), path, own


def test_a_line_ends_at_its_checkpoints_with_their_own_buffers():
    of, path, own = trained(5)
    of.model[0].requires_grad_(False)  # it did train
    found = landscape(of.replace(), path=[path[0], path[-1]], points=3)
    middle = copy.deepcopy(of.model)
    middle.load_state_dict({name: (first + path[-1][name]) / 2 for name, first in path[0].items()})
    between = F.mse_loss(middle(of.batches[0][0]), of.batches[0][1]).item()
    assert found.losses.tolist() == pytest.approx([own[0], between, own[-1]], rel=1e-12)
    assert_close(of.model.state_dict(), path[-1])


def test_a_path_is_projected_on_its_principal_plane():
    of, path, own = trained(6)
    found = landscape(of, path=path, points=2)
    points = torch.stack([flat(checkpoint[name] for name in of.parameters) for checkpoint in path]).cpu()
    _, sizes, axes = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    assert_close(found.explained, sizes[:2] ** 2 / sizes.square().sum())
    projected = points[-1] + (points - points[-1]) @ axes[:2].T @ axes[:2]
    assert_close(flat(found.origin).cpu() + found.path_coordinates @ rows(found.directions).cpu(), projected)
    assert found.path_coordinates.abs().max() < 1
    assert found.path_losses.tolist() == pytest.approx(own, rel=1e-12)


def penalised(model, batch):
    x = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean(), {"largest": slope.abs().mean()}


def padded(output, y):
    return F.cross_entropy(output, y.masked_fill(y == 0, -100))


def test_a_loss_of_ones_own_is_weighed_as_in_a_gradient_and_may_differentiate():
    model, x, y = mlp(), randn(7, 4), torch.tensor([0, 1, 2, 0, 0, 1, 2])
    origin, vector = flat(model.parameters()).detach(), randn(1, 43)
    found = landscape(DataLoss(model, split([3, 1, 3], x, y), padded), vector, points=3)
    assert_close(found.losses, by_hand(model, lambda net: padded(net(x), y), origin, vector, [-1, 0, 1]))
    found = landscape(DataLoss(model, split([5, 2], x, y), objective=penalised), vector, points=2)
    assert_close(found.losses, by_hand(model, lambda net: penalised(net, [x.clone()])[0], origin, vector, [-1, 1]))
    largest = by_hand(model, lambda net: penalised(net, [x.clone()])[1]["largest"], origin, vector, [-1, 1])
    assert_close(found.metrics, {"largest": largest})


class Viewing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


@pytest.mark.parametrize("rest", [[nn.Flatten()], [nn.Dropout(), nn.Flatten()], [Viewing(3, 3, 1)]])
def test_the_layout_of_a_convolution_changes_nothing(rest):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), *copy.deepcopy(rest)).to(torch.ones(1).device)
    of = DataLoss(model, (torch.randn(4, 2, 3, 3), torch.randn(4, 12)), "mse")
    assert landscape(of, points=3).losses[1, 1].item() == pytest.approx(gradient(of).loss, rel=1e-5)
    assert not model[1].num_batches_tracked
    assert model[0].weight.is_contiguous()


class Masking(nn.Conv2d):
    """Its branch starts at zero, and writes to what is a view in torch's usual layout alone."""

    def forward(self, x):
        branch = super().forward(x)
        branch.flatten(1)[:, :5] = 0
        return x + branch


def test_the_layout_changes_nothing_where_the_models_own_weights_would_hide_it():
    model, x, y = Masking(2, 2, 3, padding=1, bias=False), torch.randn(4, 2, 3, 3), torch.randn(4, 2, 3, 3)
    nn.init.zeros_(model.weight)
    direction = torch.randn(2, 2, 3, 3)
    found = landscape(DataLoss(model, (x, y), "mse"), {"weight": direction}, points=3).losses
    model.weight.data += direction
    assert found[2].item() == pytest.approx(F.mse_loss(model(x), y).item(), rel=1e-5)


def test_points_that_overflow_are_kept_and_told():
    of = DataLoss(nn.Linear(1, 1, bias=False), torch.ones(1, 1), lambda output, _: output.exp().mean())
    with pytest.warns(CurvatureWarning, match="1 of the 3 points"):
        assert landscape(of, torch.ones(1), span=1000, points=3).losses.isinf().tolist() == [False, False, True]


def test_what_cannot_work_is_refused(case):
    model, of, _ = case
    same = [model.state_dict()] * 2
    for directions, options, error, words in [
        (randn(3, 43), {}, DataError, "3 directions"),
        (randn(5), {}, DataError, r"In directions: .*\(43,\)"),
        ("sharp", {}, ModelError, "directions is 'sharp'"),
        (None, {"path": same}, DataError, "the same chosen weights"),
        (None, {"path": [same[0], {}]}, DataError, "Checkpoint 1 of the path has no '0.weight'"),
        (None, {"points": 1}, ModelError, "points is 1"),
    ]:
        with pytest.raises(error, match=words):
            landscape(of, directions, **options)
