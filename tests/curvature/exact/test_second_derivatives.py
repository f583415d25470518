"""A second derivative is right, or it is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from gradserve_curvature import DataLoss, Hessian, NotDifferentiableError, gradient
from tests.curvature.oracle import assert_close, flat, plain_gradient, randn, random_vector

pytestmark = pytest.mark.filterwarnings("error", "ignore:The loss does not reach .*bias", "ignore:.*torch.jit")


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
    model = Net(lambda x: x * F.multi_margin_loss(x, torch.zeros(8, dtype=torch.long)))
    with pytest.raises(NotDifferentiableError, match="multi_margin_loss"):
        Hessian(model, (randn(8, 4), randn(8, 3)), "mse") @ random_vector(model)


def slopes(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


def penalty(model, x):
    return slopes(model, x).square().mean()


def gradient_of(model, x, objective, **options):
    return flat(gradient(DataLoss(model.double(), x, objective=objective, **options)).params)


@pytest.mark.parametrize("name", WRONG)
def test_a_gradient_penalty_through_such_a_backward_is_refused(name):
    with pytest.raises(RuntimeError, match="requires grad" if name == "numpy" else "Custom"):
        gradient_of(Net(WRONG[name]), randn(8, 4), penalty)


@pytest.mark.parametrize("name", SOUND)
def test_a_gradient_penalty_through_a_sound_backward_passes(name):
    x = randn(8, 4)
    assert_close(*(gradient_of(Net(step), x, penalty) for step in SOUND[name]), 1e-5)


def test_a_backward_that_is_not_differentiated_again_is_not_refused():
    def logs_its_slopes(model, x):
        return model(x).square().mean() * slopes(model, x).detach().norm()

    def has_fixed_features(step):
        return lambda model, x: penalty(lambda x: model(step(x)), x) + model(x).sum()

    x, stashing = randn(8, 4), WRONG["kept from forward"]
    assert_close(*(gradient_of(Net(step), x, logs_its_slopes) for step in (stashing, torch.sin)))
    assert_close(*(gradient_of(Net(torch.tanh), x, has_fixed_features(step)) for step in (stashing, torch.sin)))


def bound_to_its_model(stashes):
    """It needs a tensor that only the model's own call brings, so it cannot be tried alone."""
    waiting = []

    class Bound(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.rate = waiting.pop()
            ctx.cosine = (ctx.rate * x).cos()
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return (ctx.rate * x).sin()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.rate * (ctx.cosine if stashes else (ctx.rate * ctx.saved_tensors[0]).cos())

        jvp = backward

    return lambda x: waiting.append(2.0) or Bound.apply(x)


def by_forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent.square().mean()


WHOLE = {
    "product": lambda model, x: Hessian(model, x, "sum") @ flat(list(model.parameters())).detach(),
    "product by the input": lambda model, x: Hessian(model, x, "sum", wrt="input") @ x,
    "penalty": lambda model, x: flat(gradient(DataLoss(model, x, objective=penalty)).params),
    "forward mode": lambda model, x: flat(gradient(DataLoss(model, x, objective=by_forward_mode)).params),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", WHOLE)
def test_a_function_that_cannot_be_tried_alone_is_judged_by_the_whole_result(name, dtype):
    x = randn(8, 4).to(dtype)
    sound, plain = (Net(step).to(dtype) for step in (bound_to_its_model(stashes=False), lambda x: (2 * x).sin()))
    assert_close(WHOLE[name](sound, x), WHOLE[name](plain, x), 1e-4)
    assert_close(flat(list(sound.parameters())), flat(list(plain.parameters())), 0)
    with pytest.raises(NotDifferentiableError, match=r"Bound.*off finite differences"):
        WHOLE[name](Net(bound_to_its_model(stashes=True)).to(dtype), x)


def test_a_reentrant_checkpoint_has_a_gradient_but_no_product():
    inner = nn.Linear(16, 16)
    model, x, y = Net(lambda x: checkpoint(inner, x, use_reentrant=True)), randn(8, 4), randn(8, 3)
    model.inner = inner
    result = gradient(DataLoss(model.double(), (x, y), "mse"))
    assert_close(flat(result.params), plain_gradient(model, lambda: F.mse_loss(model.last(inner(model.first(x))), y)))
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(NotDifferentiableError, match="reentrant"):
        Hessian(model, (x, y), "mse") @ random_vector(model)
