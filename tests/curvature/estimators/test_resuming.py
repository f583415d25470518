"""A pass's sums and each solver's state are values: merged, or saved and gone on from, they give the same answer."""

import dataclasses
import io

import pytest
import torch

from gradserve_curvature import GGN, DataError, DataLoss, Fisher, Hessian, density, eigen, gradient, solve
from gradserve_curvature._derivatives.gradient import _Gradient
from gradserve_curvature._estimators.density import DensityState
from gradserve_curvature._estimators.krylov import KrylovBasis
from gradserve_curvature._estimators.lanczos import EigenState, Lanczos
from gradserve_curvature._estimators.minres import Minres, SolveState
from gradserve_curvature._estimators.products import Products
from gradserve_curvature._estimators.sketch import ColumnsState, SketchState, sketch
from gradserve_curvature._estimators.vectors import Draws
from gradserve_curvature._sweep.pieces import sweep
from gradserve_curvature._sweep.totals import Totals
from tests.curvature.oracle import assert_near, randn


def reloaded(state):
    file = io.BytesIO()
    torch.save(state.state_dict(), file)
    return type(state).from_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def finished_in_stages(state, matrix):
    """Saved and loaded after every step, with nothing else carried over."""
    while not state.is_done:
        products = Products(matrix, 1000, None)
        products.rows_in_a_pass = 3
        state.step(products)
        state = reloaded(state)
    return state


def network(*more):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), *more, torch.nn.Linear(4, 2)).double()


def batches(*lengths):
    return [(randn(length, 3), randn(length, 2)) for length in lengths]


def totals_of(loss, earlier=None):
    walk = sweep(loss, _Gradient(loss))
    walk.totals = earlier or walk.totals
    walk.add_batches(None)
    return walk.totals


@pytest.fixture
def matrix():
    return Hessian(network(), batches(9), "mse", damping=0.1)


@pytest.mark.parametrize("how", ["merged", "resumed", "resumed after a result"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("cut", [0, 1, 3, 4])
def test_totals_of_two_shares_give_the_whole_gradient(how, reduction, cut):
    data = batches(3, 5, 2, 4)
    whole = DataLoss(network(torch.nn.Dropout()), data, torch.nn.MSELoss(reduction=reduction), wrt="both")
    totals, rest = totals_of(whole.with_data(data[:cut])), whole.replace(data=data[cut:], first_batch=cut)
    if how == "merged":
        totals.merge(reloaded(totals_of(rest)))
    else:
        if cut and how == "resumed after a result":
            totals.result(whole, "")
        totals = totals_of(rest, reloaded(totals))
    found, expected = totals.result(whole, ""), gradient(whole)
    assert (found.loss, found.loss_weight) == pytest.approx((expected.loss, expected.loss_weight))
    torch.testing.assert_close((found.params, found.input), (expected.params, expected.input), rtol=1e-12, atol=1e-12)


def test_totals_that_cannot_join_are_refused():
    loss = DataLoss(network(), [(randn(2, 5, 3),)], "sum", wrt="input")
    with pytest.raises(DataError, match="join the batches"):
        totals_of(loss).merge(totals_of(loss.with_data([(randn(2, 6, 3),)])))
    with pytest.raises(ValueError, match="different losses"):
        totals_of(loss).merge(totals_of(loss.replace(data=batches(2), loss="mse")))
    with pytest.raises(ValueError, match="state of Totals"):
        SolveState.from_state_dict(Totals().state_dict())


def test_a_solve_resumes(matrix):
    rows = randn(2, matrix.size)
    solves = finished_in_stages(SolveState([Minres.start(row, 1e-8, 1000) for row in rows]), matrix).solves
    expected = solve(matrix, rows, tol=1e-8)
    assert_near(torch.stack([one.x for one in solves]), expected.solution)
    assert [len(one.history) for one in solves] == [len(history) for history in expected.histories]


def test_eigen_resumes(matrix):
    state = EigenState(KrylovBasis.empty(matrix, 8))
    while not (lanczos := Lanczos(state, Products(matrix, 1000, None), None, 2, (1,), 1e-6, 0)).is_done:
        lanczos.step()
        state = reloaded(state)
    expected = eigen(matrix, 2, tol=1e-6, memory_budget=8 * 8 * matrix.size)
    assert (state.phase, state.products) == ("complete", expected.products)
    assert_near(lanczos.ritz.values[:2], expected.eigenvalues)


def test_a_density_resumes(matrix):
    runs = finished_in_stages(DensityState.start(Draws(matrix, 0).signs(2), 6, 6), matrix).runs
    assert_near(torch.stack([run.quadrature(6)[0] for run in runs]), density(matrix, steps=6, probes=2).nodes)


def test_the_sketch_and_the_exact_diagonal_resume(matrix):
    probes = Draws(matrix, 0).normal(7)
    found = finished_in_stages(SketchState.start(probes), matrix).sketch()
    torch.testing.assert_close(tuple(found), tuple(sketch(Products(matrix, 14, None), probes)))
    columns = finished_in_stages(ColumnsState(torch.empty_like(probes[0])), matrix)
    assert_near(columns.diagonal, (matrix @ torch.eye(matrix.size).to(probes)).diagonal())


@pytest.mark.parametrize("kind", [Hessian, GGN, Fisher])
def test_a_matrix_takes_a_ready_loss_and_leaves_it_as_it_was(kind):
    model, data = network(), batches(4, 3)
    loss = DataLoss(model, data, "mse", params="0.*")
    before, vector = dict(vars(loss)), randn(16)
    assert_near(kind(loss, damping=0.5) @ vector, kind(model, data, "mse", params="0.*", damping=0.5) @ vector)
    assert kind(loss, params="2.bias").size == 2
    assert all(value is before[name] for name, value in vars(loss).items())
    with pytest.raises(dataclasses.FrozenInstanceError):
        loss.seed = 1
