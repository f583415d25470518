import copy
import gc
import io
import operator
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradserve_layers import InputError, Taps
from tests.cluster import eventually

SPLITS = {"unbind": lambda a: a.unbind(), "index": lambda a: (a[0], a[1])}


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()


def full(value, *shape):
    return torch.full(shape, float(value), dtype=torch.float64)


def gradient(how, loss, x):
    if how == "grad":
        return torch.autograd.grad(loss, x)[0]
    loss.backward()
    return x.grad


class Net(nn.Module):
    def __init__(self, hook=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.dead, self.last = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.taps, self.hook = Taps(), hook

    def forward(self, x):
        hidden = self.taps.watch(self.first(x), name="hidden").relu_()
        self.taps.watch(self.dead(hidden), self.hook, "dead")
        return self.last(hidden)


@pytest.mark.parametrize("how", ["backward", "grad"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("factor", [None, 3])
def test_failure_4_a_hook_on_the_unused_half_sees_zeros_and_replaces_them(split, how, factor):
    x, taps, seen = leaf(2, 3), Taps(), []
    a0, a1 = SPLITS[split](x if factor is None else x * factor)
    assert taps.watch(a0, lambda grad: seen.append(grad) or grad + 5, "a0") is a0
    taps.watch(a1, name="a1")
    assert_close(gradient(how, taps.attach(a1.sum()), x), torch.stack([full(5, 3), full(1, 3)]) * (factor or 1))
    assert_close(seen, [full(0, 3)])
    assert_close(dict(taps.grads), {"a0": full(0, 3), "a1": full(1, 3)})
    assert taps.unreached == ["a0"]


def test_a_zero_gradient_is_not_unreached():
    x, taps = leaf(3), Taps()
    taps.attach((taps.watch(x * 2, name="h") * 0).sum()).backward()
    assert taps.unreached == []
    assert_close(taps.grads["h"], full(0, 3))


@pytest.mark.parametrize("hook", [None, lambda grad: None, lambda grad: grad])
def test_watching_a_dead_branch_changes_no_gradient(hook):
    x, w, taps = full(0, 3).requires_grad_(), leaf(3), Taps()
    taps.watch(x.sqrt() * w, hook)
    taps.attach(x.sum()).backward()
    assert_close(x.grad, full(1, 3))
    assert w.grad is None


def test_a_replacement_is_not_scaled_and_flows_on_to_other_taps():
    x, taps = leaf(3), Taps()
    inner = taps.watch(x * 2, lambda grad: grad.add_(1), "inner")
    taps.watch(inner * 3, torch.ones_like, "outer")
    (taps.attach(x.sum()) * 100).backward()
    assert_close(dict(taps.grads), {"inner": full(3, 3), "outer": full(0, 3)})
    assert_close(x.grad, full(108, 3))


def test_a_loss_with_no_graph_still_runs_the_hooks():
    x, taps = leaf(3), Taps()
    taps.watch(x, torch.ones_like)
    taps.attach(torch.tensor(1.0)).backward()
    assert_close(x.grad, full(1, 3))


def test_two_names_for_one_tensor_both_hold_what_arrived():
    x, taps = leaf(3), Taps()
    h = taps.watch(taps.watch(x * 1, lambda grad: grad * 2, "a"), lambda grad: grad + 1, "b")
    taps.attach(h.sum()).backward()
    assert_close([taps.grads["a"], taps.grads["b"], x.grad], [full(1, 3), full(1, 3), full(3, 3)])


def test_torchs_own_hooks_go_on_working():
    h, taps, seen = leaf(3) * 1, Taps(), []
    h.register_hook(lambda grad: seen.append("before"))
    taps.watch(h, lambda grad: seen.append("tap"))
    h.register_hook(lambda grad: seen.append("after"))
    taps.attach(h.sum()).backward()
    assert sorted(seen) == ["after", "before", "tap"]


VIEWS = {
    "none": lambda a: a,
    "row": lambda a: a[1],
    "flat": lambda a: a.view(-1),
    "columns": lambda a: a.t()[::2],
}
STEPS = {
    "clamp": lambda h: h.clamp_(min=0),
    "scale": lambda h: h.mul_(-3),
    "assign": lambda h: h.__setitem__(0, 0.5),
    "read": lambda h: None,
}


@settings(max_examples=60)
@given(st.sampled_from(list(VIEWS)), st.lists(st.sampled_from(list(STEPS)), max_size=4), st.booleans(), st.booleans())
def test_a_tap_sees_the_value_as_it_was_whatever_is_done_in_place(view, steps, read_first, replace):
    def loss_from(h):
        total = h.clone().sin().sum() if read_first else 0
        for step in steps:
            STEPS[step](h)
            total = total + h.clone().cos().sum()
        return total + h.clone().exp().sum()

    x, taps, calls = leaf(3, 4), Taps(), []
    hook = (lambda grad: calls.append(1) or grad * 2 + 1) if replace else None
    loss = loss_from(taps.watch(VIEWS[view](x * 1), hook, "start"))
    taps.attach(loss).backward()

    start = VIEWS[view](x).detach().clone().requires_grad_()
    (expected,) = torch.autograd.grad(loss_from(start.clone()), start)
    assert_close(taps.grads["start"], expected)
    assert_close(x.grad, torch.autograd.grad(VIEWS[view](x), x, expected * 2 + 1 if replace else expected)[0])
    assert (taps.unreached, len(calls)) == ([], replace)


@pytest.mark.parametrize("view", VIEWS)
def test_one_tensor_watched_before_and_after_a_change(view):
    x, taps = leaf(3, 4), Taps()
    h = taps.watch(VIEWS[view](x * 1), name="before")
    taps.watch(h.mul_(2), name="between")
    taps.watch(h.mul_(3), name="after")
    taps.attach(h.sum()).backward()
    assert_close([taps.grads[it] for it in ("before", "between", "after")], [full(it, *h.shape) for it in (6, 3, 1)])


def test_a_view_whose_base_is_changed():
    base, taps = leaf(2, 3) * 1, Taps()
    row = taps.watch(base[0], name="row")
    base.mul_(4)
    taps.attach(row.sum()).backward()
    assert_close(taps.grads["row"], full(4, 3))


def test_changing_a_neighbour_does_not_reach_a_view():
    x, taps = leaf(2, 3), Taps()
    base = x * 1
    taps.watch(base[0], lambda grad: grad + 7, "a0")
    taps.attach(base[1].mul_(2).sum()).backward()
    assert taps.unreached == ["a0"]
    assert_close(x.grad, torch.stack([full(7, 3), full(2, 3)]))


def test_a_change_that_cannot_be_followed_is_an_error():
    base, taps = leaf(3) * 1, Taps()
    wide = taps.watch(base.expand(2, 3), name="wide")
    base.mul_(2)
    with pytest.raises(InputError, match=r"'wide'.*in place"):
        taps.attach(wide.sum())


@pytest.mark.parametrize("shape", [(5, 3), (2, 5, 3)])
def test_several_calls_before_one_backward(shape):
    net, inputs = Net(torch.ones_like).double(), [leaf(*shape), leaf(*shape).detach() + 1]
    net(inputs[0])  # abandoned
    net.taps.attach(net(inputs[0]).sum() + 2 * net(inputs[1]).sum()).backward()
    assert net.taps.unreached == ["dead", "dead#2"]
    assert_close(net.dead.bias.grad, full(2 * inputs[0][..., 0].numel(), 4))
    for name, x, weight in zip(["hidden", "hidden#2"], inputs, [1, 2], strict=True):
        assert_close(net.taps.grads[name], (net.first(x) > 0) * (weight * net.last.weight + net.dead.weight.sum(0)))


def test_a_name_may_repeat_often_unless_it_has_a_hook_and_is_unreached():
    h, taps = leaf(1), Taps()
    for _ in range(20):
        h = taps.watch(h * 1, lambda grad: grad + 1, "h")
    taps.attach(h.sum()).backward()
    assert [taps.grads[it].item() for it in ("h", "h#20")] == [20, 1]
    h = leaf(1) * 1
    for _ in range(20):
        taps.watch(h * 2, torch.ones_like, "dead")
    with pytest.raises(InputError, match="'dead'"):
        taps.attach(h.sum())


def test_an_earlier_hook_is_not_dropped_on_a_guess():
    x, taps, loss = leaf(2, 3), Taps(), 0
    for _ in range(2):
        taps.watch(x[0], torch.ones_like, "a0")
        loss = loss + x[1].sum()
    with pytest.raises(InputError, match=r"'a0'.*unclear"):
        taps.attach(loss)


def test_steps_do_not_mix_even_on_a_parameter():
    w, taps = leaf(3), Taps()
    for step in (1, 2, 3):
        taps.watch(w, lambda grad: grad * 2, "w")
        taps.watch(w, lambda grad: grad * 2, "w")
        loss = taps.attach(w.sum() * step)
        assert_close(torch.autograd.grad(loss, w)[0], full(2 * step, 3))
        assert_close(dict(taps.grads), {"w": full(step, 3)})
    assert_close(torch.autograd.grad(w.sum(), w)[0], full(1, 3))
    torch.save(w, io.BytesIO())
    del loss
    taps.clear()
    gc.collect()
    assert not w._backward_hooks


def test_two_losses_of_one_step():
    x, taps = leaf(2, 3), Taps()
    a, b = (taps.watch(it) for it in x.unbind())
    for loss, unreached in ((a.sum(), "1"), (b.sum(), "0")):
        taps.attach(loss).backward()
        assert taps.unreached == [unreached]
        assert_close(taps.grads[unreached], full(0, 3))


@pytest.mark.parametrize("attach", [True, False])
def test_a_new_step_frees_the_last_without_the_collector(attach):
    net, x = Net(torch.ones_like if attach else None), torch.randn(2, 5, 3, requires_grad=True)
    alive = weakref.ref(x)
    gc.disable()
    try:
        loss = net(x).sum()
        if attach:
            torch.autograd.grad(net.taps.attach(loss), x, create_graph=True)
        del x, loss
        net(torch.randn(2, 5, 3))
        eventually(lambda: alive() is None, within=1)  # a device's thread lets go of a pass just after it ends
    finally:
        gc.enable()


def test_create_graph_differentiates_the_hooked_gradient():
    x, taps = leaf(3), Taps()
    h = taps.watch((x * 1).view(1, 3), lambda grad: grad * 2, "h").mul_(2)
    (first,) = torch.autograd.grad(taps.attach(h.pow(3).sum()), x, create_graph=True)
    assert_close(first, 48 * x**2)
    assert_close(torch.autograd.grad(first.sum(), x, retain_graph=True)[0], 96 * x)
    assert_close(taps.grads["h"][0], 24 * x**2)
    assert_close(torch.autograd.grad(taps.grads["h"].sum(), x)[0], 48 * x)


def test_attaching_keeps_derivatives_of_every_mode():
    def loss(x):
        taps = Taps()
        a, b = x.sin().unbind()
        taps.watch(a, lambda grad: None)
        return taps.attach(taps.watch(b).pow(3).sum())

    assert torch.autograd.gradcheck(loss, leaf(2, 3), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, leaf(2, 3))


def test_a_tensor_that_needs_no_gradient():
    x, taps = leaf(3), Taps()
    taps.watch(torch.ones(3), name="data")
    taps.attach(x.sum()).backward()
    assert (taps.untracked, taps.unreached) == (["data"], [])
    with pytest.raises(KeyError, match="requires a gradient"):
        taps.grads["data"]
    taps.watch(torch.ones(3), torch.ones_like, "data")
    with pytest.raises(InputError, match=r"'data'.*requires no gradient"):
        taps.attach(x.sum())


def test_no_grad_leaves_the_step_alone():
    net = Net()
    net.taps.attach(net(torch.randn(5, 3)).sum()).backward()
    with torch.no_grad():
        net(torch.randn(2, 3))
    assert net.taps.grads["hidden"].shape == (5, 4)


@pytest.mark.parametrize("replacement", [torch.ones(2), 1.0])
def test_a_bad_replacement_names_the_tap(replacement):
    x, taps = leaf(3), Taps()
    with pytest.raises(InputError, match=r"'h'.*\(3,\)"):
        taps.attach(taps.watch(x * 1, lambda grad: replacement, "h").sum()).backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_is_empty_and_works(duplicate):
    net, x = Net(), torch.randn(5, 3)
    net.taps.attach(net(x).sum()).backward()
    other = duplicate(net)
    assert (other.taps.grads, other.taps.unreached) == ({}, [])
    other.load_state_dict(net.state_dict())
    other.taps.attach(other(x).sum()).backward()
    assert_close(other.taps.grads, net.taps.grads)


def test_checkpointing():
    net, x = Net(torch.ones_like), torch.randn(5, 3)
    net.taps.attach(net(x).sum()).backward()
    expected = net.taps.grads
    net.taps.attach(checkpoint(net, x, use_reentrant=False).sum()).backward()
    assert_close(net.taps.grads, expected)


def test_autocast(device):
    net = Net(lambda grad: torch.ones(grad.shape)).to(device)
    with torch.autocast(device, torch.bfloat16):
        loss = net.taps.attach(net(torch.randn(2, 5, 3, device=device)).sum())
    loss.backward()
    assert {it.dtype for it in net.taps.grads.values()} == {torch.bfloat16}
    assert_close(net.dead.bias.grad, torch.full((4,), 10.0))


def on_another_thread(function):
    """As a GPU runs every backward pass. Its count of nodes starts from nothing."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@pytest.mark.parametrize("run", [operator.call, on_another_thread])
@pytest.mark.parametrize("penalised", ["through_the_tap", "linear", "beside_the_tap"])
def test_a_gradient_penalty_does_not_revive_an_abandoned_pass(run, penalised):
    x, w, taps = leaf(3), leaf(3), Taps()
    for _ in range(50):
        taps.watch(x * w, name="h")  # as in validation
    h = taps.watch(x * w, name="h")
    score = {"through_the_tap": h.sin().sum(), "linear": h.sum(), "beside_the_tap": x.sin().exp().sum()}[penalised]
    (slope,) = run(lambda: torch.autograd.grad(score, x, create_graph=True))
    loss = h.square().sum() + slope.square().sum()
    (expected,) = torch.autograd.grad(loss, h, retain_graph=True)
    taps.attach(loss).backward()
    assert taps.unreached == []
    assert_close(dict(taps.grads), {"h": expected})


@pytest.mark.parametrize("run", [operator.call, on_another_thread])
def test_a_gradient_penalty_does_not_hide_a_dead_call(run):
    x, taps = leaf(3), Taps()
    first = taps.watch(x * 2, name="h")
    taps.watch(x * 3, name="h")
    last = taps.watch(first.sin(), name="h")
    score = last.exp().sum()
    (slope,) = run(lambda: torch.autograd.grad(score, x, create_graph=True))
    taps.attach(score + slope.square().sum()).backward()
    assert (sorted(taps.grads), taps.unreached) == (["h", "h#2", "h#3"], ["h#2"])
