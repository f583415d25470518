"""Phantom gradients, intermediate states, the spectral radius, options for one call, and what a DEQ refuses."""

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from gradserve_layers import DEQ, ConvergenceError, InputError
from tests import torchscript
from tests.layers.test_deq import Dense, case, loss_of, parts, seeded_float64, unrolled

__all__ = ["seeded_float64"]


def applied(cell, z, x, times):
    z = z.detach() if isinstance(z, torch.Tensor) else [part.detach() for part in z]
    for _ in range(times):
        z = cell(z, x)
    return z


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("scales", [1, 2])
def test_phantom_gradients_are_those_of_a_few_unrolled_steps(scales, steps):
    cell, x = case(scales)
    deq, inputs = DEQ(cell, tol=1e-13, phantom_steps=steps), [*parts(x), *cell.parameters()]
    assert_close(grad(loss_of(deq(x)), inputs), grad(loss_of(applied(cell, unrolled(cell, x), x, steps)), inputs))
    assert (deq.report.backward.solver, deq.report.backward.converged) == ("phantom", False)


@pytest.mark.parametrize("phantom_steps", [None, 2])
@pytest.mark.parametrize("scales", [1, 2])
def test_losses_on_intermediate_states(scales, phantom_steps):
    cell, x = case(scales)
    inputs, counts = [*parts(x), *cell.parameters()], [1, 3, 4]
    *states, z = DEQ(cell, tol=1e-13)(x, states_at=counts, phantom_steps=phantom_steps)
    assert_close(z, unrolled(cell, x))
    for state, count in zip(states, counts, strict=True):
        kept = min(phantom_steps or count, count)
        expected = applied(cell, unrolled(cell, x, count - kept), x, kept)
        assert_close(state, expected)
        assert_close(*(grad(loss_of(it), inputs, retain_graph=True) for it in (state, expected)))


def test_intermediate_states_leave_the_buffers_to_the_fixed_point():
    deq = DEQ(Dense(nn.BatchNorm1d(4, eps=1.0)))
    loss_of(deq(torch.randn(8, 4), states_at=[2, 3])).backward()
    assert deq.cell.middle.num_batches_tracked == 1


@pytest.mark.parametrize("mixes", [False, True])
def test_the_spectral_radius_is_that_of_the_dense_jacobian(mixes):
    weight, x = torch.randn(4, 4) / 3, torch.randn(5, 4)
    weight -= weight.T.clone()  # complex pairs
    mixing = torch.eye(5)
    mixing[1, 3] = mixing[3, 1] = 0.5 * mixes

    def cell(z, x):
        return torch.tanh(mixing @ z @ weight + x)

    deq = DEQ(cell, tol=1e-12)
    z = deq(x)
    dense = jacobian(lambda z: cell(z, x), z).cpu()
    blocks = dense.view(1, 20, 20).expand(5, -1, -1) if mixes else dense.diagonal(dim1=0, dim2=2).movedim(2, 0)
    assert_close(deq.spectral_radius().cpu(), torch.linalg.eigvals(blocks).abs().amax(1))


def test_the_spectral_radius_of_a_wide_state_is_close():
    weight = torch.randn(300, 300) / 25
    deq = DEQ(lambda z, x: z @ weight + x)
    deq(torch.randn(2, 300))
    expected = torch.linalg.eigvals(weight.cpu()).abs().max()
    assert_close(deq.spectral_radius().cpu(), expected.expand(2), rtol=0.03, atol=0)


def test_options_hold_for_one_call_and_its_backward_pass():
    cell, x = case(1)
    deq = DEQ(cell)
    z = deq(x, tol=1e-12, solver="broyden", backward_max_iter=2)
    assert (deq.report.forward.solver, deq.tol) == ("broyden", 1e-5)
    assert deq.report.forward.residual <= 1e-12
    deq(x).sum().backward()
    with pytest.raises(ConvergenceError, match="backward solve"):
        z.sum().backward()
    with pytest.raises(InputError, match="no option `f_tol`"):
        deq(x, f_tol=1)
    with pytest.raises(InputError, match="states_at"):
        deq(x, states_at=[3, 2])


@pytest.mark.parametrize("method", ["jacobian_penalty", "spectral_radius"])
def test_a_question_after_the_backward_pass_says_so(method):
    cell, x = case(1)
    deq = DEQ(cell)
    deq(x).sum().backward()
    with pytest.raises(InputError, match=rf"{method}\(\) needs the graph"):
        getattr(deq, method)()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda deq, x: torch.func.grad(lambda x: deq(x).sum())(x),
        lambda deq, x: torch.func.jvp(deq, (x,), (x,)),
        lambda deq, x: torch.vmap(deq)(x),
        lambda deq, x: jacobian(deq, x, vectorize=True),
        lambda deq, x: torch.vmap(lambda v, z: grad(z[0], x, v, retain_graph=True), (0, None))(x[None], [deq(x)]),
        lambda deq, x: torchscript.trace(deq, x),
        lambda deq, x: torch.fx.symbolic_trace(nn.Sequential(deq)),
        lambda deq, x: make_fx(lambda x: deq(x))(x),
        lambda deq, x: torch.export.export(deq, (x.detach(),)),
    ],
)
def test_transforms_and_traces_are_refused_by_name(use):
    cell, x = case(1)
    with pytest.raises(InputError, match="A DEQ"):
        use(DEQ(cell), x)


@pytest.mark.cpu_only("the compiler does not know the stand-in")
def test_the_compiler_leaves_it_out():
    cell, x = case(1)
    compiled = torch.compile(nn.Sequential(DEQ(cell, tol=1e-12), nn.Tanh()), backend="aot_eager")
    assert_close(grad(compiled(x).sum(), x), grad(unrolled(cell, x).tanh().sum(), x))
