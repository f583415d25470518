"""A pass's sums and each solver's state are values: merged, or saved and gone on from, they give the same answer."""

import contextlib
import dataclasses
import io

import pytest
import torch

from gradserve_curvature import (
    GGN,
    DataError,
    DataLoss,
    Fisher,
    Hessian,
    density,
    diagonal,
    eigen,
    gradient,
    solve,
    trace,
)
from gradserve_curvature._derivatives.gradient import _Gradient
from gradserve_curvature._estimators.minres import SolveState
from gradserve_curvature._sweep.pieces import sweep
from gradserve_curvature._sweep.totals import Totals
from gradserve_curvature.hosting import Journal
from tests.curvature.oracle import assert_near, randn


def reloaded(state):
    file = io.BytesIO()
    torch.save(state.state_dict(), file)
    return type(state).from_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


class Interrupting(Journal):
    """Ends each run at its first offer, and carries nothing but a copy of that over to the next."""

    seconds_between_saves = 1e-9
    saved = None

    def recall(self, name):
        return self.saved and (reloaded(self.saved[0]), self.saved[1])

    def offer(self, name, state):
        self.saved = state()
        raise InterruptedError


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


@pytest.mark.parametrize(
    ("estimator", "options", "answer"),
    [
        (solve, {"vector": torch.arange(52.0).view(2, 26), "tol": 1e-8}, "solution"),
        (eigen, {"k": 2, "which": "magnitude", "memory_budget": 8 * 8 * 26}, "eigenvalues"),
        (density, {"steps": 4, "probes": 2, "memory_budget": 0}, "nodes"),
        (trace, {"max_products": 10}, "per_parameter_std_error"),
        (trace, {"max_products": 10, "memory_budget": 0}, "per_parameter"),
        (diagonal, {"max_products": 10, "memory_budget": 0}, "diagonal"),
        (diagonal, {}, "diagonal"),
    ],
)
def test_an_estimator_goes_on_from_any_step(matrix, estimator, options, answer):
    journal, runs = Interrupting(), 0
    while True:
        runs += 1
        with contextlib.suppress(InterruptedError):
            found = estimator(matrix, journal=journal, **options)
            break
    products, expected = matrix.products, estimator(matrix, **options)
    torch.testing.assert_close(getattr(found, answer), getattr(expected, answer), rtol=1e-12, atol=1e-14)
    assert products == found.products == expected.products
    assert runs > 3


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
