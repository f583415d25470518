"""Taps where one backward pass runs others, and under torch's transforms. The oracle is the computation written out."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradserve_layers import DEQ, AdditiveCoupling, InputError, Reversible, Taps
from gradserve_layers._rehearsal import rehearsal
from tests import torchscript

WRAPPERS = {
    "plain": lambda f, h: f(h),
    "reentrant": lambda f, h: checkpoint(f, h, use_reentrant=True),
    "recomputed": lambda f, h: checkpoint(f, h, use_reentrant=False),
    "twice": lambda f, h: checkpoint(lambda h: checkpoint(f, h + 0, use_reentrant=True), h, use_reentrant=True),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad|Using backward.. with create_graph")
        yield


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(WRAPPERS)), min_size=1, max_size=3))
def test_what_checkpoints_read_gets_the_whole_gradient(wrappers):
    x, w, taps = leaf(3), leaf(3), Taps()

    def loss(wrappers, watch):
        h, shifted, unused = x, watch(w + 1, name="shifted"), watch(w + 2, name="unused")
        watch(w, name="w")
        for wrapper in wrappers:
            h = WRAPPERS[wrapper](lambda h: (h * w + shifted).sin(), h)
        return h.sum(), [shifted, unused, w]

    expected = torch.autograd.grad(*loss(["plain"] * len(wrappers), lambda it, name: it), materialize_grads=True)
    taps.attach(loss(wrappers, taps.watch)[0]).backward()
    assert_close(dict(taps.grads), dict(zip(["shifted", "unused", "w"], expected, strict=True)))
    assert taps.unreached == ["unused"]


def test_a_checkpoint_that_reads_a_view_after_a_change_in_place():
    x, w, taps = leaf(3), leaf(2, 3), Taps()
    row = taps.watch((w + 1)[0], name="row").add_(1)
    taps.attach(WRAPPERS["reentrant"](lambda h: h * row, x).sum()).backward()
    assert_close(taps.grads["row"], x)
    assert taps.unreached == []


def test_a_hook_cannot_take_its_gradient_in_parts_and_the_next_step_is_sound():
    x, w, taps = leaf(3), leaf(3), Taps()
    taps.watch(w, lambda grad: grad.clamp(-1, 1), "w")
    failed = taps.attach(WRAPPERS["reentrant"](lambda h: h * w, x).sum())
    with pytest.raises(InputError, match=r"'w'.*in parts"):
        failed.backward()
    taps.watch(w, name="w")
    taps.attach(WRAPPERS["reentrant"](lambda h: h * w, x).sum()).backward()
    assert_close(taps.grads["w"], x)


def test_a_watch_that_only_a_checkpoint_reads_is_not_taken_for_abandoned():
    x, w, taps = leaf(3), leaf(3), Taps()
    first, second = (taps.watch(w + step, name="h") for step in (1, 2))
    with pytest.raises(InputError, match=r"'h' looked abandoned"):
        taps.attach(WRAPPERS["reentrant"](lambda h: h * first * second, x).sum()).backward()


class Cell(nn.Module):
    def __init__(self, watch, in_place=False):
        super().__init__()
        self.fc, self.watch, self.in_place = nn.Linear(4, 4, dtype=torch.float64), watch, in_place

    def forward(self, z, x):
        h = self.watch(self.fc(z), name="h")
        return torch.tanh(0.4 * (h.tanh_() if self.in_place else h.tanh()) + self.watch(x * 2, name="injected"))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("use", ["plain", "create_graph", "penalty", "both", "gradient_penalty", "checkpoint"])
def test_taps_in_and_around_a_cell_agree_with_the_gradients_behind_them(use, in_place):
    taps, x = Taps(), leaf(2, 3, 4)
    deq = DEQ(Cell(taps.watch, in_place), tol=1e-11)
    taps.watch(deq.cell.fc.weight, name="weight")
    loss = WRAPPERS["recomputed" if use == "checkpoint" else "plain"](deq, x).sin().sum()
    if use in ("penalty", "both"):
        loss = loss + 100 * deq.jacobian_penalty()
    if use == "gradient_penalty":
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    taps.attach(loss).backward(create_graph=use in ("create_graph", "both"))
    assert (sorted(taps.grads), taps.unreached) == (["h", "injected", "weight"], [])
    assert_close(taps.grads["h"].sum((0, 1)), deq.cell.fc.bias.grad)
    assert_close(taps.grads["injected"] * 2, x.grad)
    assert_close(taps.grads["weight"], deq.cell.fc.weight.grad)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_tap_in_nested_cells_is_the_sum_over_the_unrolled_steps(create_graph):
    x, shift, taps = leaf(2, 4), torch.zeros(2, 4, dtype=torch.float64, requires_grad=True), Taps()

    def unrolled(cell, x):
        z = torch.zeros_like(x)
        for _ in range(14):
            z = cell(z, x)
        return z

    def loss(solve, watch):
        def inner(u, z):
            return torch.tanh(watch(0.2 * u + z, name="h"))

        return solve(lambda z, x: torch.tanh(0.2 * solve(inner, z + shift) + x), x).sum()

    (expected,) = torch.autograd.grad(loss(unrolled, lambda it, name: it), shift)
    attached = taps.attach(loss(lambda cell, x: DEQ(cell, tol=1e-9)(x), taps.watch))
    torch.autograd.grad(attached, [x, shift], create_graph=create_graph)
    assert_close(dict(taps.grads), {"h": expected}, rtol=1e-5, atol=1e-7)


def test_in_a_cell_a_hook_may_read_and_not_replace():
    def step(hook):
        taps = Taps()
        deq = DEQ(Cell(lambda it, name: taps.watch(it, hook if name == "h" else None, name)))
        taps.attach(deq(leaf(3, 4)).sum()).backward()
        return deq.cell.fc.bias.grad

    seen = []
    assert_close(step(seen.append), torch.cat(seen).sum(0))
    with pytest.raises(InputError, match=r"'h'.*DEQ"):
        step(torch.zeros_like)


def test_a_gradient_that_the_deq_never_computes_is_not_given_as_zeros():
    x, taps = leaf(3, 4), Taps()
    z = DEQ(lambda z, x: torch.tanh(taps.watch(0.3 * z, name="h") + x), tol=1e-11)(x)
    with pytest.raises(InputError, match=r"'h'.*only on the state"):
        taps.attach(z.sum()).backward(create_graph=True)


def test_a_rehearsal_counts_only_for_what_is_kept_from_it():
    h, taps = leaf(3).sin(), Taps()
    with rehearsal():
        taps.watch(h * 2, torch.ones_like, "h")
        kept = taps.watch(h * 3, name="kept")
    taps.attach((taps.watch(h * 2, name="h") + kept).sum()).backward()
    assert (sorted(taps.grads), taps.unreached) == (["h", "kept"], [])


class Nested(torch.autograd.Function):
    """Records `function`, and differentiates it by `x` and by `read`, of which it returns as many as it was given."""

    @staticmethod
    def forward(ctx, function, read, x, *given):
        with torch.enable_grad():
            ctx.inputs = x.detach().requires_grad_(), *read
            ctx.output = function(ctx.inputs[0])
        return ctx.output.detach()

    @staticmethod
    def backward(ctx, grad):
        return (None, None, *torch.autograd.grad(ctx.output, ctx.inputs, grad))[: len(ctx.needs_input_grad)]


def test_what_a_function_takes_by_autograd_grad_and_returns_counts_once():
    x, w, taps = leaf(3), leaf(3), Taps()
    taps.watch(w, lambda grad: 2 * grad, "w")
    taps.attach(Nested.apply(lambda h: h * w, [w], x, w).sum()).backward()
    assert_close([taps.grads["w"], w.grad], [x, 2 * x])


@pytest.mark.parametrize("name", ["kept back", "inside"])
def test_any_other_autograd_grad_in_a_function_is_refused(name):
    x, w, taps = leaf(3), leaf(3), Taps()
    if name == "inside":
        y = Nested.apply(lambda h: taps.watch(h * w, name=name).sin(), [w], x, w)
    else:
        y = Nested.apply(lambda h: h * w, [taps.watch(w, name=name)], x)
    with pytest.raises(InputError, match=rf"'{name}'.*NestedBackward"):
        taps.attach(y.sum()).backward()


@pytest.mark.cpu_only("on a device, all passes share its one thread, which the hook would block")
def test_another_threads_pass_is_not_counted():
    w, taps = leaf(3), Taps()
    h = taps.watch(w, name="w") * 2
    with ThreadPoolExecutor(1) as thread:
        other = w.sum()
        h.register_hook(lambda _: thread.submit(other.backward).result())
        taps.attach(h.sum()).backward()
    assert_close(taps.grads["w"], torch.full_like(w, 2))


@pytest.mark.parametrize("exact", [False, True])
def test_a_tap_in_a_reversible_block(exact):
    taps = Taps()

    class Watched(nn.Linear):
        def forward(self, x):
            return taps.watch(super().forward(x), name="h").tanh()

    block = AdditiveCoupling(Watched(2, 2), nn.Linear(2, 2))
    taps.attach(Reversible(block, exact=exact)(torch.randn(5, 4)).sin().sum()).backward()
    assert list(taps.grads) == ["h"]
    assert_close(taps.grads["h"].sum(0), block.f.bias.grad)


@pytest.mark.parametrize("order", [1, -1])
def test_two_attached_losses_in_one_pass(order):
    x, taps = leaf(2), Taps()
    a, b = x.unbind()
    taps.watch(b, lambda grad: grad + 7, "b")
    sum(taps.attach(it) for it in [2 * a, 3 * b][::order]).backward()
    assert (taps.grads["b"].item(), x.grad.tolist(), taps.unreached) == (3, [2, 10], [])


@pytest.mark.cpu_only("the stand-in has no sparse tensors")
@pytest.mark.parametrize(("hook", "total"), [(lambda grad: None, 2), (lambda grad: 3 * grad.to_dense(), 6)])
def test_a_sparse_gradient_stays_sparse(hook, total):
    table, taps = nn.Embedding(5, 2, sparse=True), Taps()
    taps.watch(table.weight, hook, "table")
    taps.attach(table(torch.tensor([1])).sum()).backward()
    assert table.weight.grad.is_sparse
    assert (table.weight.grad.to_dense()[1].sum(), taps.grads["table"].to_dense().sum()) == (total, 2)


class Model(nn.Module):
    def __init__(self, hook=None, attaches=False):
        super().__init__()
        self.taps, self.hook, self.attaches = Taps(), hook, attaches

    def forward(self, x):
        loss = self.taps.watch(x.sin(), self.hook, "h").square().sum()
        return self.taps.attach(loss) if self.attaches else loss


TRACERS = {
    "jit": lambda model, x: torchscript.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.cpu_only("tracing does not depend on the device")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_leaves_out_a_watch_and_refuses_what_would_change_a_gradient(tracer):
    x = leaf(3)
    assert_close(TRACERS[tracer](Model(), x)(x + 1), (x + 1).sin().square().sum())
    for model in (Model(hook=torch.ones_like), Model(attaches=True)):
        with pytest.raises(InputError, match="Taps cannot"):
            TRACERS[tracer](model, x)


def test_under_torch_func():
    x, model = leaf(2, 3), Model(attaches=True)
    assert_close(torch.func.grad(Model(torch.ones_like, attaches=True))(x), x.cos())
    for call in (
        lambda: torch.vmap(model)(x),
        lambda: torch.func.jacrev(model)(x),
        lambda: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda: (plain := Model()).taps.attach(torch.vmap(plain)(x).sum()),
        lambda: (plain := Model()).taps.attach(torch.func.grad(plain)(x).sum()),
    ):
        with pytest.raises(InputError, match="Taps cannot"):
            call()


def test_per_sample_gradients_leave_the_next_step_alone():
    x, model = leaf(2, 3), Model()
    torch.vmap(torch.func.grad(model))(x)
    model.taps.attach(model(x)).backward()
    assert_close(dict(model.taps.grads), {"h": 2 * x.sin()})
