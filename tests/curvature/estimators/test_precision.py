"""The estimators on models in half or mixed precision, against a dense Hessian in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradserve_curvature import (
    GGN,
    ConvergenceError,
    Hessian,
    ModelError,
    density,
    diagonal,
    eigen,
    influence,
    solve,
    trace,
)
from tests import torchscript
from tests.curvature.oracle import assert_near

LOSS = "cross_entropy"


class Net(nn.Module):
    def __init__(self, call, first, last):
        super().__init__()
        self.call, self.first, self.last = call, nn.Linear(4, 5).to(first), nn.Linear(5, 3).to(last)

    def forward(self, x):
        return self.call(self, x)


def plain(net, x):
    return net.last(net.first(x).tanh())


def casting(net, x):
    return net.last(net.first(x.to(torch.bfloat16)).tanh().float())


def under_autocast(net, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return plain(net, x)


def by_closure(net):
    weight, bias = net.last.parameters()
    net.call = lambda net, x: F.linear(net.first(x).tanh(), weight, bias)
    return net


MODELS = {
    "bfloat16": lambda: Net(plain, torch.bfloat16, torch.bfloat16),
    "float16": lambda: Net(plain, torch.float16, torch.float16),
    "mixed": lambda: Net(casting, torch.bfloat16, torch.float32),
    "cast": lambda: Net(lambda net, x: plain(net, x).half(), torch.float32, torch.float32),
    "autocast": lambda: Net(under_autocast, torch.float32, torch.float32),
    "closure": lambda: by_closure(Net(None, torch.bfloat16, torch.bfloat16)),
    "checkpoint": lambda: Net(lambda *a: checkpoint(casting, *a, use_reentrant=False), torch.bfloat16, torch.float32),
}


def problem(build):
    torch.manual_seed(0)
    model, x, y = build(), torch.randn(20, 4).bfloat16().float(), torch.randint(3, (20,))

    def losses(flat):
        w1, b1, w2, b2 = flat.split([20, 5, 15, 3])
        output = F.linear(F.linear(x.double(), w1.view(5, 4), b1).tanh(), w2.view(3, 5), b2)
        return F.cross_entropy(output, y, reduction="none")

    point = flat(dict(model.named_parameters())).detach()
    dense = torch.autograd.functional.hessian(lambda it: losses(it).mean(), point)
    return model, [(x[:13], y[:13]), (x[13:], y[13:])], dense, torch.autograd.functional.jacobian(losses, point)


def flat(named):
    return torch.cat([it.flatten().double() for it in named.values()])


def true_residual(dense, result):
    vector, value = flat(result.eigenvectors), float(result.eigenvalues[0])
    return float((dense @ vector - value * vector).norm() / value)


@pytest.mark.parametrize("name", MODELS)
def test_by_default_every_estimator_is_as_good_as_in_float32(name):
    model, data, dense, gradients = problem(MODELS[name])
    before = [(it, it.dtype, it.data_ptr()) for it in model.parameters()]
    dense, b = dense + torch.eye(43), torch.randn(43)

    def hessian():
        return Hessian(model, data, LOSS, damping=1.0)

    first, run = hessian(), []
    first.on_batch = run.append
    assert true_residual(dense, eigen(first)) < 1.1e-4
    assert len(run) <= 4  # the graphs are kept, and built a second time only if they show a cast
    assert (dense @ solve(hessian(), b).solution.double() - b).norm() < 1.1e-4 * b.norm()
    assert trace(hessian()).trace == pytest.approx(float(dense.trace()), rel=1e-6)
    assert_near(flat(diagonal(hessian()).diagonal), dense.diag(), rtol=1e-5, atol=0)
    top = float(torch.linalg.eigvalsh(dense)[-1])
    assert float(density(hessian(), steps=20, probes=1).nodes.max()) == pytest.approx(top, rel=1e-5)
    expected = gradients @ torch.linalg.solve(dense, gradients[13:].mean(0))
    assert_near(influence(hessian(), data[1], tol=1e-5).scores.double(), expected.cpu(), rtol=0, atol=1e-4)
    now = [(it, it.dtype, it.data_ptr()) for it in model.parameters()]
    assert all(a[0] is b[0] and a[1:] == b[1:] for a, b in zip(before, now, strict=True))


def test_the_matrix_goes_on_following_its_model_and_counting():
    model, data, dense, _ = problem(MODELS["bfloat16"])
    hessian, run = Hessian(model, data, LOSS), []
    vector = {name: torch.ones_like(it) for name, it in model.named_parameters()}
    product = hessian @ vector
    hessian.on_batch = run.append
    assert hessian.products + eigen(hessian).products + trace(hessian).products == hessian.products
    assert run == [1, 2]
    assert_near(
        torch.from_numpy(hessian.to_scipy() @ torch.ones(43).cpu().numpy()),
        dense.sum(1).float().cpu(),
        rtol=0,
        atol=1e-5,
    )
    assert_near(hessian @ vector, product, rtol=0, atol=0)
    eigen(hessian)
    model.last.weight.data.mul_(2)
    assert_near(eigen(hessian).eigenvalues, eigen(Hessian(model, data, LOSS)).eigenvalues)


def test_a_cache_in_float32_does_not_stay_in_the_callers_model():
    def caching(net, x):
        if not hasattr(net, "identity"):
            net.identity = torch.eye(4, dtype=x.dtype, device=x.device)
        return plain(net, x @ net.identity)

    model, data, dense, _ = problem(lambda: Net(caching, torch.bfloat16, torch.bfloat16))
    hessian, run = Hessian(model, data, LOSS), []
    hessian.on_batch = run.append
    assert true_residual(dense, eigen(hessian)) < 1.1e-4
    assert (run, model(data[0][0].bfloat16()).dtype) == ([1, 2], torch.bfloat16)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_is_widened_too():
    model, data, dense, _ = problem(MODELS["bfloat16"])
    model.first = torchscript.script(model.first)
    assert true_residual(dense, eigen(Hessian(model, data, LOSS))) < 1.1e-4


def test_the_option_of_autocast_gives_way_to_tol():
    model, data, dense, _ = problem(lambda: Net(plain, torch.float32, torch.float32))
    assert true_residual(dense, eigen(Hessian(model, data, LOSS, autocast=torch.bfloat16))) < 1.1e-4


def test_a_graph_that_an_earlier_product_kept_is_not_trusted():
    model, data, dense, _ = problem(MODELS["autocast"])
    hessian = Hessian(model, data, LOSS)
    hessian @ torch.ones(43)
    assert true_residual(dense, eigen(hessian)) < 1.1e-4
    with pytest.raises(ModelError, match=r"bfloat16.*iterator"):
        eigen(Hessian(model, iter(data), LOSS))


def test_in_bfloat16_by_request_residuals_are_true_and_rounding_is_blamed():
    model, data, dense, _ = problem(MODELS["bfloat16"])
    hessian, b = Hessian(model, data, LOSS, damping=1.0, dtype=torch.bfloat16), torch.randn(43)
    dense = dense + torch.eye(43)
    top, solved = eigen(hessian, tol=0.05), solve(hessian, b, tol=0.05)
    assert float(top.residuals[0]) == pytest.approx(true_residual(dense, top), rel=1e-2)
    assert solved.residual == pytest.approx(float((dense @ solved.solution.double() - b).norm() / b.norm()), rel=1e-2)
    with pytest.warns(RuntimeWarning, match="rounding"):
        top = eigen(hessian, on_unconverged="warn")
    assert float(top.residuals[0]) == pytest.approx(true_residual(dense, top), rel=1e-2)
    for call in (lambda: eigen(hessian), lambda: solve(hessian, b), lambda: influence(hessian, data[1])):
        with pytest.raises(ConvergenceError, match="rounding of products in bfloat16") as caught:
            call()
        assert "singular" not in caught.value.message + caught.value.hint
    estimate = trace(hessian)
    assert 0 < abs(estimate.trace - float(dense.trace())) < estimate.std_error


@pytest.mark.parametrize("name", ["bfloat16", "mixed", "checkpoint"])
def test_a_tolerance_beyond_float32_is_met_in_float64(name):
    model, data, dense, _ = problem(MODELS[name])
    assert true_residual(dense, eigen(Hessian(model, data, LOSS), tol=1e-10)) < 1.1e-10
    with pytest.raises(ModelError, match="float32 cannot show"):
        eigen(Hessian(model, data, LOSS, dtype=torch.float32), tol=1e-10)


def test_an_ill_conditioned_system_is_solved_and_only_a_singular_one_is_called_so():
    torch.manual_seed(0)
    x = torch.randn(30, 6) * torch.logspace(0, -3.5, 6) @ torch.linalg.qr(torch.randn(6, 6)).Q
    model, b = nn.Linear(6, 1, bias=False), torch.randn(6)
    solution = solve(GGN(model, (x, x[:, :1]), "mse"), b).solution
    assert (x.double().T @ x.double() @ solution / 15 - b).norm() < 1.1e-4 * b.norm()
    with pytest.raises(ConvergenceError, match="singular"):
        solve(GGN(model, (x[:3], x[:3, :1]), "mse"), b)


def test_a_parameter_that_cannot_be_reached_is_not_left_out_in_silence():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * g)

    model, data, _, _ = problem(MODELS["bfloat16"])
    bias = model.last.bias
    model.call = lambda net, x: plain(net, x) + Twice.apply(bias)
    with pytest.raises(ModelError, match="wider copy"):
        eigen(Hessian(model, data, LOSS))
