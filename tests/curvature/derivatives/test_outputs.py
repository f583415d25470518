"""Outputs, Jacobian-vector products and Jacobians, against finite differences in float64."""

import copy
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from gradserve_curvature import (
    DataError,
    DataLoss,
    DataOutput,
    Hessian,
    ModelError,
    NonFiniteError,
    NotDifferentiableError,
    forward,
    gradient,
    jacobian,
    jvp,
)
from gradserve_curvature._linear import basis as _basis
from gradserve_curvature._linear import transpose as _transpose
from gradserve_layers import DEQ, AdditiveCoupling, Reversible, interp1d
from tests.curvature.oracle import assert_near
from tests.sandbox.checking.checked_models import Cube


class Of(nn.Module):
    """`function(self, *inputs)`, with the given layers as attributes."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class OnceCube(Cube):
    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


class NumpyCube(Cube):
    @staticmethod
    def backward(ctx, g):
        return g.new_tensor(3 * ctx.saved_tensors[0].numpy(force=True) ** 2 * g.numpy(force=True))


def force(m, x):
    x = x.requires_grad_()
    return torch.autograd.grad(m.a(x).tanh().sum(), x, create_graph=True)[0]


def detached_by_hook(m, x):
    h = m.a(x)
    inner = h.sin()
    if inner.requires_grad:
        inner.register_hook(lambda g: None if g is None else g.detach())
    return h + inner


def around(function):
    return lambda: Of(lambda m, x: function(m.a(x)), a=nn.Linear(4, 12))


def small():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh())


def deq():
    return DEQ(Of(lambda m, z, x: (0.3 * m.a(z) + x).tanh(), a=nn.Linear(4, 4)), tol=1e-13)


def convolutions():
    return nn.Sequential(nn.Conv2d(1, 4, 2), nn.GroupNorm(2, 4), nn.ReLU(True), nn.Conv2d(4, 4, 1), nn.Dropout())


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.3, "gelu", batch_first=True), 1)


SOUND = {
    "narrow": (lambda: nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, 2)), (4,)),
    "wide": (lambda: nn.Sequential(nn.Linear(2, 9), nn.Dropout(0.4), nn.Softmax(1)), (2,)),
    "convolution": (convolutions, (1, 3, 2)),
    "attention": (encoder, (3, 4)),
    "lstm": (lambda: Of(lambda m, x: m.a(x)[0], a=nn.LSTM(1, 4, 2, batch_first=True, dropout=0.3)), (3, 1)),
    "gru": (lambda: Of(lambda m, x: m.a(x)[0], a=nn.GRU(2, 1, batch_first=True)), (3, 2)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (4,)),
    "deq": (deq, (4,)),
    "wide deq": (lambda: nn.Sequential(nn.Linear(1, 4), deq()), (1,)),
    "reversible": (lambda: Reversible(*[AdditiveCoupling(small(), small()) for _ in range(2)]), (4,)),
    "wide reversible": (lambda: nn.Sequential(nn.Linear(1, 4), Reversible(AdditiveCoupling(small(), small()))), (1,)),
    "interp1d": (around(lambda h: interp1d(torch.arange(8.0).double(), h[:, :8], 3 * h[:, 8:] + 3)), (4,)),
    "custom": (around(Cube.apply), (4,)),
    "checkpoint": (around(lambda h: checkpoint(lambda h: F.dropout(h).sin(), h, use_reentrant=False)), (4,)),
    "shared shift": (around(lambda h: (h - h.max()).softmax(1)), (4,)),
    "own autograd": (lambda: Of(force, a=nn.Linear(4, 3)), (4,)),
    "a number for each": (around(lambda h: h.square().sum(1)), (4,)),
}
MIXING = {"batch norm": (lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()), (4,))}
FIRST_ORDER_ONLY = {
    "once": (around(lambda h: h + OnceCube.apply(h)), (4,)),
    "numpy": (around(lambda h: h + NumpyCube.apply(h)), (4,)),
    "hook": (lambda: Of(detached_by_hook, a=nn.Linear(4, 12)), (4,)),
    "reentrant": (around(lambda h: checkpoint(torch.sin, h, use_reentrant=True)), (4,)),
    "no double backward": (around(lambda h: torch.cdist(h, torch.eye(12).double(), p=3)), (4,)),
}


def build(case, seed=0):
    torch.manual_seed(seed)
    factory, shape = (SOUND | MIXING | FIRST_ORDER_ONLY)[case]
    return factory().double(), torch.randn(3, *shape, dtype=torch.float64)


def run(function, model, data, *args, **options):
    results = []
    function(DataOutput(model, data, **options), results.append, *args)
    return results


def output_of(model, x):
    return run(forward, model, x)[0].output


def slope(model, x, dx, v=None, h=1e-6):
    """Central differences, on copies."""

    def at(step):
        moved = copy.deepcopy(model)
        for name, parameter in moved.named_parameters() if v else ():
            parameter.data += step * v[name]
        return output_of(moved, x + step * dx)

    return (at(h) - at(-h)) / (2 * h)


def directions(model, x):
    return {name: torch.randn_like(it) for name, it in model.named_parameters()}, torch.randn_like(x)


def close(found, expected):
    assert_near(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("case", SOUND | MIXING)
def test_a_product_is_the_slope_of_the_output(monkeypatch, case):
    monkeypatch.setattr(_transpose, "MAX_ENTRIES", 0)  # the slow way would hide a fault in the fast one
    model, x = build(case)
    v, dx = directions(model, x)
    (result,) = run(jvp, model, x, v, dx)
    close(result.output, output_of(model, x))
    close(result.derivative, slope(model, x, dx, v))


@pytest.mark.parametrize("case", ["attention", "lstm", "gru", "convolution", "reversible", "batch norm"])
def test_the_kernels_of_float32_give_the_transpose_of_the_gradient(monkeypatch, case):
    monkeypatch.setattr(_transpose, "MAX_ENTRIES", 0)
    model, x = (it.float() for it in build(case))
    (result,) = run(jvp, model, x, None, x)
    u = torch.randn_like(result.output)
    expected = gradient(DataLoss(model, (x, u), "vjp", wrt="input"))
    assert_near(result.output, output_of(model, x))
    assert_near((result.derivative * u).sum(), (expected.input * x).sum(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("case", SOUND | FIRST_ORDER_ONLY)
def test_a_jacobian_holds_each_samples_slopes(case):
    model, x = build(case)
    found = run(jacobian, model, x)[0].derivative
    assert found.shape == (*output_of(model, x).shape, *x.shape[1:])
    for sample in range(len(x)):
        dx = torch.zeros_like(x)
        dx[sample].normal_()
        close(torch.tensordot(found[sample], dx[sample], x.ndim - 1), slope(model, x, dx)[sample])


@pytest.mark.parametrize("case", FIRST_ORDER_ONLY)
def test_a_backward_that_autograd_cannot_follow_gives_no_silent_zero(case):
    model, x = build(case)
    v, dx = directions(model, x)
    close(run(jvp, model, x, v, dx)[0].derivative, slope(model, x, dx, v))


@pytest.mark.parametrize("case", ["once", "hook"])
def test_such_a_backward_is_refused_for_a_large_output(case):
    model, _ = build(case)
    x = torch.randn(500, 4, dtype=torch.float64)
    with pytest.raises(NotDifferentiableError):
        run(jvp, model, x, None, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_clipped_gradient_has_no_product(dtype):
    def clipped(m, x):
        y = 2 * x
        y.register_hook(lambda g: g.clamp(-0.1, 0.1))
        return y

    torch.manual_seed(0)
    x = torch.randn(5, 4).to(dtype)
    with pytest.raises(NotDifferentiableError, match="not linear"):
        run(jvp, Of(clipped), x, None, x)


@pytest.mark.parametrize("seed", range(8))
def test_rounding_in_bfloat16_is_not_taken_for_a_fault(seed):
    torch.manual_seed(seed)
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.LayerNorm(64)) for _ in range(6))
    model, x, direction = nn.Sequential(*blocks).bfloat16(), *torch.randn(2, 32, 64).bfloat16()
    found = run(jvp, model, x, None, direction)[0].derivative
    expected = torch.autograd.functional.jvp(model.double(), x.double(), direction.double())[1]
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("seed", range(6))
def test_every_kind_sees_the_same_function(seed):
    """The masks are those of a gradient and of a Hessian, whatever the layers, the seed and the batch's number."""
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    makers = [encoder, lambda: nn.Dropout(0.5), lambda: nn.BatchNorm1d(3), lambda: nn.Linear(4, 4), nn.RReLU]
    layers = [make() for make in chooser.choices(makers, k=3)]
    model = nn.Sequential(nn.Linear(4, 4), *layers, Of(lambda m, x: x * random.random())).double()
    options = {"seed": chooser.randrange(100), "first_batch": chooser.randrange(100)}
    data = [(torch.randn(n, 3, 4).double(), torch.randn(n, 3, 4).double()) for n in (2, 5)]
    v, u = directions(model, data[0][0])[0], torch.cat([it for _, it in data])
    expected = gradient(DataLoss(model, data, "vjp", **options))

    results = []
    buffers = forward(DataOutput(model, data, **options), results.append)
    products = run(jvp, model, data, v, **options)
    close(buffers, expected.buffers)
    for found in (results, products):
        close(float((torch.cat([it.output for it in found]) * u).sum()), expected.loss)
    close(Hessian(model, data, "vjp", **options).product(v).loss, expected.loss)
    close((torch.cat([it.derivative for it in products]) * u).sum(), sum((expected.params[k] * v[k]).sum() for k in v))


def test_the_output_and_the_buffers_are_those_of_a_training_loop():
    model, x = build("batch norm")
    twin, before, results = copy.deepcopy(model), copy.deepcopy(model.state_dict()), []
    buffers = forward(DataOutput(model, [x, 2 * x, x + 1]), results.append)
    close([it.output for it in results], [twin(it) for it in (x, 2 * x, x + 1)])
    close(buffers, dict(twin.named_buffers()))
    close(jvp(DataOutput(model, [x, 2 * x, x + 1]), results.append, directions(model, x)[0]), buffers)
    close(model.state_dict(), before)
    assert forward(DataOutput(model.eval(), x), results.append) is None


def test_padded_positions_do_not_depend_on_what_requires_a_gradient():
    torch.manual_seed(0)
    padding, x = torch.tensor([[False, False, True], [False, False, False]]), torch.randn(2, 3, 4)
    model = Of(lambda m, x: m.a(x, src_key_padding_mask=padding), a=encoder()).eval()
    expected = model(x)
    assert_near(output_of(model.requires_grad_(False), x), expected)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_product_that_cancels_raises_no_alarm():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 30), nn.BatchNorm1d(30)), torch.randn(200, 4)
    assert run(jvp, model, x, [torch.randn(30)], params="0.bias")[0].derivative.abs().max() < 1e-4


def test_a_product_stops_where_the_gradient_does():
    def stopped(m, x):
        with torch.no_grad():
            constant = x.square()
        return x * constant

    x = torch.randn(3, 2).double()
    close(run(jvp, Of(stopped), x, None, torch.ones_like(x))[0].derivative, x.square())


def test_outputs_and_inputs_nest():
    @dataclass
    class Parts:
        product: torch.Tensor
        again: torch.Tensor
        best: torch.Tensor
        nothing: None = None

    def several(m, a, steps, b):
        product = a * b * steps
        return Parts(product, product, a.argmax(1)), product.sum()

    a, b, steps = torch.randn(3, 2).double(), torch.randn(3, 1).double(), torch.tensor([[1], [2], [3]])
    batch = {"input": (a, steps, b)}
    (result,) = run(jvp, Of(several), batch, None, (torch.ones_like(a), None, torch.zeros_like(b)))
    assert list(result.output[0]) == ["product", "again", "best", "nothing"]
    tangent = (b * steps).expand(3, 2)
    close(result.derivative, ({"product": tangent, "again": tangent}, tangent.sum()))
    with pytest.warns(UserWarning, match="Left 'output/1' out"):
        found = run(jacobian, Of(several), batch)[0].derivative
    blocks = (torch.diag_embed(tangent), None, (a * steps)[..., None])
    close(found, ({"product": blocks, "again": blocks}, None))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [2, 20])
def test_a_jacobian_is_refused_where_samples_interact(dtype, width):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width)).to(dtype), torch.randn(9, 4)
    with pytest.raises(ModelError, match=r"layer 1 \(BatchNorm1d\)"):
        run(jacobian, model, x)
    expected = (model[0].weight / (1 + 1e-5) ** 0.5).expand(9, -1, -1)
    assert_near(run(jacobian, model.eval(), x)[0].derivative, expected)


@pytest.mark.parametrize(("source", "sink"), [(0, 4), (4, 0), (1, 3), (6, 2)])
def test_one_weak_link_between_two_samples_is_found(source, sink):
    mix = torch.eye(7)
    mix[sink, source] = 1e-3
    with pytest.raises(ModelError, match=f"sample {source}'s input"):
        run(jacobian, Of(lambda m, x: mix @ x), torch.randn(7, 3))


@pytest.mark.parametrize(("shape", "passes"), [((40, 3), 3), ((3, 40), 3)])
def test_a_jacobian_takes_the_shorter_side_in_bounded_chunks(monkeypatch, shape, passes):
    model, x, calls = nn.Linear(*shape), torch.randn(5, shape[0]), []
    joined_rows = _basis.joined_rows
    monkeypatch.setattr(_basis, "joined_rows", lambda *args: calls.append(1) or joined_rows(*args))
    for budget, expected in ((2**20, 1), (1, passes)):
        calls.clear()
        monkeypatch.setattr(_basis, "CHUNK_BYTES", budget)
        close(run(jacobian, model, x)[0].derivative, model.weight.expand(5, -1, -1))
        assert len(calls) == expected


def test_what_has_no_answer_says_why():
    x = torch.randn(3, 4)
    with pytest.raises(DataError, match="integers have no derivative"):
        run(jacobian, nn.Embedding(5, 2), torch.arange(3))
    with pytest.raises(NotDifferentiableError, match="no floats"):
        run(jvp, Of(lambda m, x: x.argmax(1)), x, None, x)
    with pytest.raises(ModelError, match="one row for each sample"):
        run(jacobian, Of(lambda m, x: x.sum(0)), x)
    with pytest.raises(NonFiniteError, match=r"Batch 1 gives NaN.*that of 1 \(Of\)"):
        run(forward, nn.Sequential(nn.Identity(), Of(lambda m, x: x.log()), nn.Tanh()), [x.abs(), x, x])
    with pytest.raises(NonFiniteError, match="The Jacobian of batch 0"):
        run(jacobian, Of(lambda m, x: x.sqrt()), 0 * x.abs())
    with pytest.raises(NonFiniteError, match="product of batch 0"):
        run(jvp, Of(lambda m, x: x.sqrt()), 0 * x.abs(), None, x)
    with pytest.raises(DataError, match="input_vector has shape"):
        run(jvp, nn.Tanh(), x, None, torch.randn(4, 4))
    with pytest.warns(UserWarning, match="does not reach 'input'"):
        assert not run(jvp, Of(lambda m, x: x.detach()), x, None, x)[0].derivative.any()
