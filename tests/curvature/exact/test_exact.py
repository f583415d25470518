"""Where torch's own derivatives are wrong or missing, ours agree with differences of torch's first derivative."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parameters_to_vector, parametrizations, vector_to_parameters
from torch.utils.checkpoint import checkpoint

from gradserve_curvature import (
    DataLoss,
    DataOutput,
    Hessian,
    NotDifferentiableError,
    forward,
    gradient,
    jacobian,
    jvp,
    per_sample_gradient,
)
from tests import torchscript
from tests.curvature.oracle import assert_close, differenced_product, flat, randn, random_vector

pytestmark = pytest.mark.filterwarnings("ignore:The loss does not reach", "ignore:.*torch.jit")


class Applies(nn.Module):
    def __init__(self, function, weight=None):
        super().__init__()
        self.function, self.weight = function, None if weight is None else nn.Parameter(weight)

    def forward(self, x):
        return self.function(x) if self.weight is None else self.function(x, self.weight)


def attend(x):
    return F.scaled_dot_product_attention(x[:, None], x[:, None].sin(), x[:, None].cos(), is_causal=True)[:, 0]


LAYERS = {
    "layer norm": lambda: nn.LayerNorm(4),
    "batch norm": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "rms norm": lambda: nn.RMSNorm(4),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "attention": lambda: Applies(attend),
    "hardsigmoid in place": lambda: nn.Hardsigmoid(inplace=True),
    "cdist": lambda: Applies(lambda x, centres: torch.cdist(x, centres[None]), randn(4, 4)),
}


def around(layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), LAYERS[layer](), nn.Tanh(), nn.Linear(4, 1)).double(), randn(3, 4, 2)


def total(model):
    return lambda x: model(x).sin().sum()


def by_autograd(f, t):
    def slope(x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return (torch.autograd.grad(f(x), x, create_graph=True)[0] * t).sum()

    return slope


def by_dual_numbers(f, t):
    def slope(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent

    return slope


def by_func_jvp(f, t):
    return lambda x: torch.func.jvp(f, (x,), (t,))[1]


def by_jacrev(f, t):
    return lambda x: (torch.func.jacrev(f)(x) * t).sum()


def by_checkpoint(f, t):
    return by_autograd(lambda x: checkpoint(f, x, use_reentrant=False), t)


def in_checkpoint(f, t):
    return lambda x: checkpoint(by_autograd(f, t), x, use_reentrant=False)


def by_func_grad_in_vmap(f, t):
    return lambda x: (torch.func.vmap(torch.func.grad(f))(x[None]) * t).sum()


def by_vectorised_jacobian(f, t):
    return lambda x: (torch.autograd.functional.jacobian(f, x, create_graph=True, vectorize=True) * t).sum()


def by_autograd_in_vmap(f, t):
    def slope(x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        y = f(x)
        return (torch.func.vmap(lambda u: torch.autograd.grad(y, x, u, create_graph=True)[0])(x.new_ones(1)) * t).sum()

    return slope


def slope_of(y: Tensor, x: Tensor, t: Tensor) -> Tensor:
    slopes = torch.autograd.grad([y], [x], create_graph=True)[0]
    assert slopes is not None
    return (slopes * t).sum()


def by_script(f, t):
    def slope(x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torchscript.script(slope_of)(f(x), x, t)

    return slope


def by_differences(f, t, h=2e-3):
    return lambda x: (8 * (f(x + h * t) - f(x - h * t)) - f(x + 2 * h * t) + f(x - 2 * h * t)) / (12 * h)


def objective_of(ways):
    def objective(model, x):
        f = total(model)
        for way in ways:
            f = way(f, x.cos())
        return f(x).square()

    return objective


def differenced_slope(model, loss, vector):
    moved, start = copy.deepcopy(model), parameters_to_vector(model.parameters()).detach()

    def value(point):
        vector_to_parameters(point, moved.parameters())
        return loss(moved).detach()

    return by_differences(value, vector, 1e-3)(start)


def assert_right(model, x, ways, tolerance=1e-4):
    objective, oracle = objective_of(ways), objective_of([by_differences] * len(ways))
    vector = random_vector(model) / 4
    found = gradient(DataLoss(model, x, objective=objective))
    assert_close(found.loss, float(oracle(model, x).detach()), tolerance)
    assert_close(flat(found.params) @ vector, differenced_slope(model, lambda it: oracle(it, x), vector), tolerance)
    moved = copy.deepcopy(model)
    expected = differenced_product(moved, lambda: oracle(moved, x), vector, 1e-4)
    for tuned in (True, False):
        hessian = Hessian(model, x, objective=objective, tuned=tuned)
        for _ in range(2):  # the second on the kept graph
            assert (hessian @ vector - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("way", [by_autograd, by_dual_numbers, by_jacrev, by_checkpoint])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_loss_that_differentiates_once(layer, way):
    assert_right(*around(layer), [way])


@pytest.mark.parametrize(
    "ways",
    [
        (by_autograd, by_autograd),
        (by_func_jvp, by_func_jvp),
        (by_jacrev, by_func_jvp),
        (by_func_jvp, by_autograd),
        (by_func_grad_in_vmap,),
        (in_checkpoint,),
        (by_script, by_script),
        (by_autograd, by_vectorised_jacobian),
        (by_autograd, by_autograd_in_vmap),
    ],
    ids=lambda ways: " ".join(way.__name__ for way in ways),
)
@pytest.mark.parametrize("layer", ["layer norm", "batch norm", "weight norm", "attention"])
def test_a_loss_that_nests_its_derivatives(layer, ways):
    assert_right(*around(layer), ways)


@pytest.mark.parametrize("layer", ["hardsigmoid in place", "cdist", "weight norm"])
def test_a_plain_product(layer):
    assert_right(*around(layer), [])


@pytest.mark.parametrize(("channels", "size"), [((3, 4, 1), 6), ((1, 1, 1), 6), ((1, 4, 2), 7), ((3, 1, 4), 6)])
def test_a_penalty_on_convolutions_with_axes_of_length_1(channels, size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(*channels[:2], 3), nn.Tanh(), nn.Conv2d(*channels[1:], 4), nn.Sigmoid()).double()
    assert_right(model, randn(2, channels[0], size, size), [by_autograd])


@pytest.mark.cpu_only("the tolerance is that of the CPU's kernels")
def test_a_residual_in_bfloat16():
    (model, x), objective = around("layer norm"), objective_of([by_autograd, by_autograd])
    model, x = model.bfloat16(), x.bfloat16()
    narrow = flat(gradient(DataLoss(model, x, objective=objective)).params)
    wide = flat(gradient(DataLoss(model.double(), x.double(), objective=objective)).params)
    assert (narrow - wide).norm() < 0.1 * wide.norm()


class Forces(nn.Module):
    def __init__(self, energy):
        super().__init__()
        self.energy = energy

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.requires_grad else x.detach().requires_grad_()
        forces = torch.autograd.grad([self.energy(x).sin().sum()], [x], create_graph=True)[0]
        assert forces is not None
        return forces


@pytest.mark.parametrize("build", [lambda model: model, torchscript.script], ids=["eager", "scripted"])
def test_a_force_field(build):
    energy, x = around("layer norm")
    plain, vector, seen = Forces(energy), random_vector(energy), []
    model, moved = build(plain), copy.deepcopy(plain)
    expected = differenced_product(moved, lambda: F.mse_loss(moved(x), x), vector)
    assert_close(Hessian(model, (x, x), "mse", tuned=False) @ vector, expected, 1e-5)
    forward(DataOutput(model, x), seen.append)
    jvp(DataOutput(model, x), seen.append, vector)
    jacobian(DataOutput(model, x), seen.append)
    assert_close(seen[0].output, plain(x).detach())
    assert_close(seen[1].derivative, differenced_slope(plain, lambda it: it(x), vector / 8) * 8, 1e-6)
    assert_close((seen[2].derivative * x[:, None, None]).sum((3, 4)), by_differences(plain, x)(x).detach(), 1e-6)


@pytest.mark.parametrize("way", [by_autograd, by_dual_numbers, by_checkpoint])
def test_the_loss_runs_once_for_each_batch_and_moves_the_statistics_as_in_training(way):
    torch.manual_seed(0)
    model, calls = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh()).double(), []
    batches, trained = [{"x": randn(5, 2)}, {"x": randn(5, 2)}], copy.deepcopy(model)

    def objective(model, batch):
        calls.append(None)
        return objective_of([way])(model, batch["x"])

    buffers = gradient(DataLoss(model, batches, objective=objective)).buffers
    assert len(calls) == 2
    for batch in batches:
        objective(trained, batch).backward()
    assert_close(buffers["1.running_var"], trained[1].running_var)


def test_a_plain_product_runs_a_checkpoint_no_more_often_than_torch_does():
    (inner, x), calls = around("layer norm"), []
    inner[0].register_forward_hook(lambda *_: calls.append(None))

    def objective(model, x):
        return checkpoint(total(model), x, use_reentrant=False)

    Hessian(inner, x, objective=objective) @ random_vector(inner)
    assert len(calls) == 3  # the forward pass, and once for each backward pass


def weights(function, values):
    return Applies(lambda x, weight: function(weight).expand(len(x), 1), values)


@pytest.mark.parametrize("rank", [0, 2, 3])
def test_the_determinant_of_a_singular_matrix(rank):
    matrix = (randn(4, rank) * 2).round() @ (randn(rank, 4) * 2).round()
    model, x, vector = weights(torch.det, matrix), randn(2, 1), randn(16)
    along = by_differences(torch.det, vector.view(4, 4), 0.5)  # exact for a quartic
    assert_close(flat(gradient(DataLoss(model, x, "sum")).params) @ vector / 2, along(matrix))
    assert_close(
        per_sample_gradient(DataLoss(model, x, "sum")).params["weight"][0].flatten() @ vector.cpu(), along(matrix)
    )
    assert_close(Hessian(model, x, "sum") @ vector @ vector / 2, by_differences(along, vector.view(4, 4), 0.5)(matrix))


def test_sinc_beside_zero_in_float32():
    x = torch.tensor([0, 1e-6, 1e-4, -1e-2])
    model = weights(lambda w: w.sinc().sum(), x)
    slope, bend = -(torch.pi**2) / 3 * x + torch.pi**4 / 30 * x**3, -(torch.pi**2) / 3 + torch.pi**4 / 10 * x**2
    torch.testing.assert_close(flat(gradient(DataLoss(model, torch.ones(1), "sum")).params), slope, rtol=1e-5, atol=0)
    assert_close(Hessian(model, torch.ones(1), "sum") @ torch.ones(4), bend, 1e-5)


@pytest.mark.parametrize("ways", [[], [by_autograd], [by_func_jvp]])
@pytest.mark.parametrize("count", [3, 30])  # from 26 on, torch goes by matrix products
def test_a_kernel_whose_centres_start_at_the_data(count, ways):
    x, objective = randn(count, 2), objective_of(ways)
    model = Applies(lambda x, centres: (-torch.cdist(x, centres).square()).exp(), x.clone())
    plain, vector = (
        Applies(lambda x, centres: (-(x[:, None] - centres).square().sum(2)).exp(), x.clone()),
        randn(2 * count),
    )
    assert_close(*(Hessian(it, x, objective=objective) @ vector for it in (model, plain)), 1e-5)


def test_distances_of_many_points_from_themselves():
    model, x = Applies(lambda x, w: torch.cdist(x @ w, x @ w), randn(3, 3)), randn(30, 3)
    plain = Applies(lambda x, w: F.pdist(x @ w) * 2, model.weight.detach().clone())
    vector = randn(9)
    assert_close(Hessian(model, x, "sum") @ vector, differenced_product(plain, lambda: plain(x).sum(), vector), 1e-5)


@pytest.mark.cpu_only("polar's backward crashes on the stand-in")
def test_polar_is_refused_only_where_a_magnitude_of_zero_can_move():
    x, model = torch.tensor([0.0, 2.0]), Applies(lambda x, w: torch.polar(x * w, w).real, torch.ones(2))
    expected = x * (model.weight.cos() - model.weight.sin()).detach()
    assert_close(flat(gradient(DataLoss(model, x, "sum")).params), expected, 1e-6)
    with pytest.raises(NotDifferentiableError, match="polar"):
        gradient(DataLoss(Applies(lambda x, w: torch.polar(w, x).real, torch.zeros(2)), x, "sum"))


def test_torch_is_left_as_it_was_found():
    def state():
        entries = torch.autograd._engine_run_backward, forward_ad.enter_dual_level, vars(torch.ScriptMethod)["__call__"]
        return entries, torch._C._dispatch_dump("aten::native_layer_norm"), torch.backends.cuda.flash_sdp_enabled()

    def fails(x):
        raise KeyboardInterrupt

    (model, x), before = around("layer norm"), state()
    for way in (by_dual_numbers, by_jacrev):
        gradient(DataLoss(model, x, objective=objective_of([way])))
        with pytest.raises(KeyboardInterrupt):
            gradient(DataLoss(model, x, objective=lambda _, x, way=way: way(fails, x)(x)))
    assert state() == before
