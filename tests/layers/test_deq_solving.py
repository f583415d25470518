"""The DEQ as a module: its solvers, reports and errors, and the settings that it runs under."""

import copy
import dataclasses
import gc
import json
import pickle
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from gradserve_layers import DEQ, ConvergenceError, DEQReport, InputError, NonFiniteError

SOLVERS = ["auto", "fixed_point", "anderson", "broyden"]
ROOT = Path(__file__).parents[2]


class Cell(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout(dropout)

    def forward(self, z, x):
        return torch.tanh(self.dropout(self.linear(z)) + x)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(5, 8, requires_grad=True)


def worst_residual(cell, z, x):
    with torch.no_grad():
        return float(((cell(z, x) - z).norm(dim=1) / cell(z, x).norm(dim=1)).max())


def gradients(deq, x):
    return torch.autograd.grad(deq(x).float().square().sum(), [x, *deq.parameters()])


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_report_holds_the_worst_samples_residual(x, solver):
    def cell(z, x):
        return z.new_tensor([[0.1], [0.1], [0.1], [0.1], [0.85]]) * z.roll(1, 1) + x

    x = x * torch.tensor([[1e4], [1], [0], [1], [1e-6]])  # the slow sample is the small one
    deq = DEQ(cell, solver=solver)
    assert deq.report == DEQReport(None, None)
    z = deq(x)
    residuals = (cell(z, x) - z).norm(dim=1) / cell(z, x).norm(dim=1)
    assert deq.report.forward.residual == pytest.approx(residuals.nan_to_num().max().item())
    assert deq.report.forward.residual <= 1e-5
    assert deq.report.backward is None
    z.sum().backward()
    assert json.loads(json.dumps(dataclasses.asdict(deq.report)))["backward"]["converged"] is True


@pytest.mark.parametrize("solver", ["auto", "anderson", "broyden"])
def test_a_fixed_point_that_repels_plain_iteration(x, solver):
    z = DEQ(lambda z, x: x - 3 * z, solver=solver)(x)
    z.sum().backward()
    assert_close((z, x.grad), (x / 4, torch.full_like(x, 0.25)), rtol=1e-4, atol=1e-4)


def test_auto_solves_a_slow_cell_that_mixes_the_samples():
    torch.manual_seed(0)
    links = (torch.rand(32, 32) < 0.1).float()
    links = links + links.T + torch.eye(32)
    walk, x = 0.99 * links / links.sum(1, keepdim=True), torch.randn(32, 16)
    expected = torch.linalg.solve(torch.eye(32) - walk, x)
    assert_close(DEQ(lambda z, x: walk @ z + x)(x), expected, rtol=0, atol=1e-2)


def test_a_warm_start_and_a_state_unlike_the_input(x):
    deq = DEQ(Cell())
    z = deq(x)
    assert torch.equal(deq(x, z0=z), z)
    assert deq.report.forward.evaluations == 1
    z = DEQ(lambda z, x: (0.5 * z[0] + x["ids"], z[0].sum()))({"ids": torch.arange(3)}, (torch.ones(3), torch.ones(())))
    assert isinstance(z, tuple)
    assert_close(z, (torch.tensor([0.0, 2, 4]), torch.tensor(6.0)), rtol=0, atol=1e-3)
    assert not z[0].requires_grad


def test_a_fixed_point_at_zero_and_an_empty_batch(x):
    assert DEQ(lambda z, x: 0.5 * z, solver="fixed_point")(x, z0=x).abs().max() < 1e-9
    DEQ(Cell())(x[:0]).sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("cell", [lambda z, x: z + x, lambda z, x: z * z + 1 + x.abs()])
def test_no_fixed_point_is_an_error(x, cell, solver):
    with pytest.raises(ConvergenceError, match="forward solve") as caught:
        DEQ(cell, solver=solver)(x)
    assert caught.value.details["residual"] > caught.value.details["tol"]
    assert "contract" in caught.value.hint


def test_the_backward_solve_has_its_own_budget(x):
    deq = DEQ(Cell(), backward_max_iter=2, backward_tol=1e-6)
    with pytest.raises(ConvergenceError, match="backward solve") as caught:
        deq(x).sum().backward()
    assert caught.value.layer is deq
    assert "backward_max_iter" in caught.value.hint
    assert caught.value.details.items() >= {"direction": "backward", "evaluations": 2, "tol": 1e-6}.items()
    assert not deq.report.backward.converged


def test_a_fixed_budget_returns_the_best_iterate(x):
    def cell(z, x):
        return x - 1.5 * z

    deq = DEQ(cell, max_iter=7, solver="fixed_point", on_unconverged="warn")
    with pytest.warns(RuntimeWarning, match="forward solve did not converge"):
        z = deq(x, z0=0.39 * x)
    assert torch.equal(z, 0.39 * x)
    assert deq.report.forward.evaluations == 7
    assert deq.report.forward.residual == pytest.approx(worst_residual(cell, z, x))


def test_nan_is_an_error_that_leaves_the_cell_as_it_was(x):
    norm = nn.BatchNorm1d(8)
    buffers = list(norm.buffers())
    with pytest.raises(NonFiniteError, match="forward"):
        DEQ(lambda z, x: norm(z + x.log()), on_unconverged="warn")(x)
    assert all(now is before for now, before in zip(norm.buffers(), buffers, strict=True))
    assert not norm.running_mean.any()
    with pytest.raises(NonFiniteError, match="backward"):
        DEQ(lambda z, x: (0 * z).sqrt() + x)(x).sum().backward()


def test_an_overflow_from_further_on_reaches_the_gradient_scaler(x):
    DEQ(Cell())(x).backward(torch.full_like(x, torch.inf))
    assert not x.grad.isfinite().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: DEQ(Cell(), solver="newton"), "`solver` is 'newton'"),
        (lambda x: DEQ(Cell(), backward_max_iter=0), "`backward_max_iter` is 0"),
        (lambda x: DEQ(Cell(), tol=float("nan")), "`tol` is nan"),
        (lambda x: DEQ(Cell(), on_unconverged="ignore"), "on_unconverged"),
        (lambda x: DEQ(Cell())(x.long()), "torch.int64"),
        (lambda x: DEQ(lambda z, x: z[:, :2])(x), r"\(5, 8\).*\(5, 2\)"),
        (lambda x: DEQ(lambda z, x: z.add_(x))(x), "in place"),
        (lambda x: DEQ(Cell()).jacobian_penalty(), "no recorded call"),
    ],
)
def test_misuse(x, call, message):
    with pytest.raises(InputError, match=message):
        call(x)


def test_forward_mode_is_refused(x):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        DEQ(Cell())(forward_ad.make_dual(x, x))


def test_copies_hold_only_the_constructors_arguments(x):
    deq = DEQ(Cell(), tol=1e-6, backward_solver="broyden")
    expected = gradients(deq, x)
    assert list(deq.state_dict()) == ["cell.linear.weight", "cell.linear.bias"]
    assert b"_deq." not in pickle.dumps(deq).replace(b"test_deq", b"")
    for twin in copy.deepcopy(deq), pickle.loads(pickle.dumps(deq)):
        assert twin.report == DEQReport()
        assert_close(gradients(twin, x), expected, rtol=0, atol=0)


def test_a_step_leaves_nothing_for_the_garbage_collector(x):
    gc.disable()
    try:
        deq, hidden = DEQ(Cell()), 2 * x
        torch.autograd.grad(deq(hidden).sum(), x, create_graph=True)[0].sum().backward()
        references = [weakref.ref(deq), weakref.ref(hidden)]
        del deq, hidden
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_inference_mode(x):
    deq = DEQ(Cell())
    with torch.inference_mode():
        z = deq(x)
    assert torch.equal(z, deq(x))


@pytest.mark.parametrize(("tol", "dtype", "error"), [(1e-5, torch.float32, 1e-3), (2e-2, torch.bfloat16, 0.1)])
def test_autocast_applies_where_it_can_reach_the_tolerance(x, device, tol, dtype, error):
    cell, x, seen = Cell().to(device), x.to(device), set()
    expected = gradients(DEQ(cell), x)
    cell.linear.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    with torch.autocast(device, torch.bfloat16):
        z = DEQ(cell, tol=tol)(x.bfloat16() if dtype == torch.bfloat16 else x)
    found = torch.autograd.grad(z.float().square().sum(), [x, *cell.parameters()])
    assert seen == {dtype}
    assert all((a - b).norm() < error * b.norm() for a, b in zip(found, expected, strict=True))


def test_dropout_keeps_one_mask(x):
    deq = DEQ(Cell(dropout=0.2))
    torch.manual_seed(1)
    z = deq(x)
    torch.manual_seed(1)
    assert_close(deq.cell(z, x), z, rtol=0, atol=1e-4)


def test_the_example_learns_the_digits():
    assert runpy.run_path(str(ROOT / "examples/deq_digits.py"))["main"]() > 0.9
