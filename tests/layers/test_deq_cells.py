"""Cells that stash, cache, borrow, nest or checkpoint, against the same cell unrolled."""

import copy
import gc
import os
import random
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn.utils.parametrizations import spectral_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradserve_layers import DEQ, InputError
from tests.layers.test_deq import Dense, Product, assert_same_derivatives, loss_of, seeded_float64, unrolled

__all__ = ["seeded_float64"]


@pytest.fixture
def x():
    return torch.randn(6, 4, requires_grad=True)


class Stashing(Dense):
    def __init__(self, how):
        super().__init__()
        self.how, self.kept, self.all_kept = how, 0, []
        self.register_buffer("buffered", torch.zeros(()))

    def forward(self, z, x):
        self.how(self, self.linear(z).square().mean())
        return super().forward(z, x)


OUTSIDE = {}
STASHES = {
    "an attribute": (lambda cell, loss: setattr(cell, "kept", loss), lambda cell: cell.kept),
    "a buffer": (lambda cell, loss: setattr(cell, "buffered", loss), lambda cell: cell.buffered),
    "a list": (lambda cell, loss: cell.all_kept.append(loss), lambda cell: cell.all_kept[-1]),
    "a global": (lambda cell, loss: OUTSIDE.update(loss=loss), lambda cell: OUTSIDE.pop("loss")),
}


@pytest.mark.parametrize("with_output", [True, False])
@pytest.mark.parametrize(("put", "get"), STASHES.values(), ids=STASHES)
def test_a_loss_on_what_the_cell_stashes(x, put, get, with_output):
    cell = Stashing(put)
    assert_same_derivatives(
        lambda solve: with_output * loss_of(solve(cell, x)) + get(cell), [x, *cell.parameters()], orders=2
    )


def add_in_place(cell, loss):
    cell.kept += loss


@pytest.mark.parametrize(
    ("put", "get"),
    [
        (STASHES["a list"][0], lambda cell: sum(cell.all_kept)),
        (lambda cell, loss: setattr(cell, "kept", cell.kept + loss), lambda cell: cell.kept),
        (add_in_place, lambda cell: cell.kept),
    ],
)
def test_a_tally_counts_the_fixed_point_alone(x, put, get):
    cell = Stashing(put)
    expected = cell.linear(unrolled(copy.deepcopy(cell), x)).square().mean()
    DEQ(cell, tol=1e-13)(x)
    assert_close(get(cell), expected)
    assert_close(grad(get(cell), x), grad(expected, x))


def test_a_loss_on_an_evaluation_far_from_the_fixed_point_is_refused(x):
    cell, seen = Dense(), []
    cell.linear.register_forward_hook(lambda module, args, output: seen.append(output))
    DEQ(cell)(x)
    with pytest.raises(InputError, match="first evaluation"):
        grad(sum(seen).sum(), cell.linear.weight)


def test_a_stash_leaves_no_cycle(x):
    gc.disable()
    try:
        deq = DEQ(Stashing(STASHES["an attribute"][0]))
        deq.cell.middle = nn.BatchNorm1d(4)
        deq(x)
        reference = weakref.ref(deq.cell)
        del deq
        assert reference() is None
    finally:
        gc.enable()


class Caching(Dense):
    def __init__(self, where):
        super().__init__()
        self.inject, self.where = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), where
        self.register_buffer("buffered", torch.zeros(6, 4))
        self.is_filled = False

    def forward(self, z, x):
        if not self.is_filled:
            self.is_filled, injected = True, self.inject(x)
            if self.where == "in place":
                self.buffered = self.buffered.detach().copy_(injected)
            else:
                setattr(self, self.where, injected)
        return super().forward(z, self.buffered if self.where == "in place" else getattr(self, self.where))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("where", ["plain", "buffered", "in place"])
def test_an_injection_that_is_computed_once_learns(x, where, warm):
    cell = Caching(where)
    oracle = copy.deepcopy(cell)
    expected = unrolled(oracle, x)
    z = DEQ(cell, tol=1e-12)(x, expected.detach() if warm else None)
    found = [
        grad(loss_of(it), [x, *model.parameters()], create_graph=True) for it, model in ((z, cell), (expected, oracle))
    ]
    assert_close(*found)
    assert_close(*(grad(loss_of(first), x, retain_graph=True) for first in found))
    assert_close(cell.inject.state_dict(), oracle.inject.state_dict())


@pytest.mark.parametrize(
    ("after", "solves"),
    [
        (lambda deq, z: z, 2),
        (lambda deq, z: z.sin(), 2),
        (lambda deq, z: z + deq.jacobian_penalty(), 3),  # as with any derivative inside a checkpoint
    ],
)
def test_a_checkpoint_repeats_the_solve_no_more_than_any_layer(x, after, solves):
    deq = DEQ(Dense(nn.BatchNorm1d(4, eps=1.0)), tol=1e-12)
    twin = copy.deepcopy(deq)
    torch.manual_seed(1)
    found = grad(loss_of(checkpoint(lambda x: after(deq, deq(x)), x, use_reentrant=False)), [x, *deq.parameters()])
    torch.manual_seed(1)
    assert_close(found, grad(loss_of(after(twin, twin(x))), [x, *twin.parameters()]))
    assert deq.cell.middle.num_batches_tracked == solves
    assert deq.report.backward.converged


@pytest.mark.parametrize("build", [Dense, lambda: Stashing(STASHES["a global"][0])])
def test_second_derivatives_through_a_checkpoint(x, build):
    cell = build()
    assert_same_derivatives(
        lambda solve: loss_of(checkpoint(solve, cell, x, use_reentrant=False)), [x, *cell.parameters()], orders=2
    )


def test_a_checkpoint_frees_the_recording(x):
    cell, memories = Dense(), []
    cell.register_forward_hook(lambda module, args, output: memories.append(weakref.ref(output.untyped_storage())))
    z = checkpoint(DEQ(cell), x, use_reentrant=False)
    assert z.requires_grad
    assert memories[-1]() is None


def test_a_checkpoint_inside_the_cell(x):
    cell = Dense(nn.BatchNorm1d(4, eps=1.0))
    expected = grad(loss_of(unrolled(copy.deepcopy(cell), x)), x)
    z = DEQ(lambda z, x: checkpoint(cell, z, x, use_reentrant=False), tol=1e-12)(x)
    assert_close(grad(loss_of(z), x), expected)
    assert cell.middle.num_batches_tracked == 2
    with pytest.raises(InputError, match="DEQ's cell has a reentrant checkpoint"):
        DEQ(lambda z, x: checkpoint(cell, z, x, use_reentrant=True))(x)


def test_a_borrowed_module_is_treated_as_the_cells_own(x):
    borrowed = nn.Sequential(spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4, eps=1.0))
    once = copy.deepcopy(borrowed)

    class Borrowing(nn.Module):
        def forward(self, z, x):
            return torch.tanh(0.3 * borrowed(z) + x)

    z = DEQ(Borrowing(), tol=1e-12)(x)
    assert_close(torch.tanh(0.3 * once(z) + x), z)
    assert_close(borrowed.state_dict(), once.state_dict())


def test_an_inner_deq_that_hands_the_outer_state_to_a_custom_function(x):
    def network(solve):
        solve = solve if solve is not unrolled else lambda cell, x: unrolled(cell, x, 30)

        def outer(z, x):
            return torch.tanh(
                x + 0.4 * solve(lambda u, c: torch.tanh(0.3 * u + Product.apply(z, c.tanh())), x.detach())
            )

        return loss_of(solve(outer, x))

    assert_same_derivatives(network, [x], orders=1)


def test_nested_layers_with_a_parametrized_weight_have_a_second_derivative():
    inner = Dense()
    spectral_norm(inner.linear)
    deq = DEQ(Dense(DEQ(inner, tol=1e-12)).eval(), tol=1e-12)
    assert torch.autograd.gradgradcheck(deq, torch.randn(2, 4, requires_grad=True), fast_mode=True)


@pytest.mark.cpu_only("the stand-in has no sparse tensors")
def test_a_sparse_gradient_stays_sparse(x):
    table = nn.Embedding(9, 4, sparse=True)

    def cell(z, x):
        return torch.tanh(0.4 * z + x + table(torch.arange(6)))

    found, expected = (grad(loss_of(z), table.weight)[0] for z in (DEQ(cell, tol=1e-12)(x), unrolled(cell, x)))
    assert found.is_sparse
    assert_close(found.to_dense(), expected.to_dense())


@pytest.mark.parametrize("how", ["autocast", "half weights", "a cast inside"])
def test_a_small_gradient_keeps_its_digits_in_float16(device, how):
    exact, x = Dense(), (0.3 * torch.randn(4, 4)).requires_grad_()
    exact.linear.weight.data *= 3
    weights = 4096 * torch.tensor([1, 1e-3, 1e-6, 3e-8])[:, None]
    (expected,) = grad((unrolled(exact, x, 80) * weights).sum(), x)
    cell, x = copy.deepcopy(exact).to(torch.float32 if how == "autocast" else torch.float16), x.float()

    def casting(z, x):
        return torch.tanh(0.4 * (cell.linear(z.half()).float() + x) + x)

    with torch.autocast(device, torch.float16, enabled=how == "autocast"):
        z = DEQ(casting if how == "a cast inside" else cell, tol=3e-3)(x.half() if how == "half weights" else x)
    (found,) = grad((z * weights.float()).sum(), x)
    assert ((found - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)).all()


@pytest.mark.cpu_only("it runs processes of its own")
def test_ranks_that_share_a_collective_stop_together(tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py")]
    on_loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, str(rank), tmp_path / "store"], env=on_loopback) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_cell_that_draws_from_python_keeps_one_draw(x):
    cell = Dense()
    random.seed(0)
    z, later = DEQ(lambda z, x: random.random() * cell(z, x), tol=1e-12)(x), random.random()
    random.seed(0)
    gain = random.random()
    assert_close(z, unrolled(lambda z, x: gain * cell(z, x), x))
    assert later == random.random()


def test_an_inner_cell_with_a_closure_has_a_second_derivative(x):
    gain = torch.rand(4, requires_grad=True)

    def network(solve):
        solve = solve if solve is not unrolled else lambda cell, x: unrolled(cell, x, 25)
        return loss_of(solve(lambda z, x: solve(lambda u, c: torch.tanh(0.2 * gain * u + c), 0.2 * z + x), x))

    assert_same_derivatives(network, [x, gain], orders=2)
