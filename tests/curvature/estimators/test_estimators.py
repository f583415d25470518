"""The estimators against torch.linalg, on dense matrices with chosen spectra."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradserve_curvature import (
    ConvergenceError,
    DataError,
    ModelError,
    NonFiniteError,
    density,
    diagonal,
    eigen,
    solve,
    trace,
)
from tests.curvature.oracle import assert_near

DTYPES = [torch.float64, torch.float32]
both_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=["float64", "float32"])


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


class Dense:
    """A matrix as an operator on two parameters. A vector stands for a diagonal matrix."""

    def __init__(self, matrix, dtype=torch.float64):
        self.matrix, self.size, self.dtype, self.device = matrix.to(dtype), len(matrix), dtype, matrix.device
        self.exact = self.matrix.double()
        self.parameters = {"a": torch.zeros(self.size // 3), "b": torch.zeros(self.size - self.size // 3)}
        self.passes = []

    def apply(self, rows):
        assert (rows.ndim, rows.dtype) == (2, self.dtype)
        self.passes.append(len(rows))
        return rows @ self.matrix if self.matrix.ndim == 2 else rows * self.matrix

    def flatten(self, vector):
        return joined(vector).to(self.dtype)

    def unflatten(self, flat):
        return dict(zip("ab", flat.tensor_split([self.size // 3], -1), strict=True))


def joined(vector):
    if isinstance(vector, torch.Tensor):
        return vector.double()
    return torch.cat(list(vector.values() if isinstance(vector, dict) else vector), -1).double()


def normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def with_spectrum(values, dtype=torch.float64, seed=0):
    values = torch.as_tensor(values, dtype=torch.float64)
    q = torch.linalg.qr(normal(len(values), len(values), seed=seed)).Q
    matrix = q * values @ q.T
    return Dense((matrix + matrix.T) / 2, dtype)


def decaying(size, power=1.0):
    return torch.arange(1, size + 1, dtype=torch.float64) ** -power


@st.composite
def spectra(draw, zeros=True):
    """Both signs, repeats and any overall scale."""
    levels = st.integers(-40, 40).filter(lambda it: zeros or it)
    groups = draw(st.lists(st.tuples(levels, st.integers(1, 4)), min_size=1, max_size=14))
    values = [level for level, copies in groups for _ in range(copies)] + [0] * draw(st.sampled_from([0, 20 * zeros]))
    return torch.tensor(values, dtype=torch.float64) * draw(st.sampled_from([1e-9, 1.0, 1e9]))


seeds = st.integers(0, 1000)


class TestSolve:
    @settings(max_examples=40)
    @given(spectra(zeros=False), st.sampled_from(DTYPES), seeds)
    def test_indefinite_systems(self, values, dtype, seed):
        op, b = with_spectrum(values, dtype, seed), normal(len(values), seed=seed + 1)
        result = solve(op, b)
        residual = float((b - op.exact @ joined(result.solution)).norm() / b.norm())
        assert result.residual <= 1e-4
        assert result.residual == pytest.approx(residual, abs=50 * torch.finfo(dtype).eps)
        assert result.products == sum(op.passes)

    def test_no_curvature_along_the_vector(self):
        result = solve(Dense(torch.tensor([1.0, -1.0])), torch.ones(2))
        assert result.solution.tolist() == pytest.approx([1, -1])

    def test_stacked_vectors_share_passes_and_keep_their_form(self):
        op, b = with_spectrum(torch.linspace(-3, 5, 30)), normal(3, 30) * torch.tensor([[1e-8], [0], [1e8]])
        expected = torch.linalg.solve(op.exact, b.T).T
        for vector in (b, op.unflatten(b), list(op.unflatten(b).values())):
            solution = solve(op, vector, tol=1e-12).solution
            assert type(solution) is type(vector)
            assert_near(joined(solution), expected, rtol=1e-7, atol=0)
        assert max(op.passes) == 2

    def test_a_zero_vector_costs_nothing(self):
        result = solve(with_spectrum([0, 1, 2]), torch.zeros(3))
        assert (result.solution.tolist(), result.residual, result.products) == ([0, 0, 0], 0, 0)

    @both_dtypes
    @pytest.mark.parametrize("rank", [0, 1, 5, 40])
    def test_a_singular_system_needs_damping_unless_consistent(self, dtype, rank):
        op, b = with_spectrum([*torch.linspace(1, 9, rank), *[0] * (60 - rank)], dtype), normal(60, seed=1)
        with pytest.raises(ConvergenceError, match="singular") as caught:
            solve(op, b)
        least = float((b - op.exact @ torch.linalg.pinv(op.exact, rtol=1e-4) @ b).norm() / b.norm())
        assert "damping" in caught.value.hint
        assert least * 0.9 <= caught.value.details["residual"] <= min(1, least * 1.5)
        assert caught.value.details["products"] < 300
        assert solve(op, op.exact @ b).residual <= 1e-4

    def test_a_tolerance_below_rounding_is_not_claimed(self):
        with pytest.raises(ConvergenceError, match="float32"):
            solve(with_spectrum(decaying(50), torch.float32), normal(50), tol=1e-9)

    def test_inexact_products_are_not_taken_for_a_singular_matrix(self):
        op = with_spectrum(1 + decaying(50))
        op.apply = lambda rows: (rows @ op.exact).bfloat16().double()
        with pytest.raises(ConvergenceError, match="too inexact"):
            solve(op, normal(50))

    def test_too_few_products(self):
        op, b = with_spectrum(decaying(50, 2)), normal(50)
        with pytest.raises(ConvergenceError) as caught:
            solve(op, b, max_products=8)
        with pytest.warns(RuntimeWarning, match="max_products"):
            result = solve(op, b, max_products=8, on_unconverged="warn")
        assert caught.value.code == "not_converged"
        assert caught.value.details == {"residual": result.residual, "tol": 1e-4, "products": 8}
        assert result.residual == pytest.approx(float((b - op.exact @ result.solution).norm() / b.norm()))


def check_eigen(op, k, which="largest", tol=1e-4, **options):
    result = eigen(op, k, which=which, tol=tol, **options)
    extremeness = {"largest": torch.positive, "smallest": torch.negative, "magnitude": torch.abs}[which]
    values = torch.linalg.eigvalsh(op.exact)
    rounding = 30 * torch.finfo(op.dtype).eps * float(values.abs().max())
    expected = extremeness(values).sort(descending=True).values[:k]
    assert_near(extremeness(result.eigenvalues), expected, rtol=2 * tol, atol=rounding)
    v = joined(result.eigenvectors)
    assert_near(v @ v.T, torch.eye(k).double(), rtol=0, atol=100 * torch.finfo(op.dtype).eps)
    lengths = (v @ op.exact - result.eigenvalues[:, None] * v).norm(dim=1)
    assert (lengths <= result.residuals * result.eigenvalues.abs() + rounding).all()
    assert (result.residuals <= tol).all()
    return result


class TestEigen:
    @settings(max_examples=120)
    @given(spectra(), st.sampled_from(DTYPES), st.sampled_from(["largest", "smallest", "magnitude"]), seeds, st.data())
    def test_any_spectrum(self, values, dtype, which, seed, data):
        k = data.draw(st.integers(1, min(8, len(values))))
        rows = data.draw(st.sampled_from([2 * k + 12, 1000]))
        budget = rows * len(values) * dtype.itemsize
        check_eigen(with_spectrum(values, dtype, seed), k, which, seed=seed, memory_budget=budget)

    @both_dtypes
    @pytest.mark.parametrize("top", [[9, 9, 9, 5, 5], [9, 5, 3, 3, 2], [900, 900, 5, 4, 3], [9, 9 - 1e-5, 5, 4, 3]])
    def test_copies_above_a_bulk(self, dtype, top):
        op = with_spectrum([*top, *decaying(150)], dtype)
        for seed in range(3):
            check_eigen(op, 5, seed=seed)

    @both_dtypes
    @pytest.mark.parametrize("values", [[0] * 9, [2] * 9, [3], [3, 1, *[0] * 20], [-3, -1, *[0] * 20], range(12)])
    def test_breakdown_up_to_the_whole_spectrum(self, dtype, values):
        for k in {1, min(4, len(values)), len(values)}:
            check_eigen(with_spectrum(list(values), dtype), k)

    @both_dtypes
    @pytest.mark.parametrize("at", [0, -2, -1])
    def test_a_start_that_is_an_eigenvector(self, dtype, at):
        op = with_spectrum([0, *decaying(80)], dtype)
        start = op.unflatten(torch.linalg.eigh(op.exact).eigenvectors[:, at])
        for k in (1, 3):
            check_eigen(op, k, start=start)

    def test_a_good_start_saves_products(self):
        op = with_spectrum(decaying(100))
        cold = eigen(op)
        assert eigen(op, start=cold.eigenvectors, seed=1).products < cold.products

    def test_one_outlier_that_a_random_vector_hardly_meets(self):
        values = torch.ones(200_000).index_fill(0, torch.tensor(7), 1.5)
        assert eigen(Dense(values, torch.float32), tol=1e-2).eigenvalues.item() == pytest.approx(1.5, rel=1e-2)

    def test_few_products_for_well_separated_eigenvalues(self):
        assert eigen(Dense(decaying(20_000, 1.5), torch.float32), 5).products <= 22

    @both_dtypes
    def test_the_smallest_basis(self, dtype):
        op = with_spectrum([4, 4, 4, 3, *torch.linspace(-2, 2, 96)], dtype)
        with pytest.raises(ModelError, match="too small") as caught:
            eigen(op, 4, memory_budget=100)
        check_eigen(op, 4, memory_budget=caught.value.details["needed"])

    def test_a_preconditioner(self):
        op, p = with_spectrum(torch.linspace(-1, 2, 40)), normal(40).exp()
        result = eigen(op, 3, preconditioner=op.unflatten(p), eigenvectors=False, tol=1e-8)
        expected = torch.linalg.eigvalsh(op.exact / torch.outer(p, p).sqrt()).flip(0)[:3]
        assert_near(result.eigenvalues, expected)
        assert result.eigenvectors is None

    def test_any_shortage_of_products_is_reported(self):
        op = with_spectrum([3, 3, *decaying(40, 3)])
        for most in range(2, eigen(op, 2).products):
            with pytest.raises(ConvergenceError) as caught:
                eigen(op, 2, max_products=most)
            assert caught.value.details["products"] == most
        with pytest.warns(RuntimeWarning, match="0 of 2 eigenvalues"):
            assert eigen(op, 2, max_products=2, on_unconverged="warn").eigenvalues.shape == (2,)


class TestTraceAndDiagonal:
    @both_dtypes
    def test_exact_with_a_product_for_each_column(self, dtype):
        op = with_spectrum(normal(45), dtype)
        result = trace(op, max_products=45)
        assert (result.trace, result.std_error, result.products) == (pytest.approx(float(op.exact.trace())), 0, 45)
        assert result.per_parameter["a"] == pytest.approx(float(op.exact[:15, :15].trace()))
        assert torch.equal(joined(diagonal(op).diagonal), op.exact.diag())

    @both_dtypes
    @pytest.mark.parametrize("rank", [0, 1, 7])
    @pytest.mark.parametrize("rotated", [True, False])
    def test_exact_for_low_rank(self, dtype, rank, rotated):
        values = torch.cat([normal(rank), torch.zeros(80 - rank)])
        op = with_spectrum(values, dtype) if rotated else Dense(values.diag(), dtype)
        result, rounding = trace(op, max_products=40), 200 * torch.finfo(dtype).eps
        assert abs(result.trace - float(op.exact.trace())) <= 4 * result.std_error <= rounding
        assert result.per_parameter["a"] == pytest.approx(float(op.exact[:26, :26].trace()), abs=rounding)
        estimate = joined(diagonal(op, max_products=40).diagonal)
        assert_near(estimate, op.exact.diag(), rtol=0, atol=rounding)

    @pytest.mark.parametrize(
        "values",
        [decaying(120), decaying(120, 3), 0.7 ** torch.arange(120), normal(120), [1] * 10 + [1e-3] * 110],
        ids=["slow", "fast", "exponential", "indefinite", "step"],
    )
    def test_the_standard_error_covers_the_error(self, values):
        op = with_spectrum(values)
        results = [trace(op, max_products=30, seed=seed) for seed in range(100)]
        errors = torch.tensor([it.trace - float(op.exact.trace()) for it in results])
        claimed = torch.tensor([it.std_error for it in results])
        assert (errors.abs() <= 2 * claimed).sum() >= 87
        assert 0.4 < (errors / claimed).square().mean().sqrt() < 1.4

    def test_the_parts_are_unbiased(self):
        scales = decaying(24, 0.5)
        op = Dense(with_spectrum(decaying(24)).exact * torch.outer(scales, scales))
        traces = [trace(op, max_products=8, seed=seed) for seed in range(300)]
        assert all(math.fsum(it.per_parameter.values()) == it.trace for it in traces)
        parts = torch.tensor([list(it.per_parameter.values()) for it in traces])
        diagonals = torch.stack([joined(diagonal(op, max_products=8, seed=seed).diagonal) for seed in range(300)])
        blocks = torch.stack([it.sum() for it in op.unflatten(op.exact.diag()).values()])
        for samples, expected in ((parts, blocks), (diagonals, op.exact.diag())):
            assert ((samples.mean(0) - expected).abs() < 4 * samples.std(0) / math.sqrt(300)).all()

    def test_one_product_short_of_the_size(self):
        op = with_spectrum(decaying(11))
        assert trace(op, max_products=10).products == diagonal(op, max_products=10).products == 10


class TestDensity:
    @settings(max_examples=25)
    @given(spectra(), st.sampled_from(DTYPES), seeds)
    def test_the_weight_lies_on_the_eigenvalues(self, values, dtype, seed):
        result = density(with_spectrum(values, dtype, seed), steps=40, probes=2, seed=seed)
        assert result.nodes.shape == result.weights.shape == (2, 40)
        assert_near(result.weights.sum(1), torch.ones(2).double())
        assert float(torch.trapezoid(result.density, result.grid)) == pytest.approx(1)
        distances = (result.nodes[..., None] - values).abs().amin(-1)
        assert (result.weights * distances).sum() <= 1e-5 * values.abs().max()

    @pytest.mark.parametrize("basis_bytes", [2**29, 0])
    def test_the_moments(self, basis_bytes, monkeypatch):
        monkeypatch.setattr("gradserve_curvature._estimators.density._MOST_BASIS_BYTES", basis_bytes)
        values = decaying(500) - 0.1
        op = Dense(values, torch.float32)  # signs weigh the eigenvalues of a diagonal matrix equally
        result = density(op, steps=30, probes=3)
        for power in range(8):
            moment = float((result.weights * result.nodes**power).sum() / 3)
            assert moment == pytest.approx(float((values**power).mean()), rel=1e-4)
        mean = float(torch.trapezoid(result.grid * result.density, result.grid))
        assert mean == pytest.approx(float(values.mean()), rel=1e-4)
        assert op.passes == [3] * 30

    @pytest.mark.parametrize("value", [0.0, 2.0])
    def test_a_single_eigenvalue(self, value):
        result = density(Dense(torch.full((10,), value)))
        assert result.products == 4
        assert float(result.grid[result.density.argmax()]) == pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize("estimator", [eigen, trace, diagonal, density, solve])
def test_progress_repeatability_and_the_callers_generator(estimator):
    op, told = with_spectrum(1 + decaying(120)), []
    arguments = (op, normal(120)) if estimator is solve else (op,)
    state = torch.get_rng_state()
    result = estimator(*arguments, progress=lambda done, most: told.append((done, most)))
    assert all(before[0] < after[0] <= after[1] == before[1] for before, after in pairwise(told))
    assert told[-1][0] == result.products == sum(op.passes)
    assert_near(*(vars(each) | {"method": None} for each in (estimator(*arguments), result)), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda op: eigen(op, 7), ModelError, "only 6 eigenvalues"),
        (lambda op: eigen(op, 0), ModelError, "k is 0"),
        (lambda op: eigen(op, 3, max_products=2), ModelError, "max_products"),
        (lambda op: eigen(op, which="LA"), ModelError, "which"),
        (lambda op: eigen(op, tol=1e-17), ModelError, "cannot show"),
        (lambda op: eigen(op, start=torch.zeros(6)), DataError, "zeros"),
        (lambda op: eigen(op, start=torch.ones(2, 6)), DataError, "stack of 2"),
        (lambda op: eigen(op, preconditioner=torch.arange(6)), DataError, "in 'a'"),
        (lambda op: solve(op, torch.ones(6), tol=math.nan), ModelError, "tol"),
        (lambda op: solve(op, torch.ones(6), on_unconverged="ignore"), ModelError, "on_unconverged"),
        (lambda op: solve(op, torch.ones(0, 6)), DataError, "empty"),
        (lambda op: solve(op, torch.full((6,), math.inf)), NonFiniteError, "6 entries"),
        (lambda op: trace(op, max_products=3), ModelError, "max_products"),
        (lambda op: density(op, steps=0), ModelError, "steps"),
        (lambda op: density(Dense(op.exact * math.nan)), NonFiniteError, "product"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(with_spectrum(decaying(6)))
    assert caught.value.hint
