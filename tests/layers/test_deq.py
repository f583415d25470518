"""The DEQ's derivatives, against plain autograd through an unrolled iteration and against finite differences."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import grad
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradserve_layers import DEQ, InputError

SOLVERS = ["auto", "fixed_point", "anderson", "broyden"]


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Dense(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.linear, self.middle = nn.Linear(4, 4), middle or nn.Identity()

    def forward(self, z, x):
        return torch.tanh(0.4 * self.middle(self.linear(z) + x) + x)


class TwoScales(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 3, 2, stride=2), nn.ConvTranspose2d(3, 2, 2, stride=2)

    def forward(self, z, x):
        return [torch.tanh(0.4 * self.up(z[1]) + x[0]), torch.tanh(0.4 * self.down(z[0]) + x[1])]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        return g * b, g * a


def parts(state):
    return [state] if isinstance(state, torch.Tensor) else list(state)


def unrolled(cell, x, steps=45):
    z = torch.zeros_like(x) if isinstance(x, torch.Tensor) else [torch.zeros_like(part) for part in x]
    for _ in range(steps):
        z = cell(z, x)
    return z


def loss_of(z):
    return sum(part.sin().sum() for part in parts(z))


def derivatives(loss, inputs, orders):
    """Each order differentiates a nonlinear function of the order before."""
    found = []
    for order in range(1, orders + 1):
        found.append(grad(loss, inputs, create_graph=order < orders, retain_graph=True))
        loss = sum((0.1 * part).sin().sum() for part in found[-1])
    return found


def assert_same_derivatives(network, inputs, orders=3, **options):
    """`network` is given the way to solve a cell."""
    ours = derivatives(network(lambda cell, x: DEQ(cell, tol=1e-13, **options)(x)), inputs, orders)
    assert_close(ours, derivatives(network(unrolled), inputs, orders), rtol=1e-8, atol=1e-10)


def case(scales):
    if scales == 1:
        return Dense(), torch.randn(3, 4, requires_grad=True)
    return TwoScales(), [torch.randn(3, 2, 4, 4, requires_grad=True), torch.randn(3, 3, 2, 2, requires_grad=True)]


@pytest.mark.parametrize("scales", [1, 2])
def test_the_model_whose_backward_hook_reenters_itself(scales):
    cell, x = case(scales)
    inputs = [*parts(x), *cell.parameters()]

    # As it is published: solve, apply the cell once more, and hook that output with a solver that differentiates it.
    with torch.no_grad():
        z = unrolled(cell, x)
    z = [part.requires_grad_() for part in parts(z)]
    output = torch.cat([part.flatten(1) for part in parts(cell(z if scales > 1 else z[0], x))], 1)
    depth = []

    def hook(g):
        depth.append(None)
        if len(depth) == 10:
            raise RecursionError
        grad(output, z, g, retain_graph=True)

    output.register_hook(hook)
    with pytest.raises(RecursionError):
        loss_of(output).backward()

    expected = grad(loss_of(unrolled(cell, x)), inputs)
    recorded = []
    cell.register_forward_hook(lambda *_: recorded.append(torch.is_grad_enabled()))
    deq = DEQ(cell, tol=1e-12)
    loss_of(deq(x)).backward()
    assert_close([tensor.grad for tensor in inputs], list(expected))
    assert recorded == [True] + [False] * (deq.report.forward.evaluations - 1) + [True]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("scales", [1, 2])
def test_three_orders(scales, solver):
    cell, x = case(scales)
    assert_same_derivatives(lambda solve: loss_of(solve(cell, x)), [*parts(x), *cell.parameters()], solver=solver)


def test_finite_differences():
    def solved(weight, x):
        return DEQ(lambda z, x: torch.tanh(z @ weight + x), tol=1e-14)(x)

    def gradient(weight, x):
        return grad(loss_of(solved(weight, x)), (weight, x), create_graph=True)

    inputs = (0.3 * torch.randn(3, 3)).requires_grad_(), torch.randn(2, 3, requires_grad=True)
    assert torch.autograd.gradcheck(solved, inputs)
    assert torch.autograd.gradgradcheck(solved, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(gradient, inputs, fast_mode=True)


def test_a_closure_and_an_input_that_come_from_the_same_weight():
    weight, data = (0.2 * torch.randn(4, 4)).requires_grad_(), torch.randn(3, 4)
    context = (data @ weight).cos()

    def cell(z, x):
        return torch.tanh(z @ weight.T * context + x)

    assert_same_derivatives(lambda solve: loss_of(solve(cell, context @ weight)), [weight, context])


def test_several_calls_with_other_weights_before_one_backward():
    cell, x = case(1)
    other = {name: (0.5 * p).detach().requires_grad_() for name, p in cell.named_parameters()}

    def swapped(z, x):
        return torch.func.functional_call(cell, other, (z, x))

    inputs = [x, *cell.parameters(), *other.values()]
    assert_same_derivatives(lambda solve: loss_of(solve(cell, solve(swapped, solve(cell, x)))), inputs, orders=2)


def test_a_scale_that_is_unused_constant_or_the_input_itself():
    weight, x = torch.randn(4, requires_grad=True), torch.randn(3, 4, requires_grad=True)

    def cell(z, x):
        return (0.3 * z[0] * z[1].cos() + weight * z[2]).tanh(), x[0], x[0].new_ones(3, 4), z[0].sin()

    assert_same_derivatives(lambda solve: loss_of(solve(cell, [x] * 4)[0]), [weight, x])


@pytest.mark.parametrize("cached", [False, True])
def test_parametrized_weights(cached):
    cell, x = case(1)
    parametrizations.orthogonal(cell.linear)

    def network(solve):
        if not cached and solve is not unrolled:
            return loss_of(solve(cell, x))
        with parametrize.cached():
            return loss_of(solve(cell, x))

    assert_same_derivatives(network, [x, *cell.parameters()], orders=2)


def test_a_custom_function_of_a_parameter():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(0.5 * torch.rand(3, 4))

        def forward(self, z, x):
            return torch.tanh(Product.apply(z, self.gain) + x)

    cell = Cell()
    assert_same_derivatives(lambda solve: loss_of(solve(cell, cell.gain.exp())), [cell.gain])


def test_a_custom_function_of_a_closure_has_one_derivative_and_refuses_a_second():
    gain, x = (0.5 * torch.rand(3, 4)).requires_grad_(), torch.randn(3, 4)

    def cell(z, x):
        return torch.tanh(Product.apply(z, gain) + x)

    assert_same_derivatives(lambda solve: loss_of(solve(cell, x)), [gain], orders=1)
    with pytest.raises(InputError, match="no second derivative"):
        grad(DEQ(cell)(x).sum(), gain, create_graph=True)
    assert_same_derivatives(
        lambda solve: loss_of(solve(lambda z, x: torch.tanh(Product.apply(z, gain.view_as(gain)) + x), x)), [gain]
    )


def test_a_cell_that_mixes_the_samples():
    mixing, x = torch.randn(3, 3).softmax(1).requires_grad_(), torch.randn(3, 4, requires_grad=True)
    assert_same_derivatives(lambda solve: solve(lambda z, x: (0.5 * mixing @ z + x).sin(), x)[0].sum(), [mixing, x])


def test_a_deq_inside_a_cell():
    inner, x = case(1)

    def network(solve):
        solve = solve if solve is not unrolled else lambda cell, x: unrolled(cell, x, 25)
        return loss_of(solve(lambda z, x: solve(inner, 0.2 * z + x), x))

    assert_same_derivatives(network, [x, inner.linear.weight], orders=2)


def test_subsets_unused_parameters_and_several_vectors():
    cell, x = case(1)
    cell.unused = nn.Parameter(torch.ones(1))
    inputs = [cell.linear.weight, cell.unused]
    found = []
    for z in DEQ(cell, tol=1e-13)(x), unrolled(cell, x):
        first, nothing = grad(loss_of(z), inputs, create_graph=True, allow_unused=True)
        assert nothing is None
        found.append([grad(first, [x, cell.linear.bias], v, retain_graph=True) for v in (torch.eye(4), first.detach())])
    assert_close(*found)


def test_backward_accumulates_second_derivatives_and_runs_each_hook_once():
    cell, x = case(1)
    cell.linear.weight.register_hook(lambda g: 2 * g)
    found = []
    for z in DEQ(cell, tol=1e-13)(x), unrolled(cell, x):
        cell.zero_grad()
        (loss_of(z) + grad(loss_of(z), cell.linear.weight, create_graph=True)[0].square().sum()).backward()
        found.append([p.grad for p in cell.parameters()])
    assert_close(*found)


def test_the_output_may_change_in_place():
    cell, x = case(1)
    assert_same_derivatives(
        lambda solve: loss_of((solve(cell, x) * 1 if solve is unrolled else solve(cell, x)).relu_()), [x]
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(reentrant):
    cell, x = case(1)
    loss_of(checkpoint(DEQ(cell, tol=1e-12), x, use_reentrant=reentrant)).backward()
    assert_close(x.grad, grad(loss_of(unrolled(cell, x)), x)[0])


class MaskedOnce(nn.Module):
    def __init__(self, draws_each_time):
        super().__init__()
        self.mask, self.draws_each_time = None, draws_each_time

    def forward(self, z, x):
        if self.mask is None:
            self.mask = torch.rand_like(z)
        self.noise = torch.rand_like(z) if self.draws_each_time else 1
        return torch.tanh(z / 4 + x * self.mask * self.noise)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("draws_each_time", [False, True])
def test_no_number_is_drawn_twice_by_a_cell_that_keeps_its_mask(draws_each_time, context):
    deq, x, drawn = DEQ(MaskedOnce(draws_each_time)), torch.ones(2, 3, requires_grad=True), []
    for _ in range(3):
        deq.cell.mask = None
        with context():
            z = deq(x)
        assert_close(z, torch.tanh(z / 4 + x * deq.cell.mask * deq.cell.noise), rtol=1e-4, atol=1e-4)
        drawn += [deq.cell.mask, *[deq.cell.noise] * draws_each_time, torch.rand_like(x)]
    values = torch.cat(drawn).flatten().tolist()
    assert len(set(values)) == len(values)


def test_dropout_keeps_one_mask():
    cell, x = Dense(nn.Dropout(0.3)), torch.randn(3, 4, requires_grad=True)
    after = []

    def masked(z, x):
        torch.manual_seed(1)
        return cell(z, x)

    def network(solve):
        torch.manual_seed(1)
        z = solve(masked if solve is unrolled else cell, x)
        after.append(torch.rand(1))
        return loss_of(z)

    assert_same_derivatives(network, [x, *cell.parameters()])
    assert after[0] == after[1]


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("records", [False, True])
def test_batch_norm_updates_once(records, as_function):
    cell, x = Dense(nn.BatchNorm1d(4)), torch.randn(16, 4, requires_grad=True)
    once, free = copy.deepcopy(cell), copy.deepcopy(cell)
    deq = DEQ((lambda z, x: cell(z, x)) if as_function else cell, tol=1e-13)
    with torch.set_grad_enabled(records):
        states = [deq(x), deq(2 * x)]
    if records:
        expected = loss_of([unrolled(free, x), unrolled(free, 2 * x)])
        assert_close(derivatives(loss_of(states), [x], 2), derivatives(expected, [x], 2))
    once(states[0], x), once(states[1], 2 * x)
    assert_close(cell.state_dict(), once.state_dict())


@pytest.mark.parametrize("normalise", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_takes_one_power_step(normalise):
    cell, x = case(1)
    normalise(cell.linear)
    once = copy.deepcopy(cell)
    z = DEQ(cell, tol=1e-13)(x)
    assert_close(once(z, x), z)
    assert_close(cell.state_dict(), once.state_dict())
    expected = grad(loss_of(unrolled(once.eval(), x)), list(once.parameters()))
    assert_close(grad(loss_of(z), list(cell.parameters())), expected)


def test_the_jacobian_penalty_and_its_derivatives():
    cell, x = case(1)
    inputs = [x, *cell.parameters()]
    deq = DEQ(cell, tol=1e-13)
    deq(x)
    torch.manual_seed(1)
    ours = deq.jacobian_penalty(probes=3)

    z = unrolled(cell, x)
    torch.manual_seed(1)
    products = [grad(cell(z, x), z, torch.randn(3, 4), create_graph=True)[0] for _ in range(3)]
    expected = torch.stack(products).square().mean()
    assert_close(ours, expected)
    assert_close(derivatives(ours, inputs, 2), derivatives(expected, inputs, 2))


@settings(max_examples=30)
@given(
    solver=st.sampled_from(SOLVERS),
    scales=st.lists(st.sampled_from([0.0, 1e-30, 1e-20, 1e-9, 1e-3, 1.0]), min_size=1, max_size=5),
    width=st.integers(1, 12),
    seed=st.integers(0, 99),
)
def test_each_sample_has_its_own_accuracy_at_any_scale(solver, scales, width, seed):
    torch.manual_seed(seed)
    weight = torch.randn(width, width)
    weight *= 0.7 / torch.linalg.matrix_norm(weight, 2)
    x = torch.randn(len(scales), width).float().requires_grad_()
    cotangent = torch.randn(x.shape) * torch.tensor(scales)[:, None]
    DEQ(lambda z, x: z @ weight.float() + x, solver=solver)(x).backward(cotangent.float())
    expected = cotangent @ torch.linalg.inv(torch.eye(width) - weight).T
    assert ((x.grad - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)).all()
