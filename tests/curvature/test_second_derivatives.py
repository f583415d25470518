"""A second derivative is right, or it is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from gradserve_curvature import DataLoss, Hessian, NotDifferentiableError, gradient
from tests.curvature.oracle import assert_close, flat, plain_gradient, randn, random_vector

pytestmark = pytest.mark.filterwarnings("error")


class Net(nn.Module):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.step, self.last = nn.Linear(4, 16), step, nn.Linear(16, 3)

    def forward(self, x):
        return self.last(self.step(self.first(x)))


def custom(function, derivative, decorate=lambda backward: backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.cosine = x.cos()
            return function(x)

        @staticmethod
        @decorate
        def backward(ctx, g):
            return derivative(ctx, g, *ctx.saved_tensors)

    return Custom.apply


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x, rate=1.0):
        return (rate * x).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)
        ctx.rate = inputs[1]

    @staticmethod
    def backward(ctx, g):
        return g * ctx.rate * ctx.saved_tensors[0], None


WRONG = {
    "once": custom(torch.sin, lambda ctx, g, x: g * x.cos(), once_differentiable),
    "numpy": custom(torch.sin, lambda ctx, g, x: g.new_tensor(g.cpu().numpy() * x.cos().cpu().numpy())),
    "detached numpy": custom(torch.sin, lambda ctx, g, x: g.new_tensor((g * x.cos()).numpy(force=True))),
    "detached input": custom(torch.sin, lambda ctx, g, x: g * x.detach().cos()),
    "detached gradient": custom(torch.sin, lambda ctx, g, x: g.detach() * x.cos()),
    "half detached": custom(lambda x: x**3, lambda ctx, g, x: 3 * g * x * x.detach()),
    "kept from forward": custom(torch.sin, lambda ctx, g, x: g * ctx.cosine),
}
own_relu = custom(F.relu, lambda ctx, g, x: g * (x > 0))
SOUND = {
    "sine": (custom(torch.sin, lambda ctx, g, x: g * x.cos()), torch.sin),
    "relu at its kink": (lambda x: own_relu(x.relu()), F.relu),
    "straight through": (custom(torch.round, lambda ctx, g, x: g), lambda x: x + (x.round() - x).detach()),
    "float32 inside": (custom(torch.sin, lambda ctx, g, x: g * x.float().cos()), torch.sin),
    "saved output": (Exp.apply, torch.exp),
    "checkpoint": (lambda x: checkpoint(torch.sin, x, use_reentrant=False), torch.sin),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("loss", ["mse", "sum"])
@pytest.mark.parametrize("name", WRONG)
def test_a_backward_that_autograd_cannot_follow_is_refused(name, loss, dtype):
    model, batch = Net(WRONG[name]).to(dtype), (randn(8, 4), randn(8, 3))
    gradient(DataLoss(model, batch, loss))
    with pytest.raises(NotDifferentiableError, match="Custom"):
        Hessian(model, batch, loss) @ random_vector(model)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-5)])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_backward_passes(name, dtype, tolerance):
    model, plain = (Net(step).to(dtype) for step in SOUND[name])
    batch, vector = (randn(500, 4), randn(500, 3)), random_vector(model)
    assert_close(Hessian(model, batch, "mse") @ vector, Hessian(plain, batch, "mse") @ vector, tolerance)


def test_a_function_before_the_chosen_parameters_does_not_matter():
    model, plain, batch = Net(WRONG["once"]).double(), Net(torch.sin).double(), (randn(8, 4), randn(8, 3))
    vector = random_vector(model.last)
    assert_close(*(Hessian(it, batch, "mse", params="last.*") @ vector for it in (model, plain)))


def test_a_derivative_that_torch_lacks_is_named():
    model = Net(lambda x: F.hardsigmoid(x) + torch.cdist(x, torch.ones(16, 16), p=3))
    with pytest.raises(NotDifferentiableError, match=r"cdist|hardsigmoid"):
        Hessian(model, (randn(8, 4), randn(8, 3)), "mse") @ random_vector(model)


def test_torchs_fused_weight_norm_is_refused_where_it_cannot_be_replaced():
    model = Net(lambda x: torch._weight_norm(x, torch.ones(8, 1), 0))
    with pytest.raises(NotDifferentiableError, match="_weight_norm"):
        Hessian(model, (randn(8, 4), randn(8, 3)), "mse") @ random_vector(model)


def test_a_reentrant_checkpoint_has_a_gradient_but_no_product():
    inner = nn.Linear(16, 16)
    model, x, y = Net(lambda x: checkpoint(inner, x, use_reentrant=True)), randn(8, 4), randn(8, 3)
    model.inner = inner
    result = gradient(DataLoss(model.double(), (x, y), "mse"))
    assert_close(flat(result.params), plain_gradient(model, lambda: F.mse_loss(model.last(inner(model.first(x))), y)))
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(NotDifferentiableError, match="reentrant"):
        Hessian(model, (x, y), "mse") @ random_vector(model)
