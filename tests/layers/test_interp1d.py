import importlib.util
import subprocess
import sys
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from gradserve_layers import InputError, NonFiniteError, interp1d
from gradserve_layers._interp import blocks, interpolation, search, segments
from tests import torchscript


@pytest.fixture(params=["plain", "blocked", "branchless"])
def path(request, monkeypatch):
    """Small inputs take the way of large ones too."""
    if request.param == "branchless":
        monkeypatch.setattr(interpolation, "_can_branch", lambda *_: False)
    if request.param == "blocked":
        monkeypatch.setattr(search, "FEWEST_QUERIES", 1)
        monkeypatch.setattr(search, "FEWEST_KNOTS", 2)
        monkeypatch.setattr(search, "MOST_KNOTS_PER_QUERY", 100)
        monkeypatch.setattr(segments, "FEWEST_QUERIES", 1)
        monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 12)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def case(x_rows=(3,), y_rows=(3,), query_rows=(3,), knots=5, queries=4):
    torch.manual_seed(0)
    x = (0.2 + torch.rand(*x_rows, knots, dtype=torch.float64)).cumsum(-1)
    y = torch.randn(*y_rows, knots, dtype=torch.float64)
    xnew = torch.rand(*query_rows, queries, dtype=torch.float64) * knots - 0.5
    return [it.requires_grad_() for it in (x, y, xnew)]


def by_loop(x, y, q, clamp=False):
    """The value and the slope at one query."""
    points = list(zip(x, y, strict=True))[:: 1 if x[0] < x[-1] else -1]
    pieces = [(a, b) for a, b in pairwise(points) if a[0] < b[0]]
    (x0, y0), (x1, y1) = next((it for it in pieces if q < it[1][0]), pieces[-1])
    slope = (y1 - y0) / (x1 - x0)
    if q < points[0][0] or q >= points[-1][0]:
        x0, y0 = points[0] if q < points[0][0] else points[-1]
        slope = 0.0 if clamp and q != x0 else slope
    return y0 + slope * (q - x0), slope


def by_numpy(x, y, xnew):
    return tensor(np.vectorize(np.interp, signature="(p),(n),(n)->(p)")(*(it.detach() for it in (xnew, x, y))))


@settings(max_examples=60)
@given(st.data(), st.integers(2, 9), st.sampled_from(["linear", "clamp"]))
def test_values_and_slopes_with_repeated_and_descending_knots(path, data, knots, extrapolate):
    row = st.lists(st.integers(-4, 4), min_size=knots, max_size=knots).filter(lambda it: len(set(it)) > 1)
    rows = data.draw(st.lists(st.tuples(row, st.booleans()), min_size=1, max_size=3))
    x = tensor([sorted(row, reverse=descending) for row, descending in rows])
    y = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(knots))
    xnew = torch.arange(-5, 5.5, 0.5, dtype=x.dtype).repeat(len(x), 1).requires_grad_()
    value = interp1d(x.requires_grad_(), y.requires_grad_(), xnew, extrapolate=extrapolate)
    value.sum().backward()
    curves = zip(x.tolist(), y.tolist(), strict=True)
    expected = tensor([[by_loop(*it, q, extrapolate == "clamp") for q in xnew[0].tolist()] for it in curves])
    assert_close(torch.stack([value, xnew.grad], -1), expected)
    # The value is linear in y, and moving knots and queries together changes nothing.
    assert_close((y.grad * y).sum(-1), value.sum(-1))
    assert_close(x.grad.sum(-1), -xnew.grad.sum(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spacing", ["even", "random", "crowded", "repeated", "tiny", "far"])
def test_the_table_finds_the_same_segment_as_numpy(dtype, spacing):
    torch.manual_seed(0)
    unit = torch.rand(150, 200, dtype=dtype).sort().values
    x = {
        "even": torch.linspace(0, 1, 200, dtype=dtype).repeat(150, 1),
        "random": unit,
        "crowded": unit**12,
        "repeated": (unit * 9).round(),
        "tiny": unit * torch.finfo(dtype).tiny,
        "far": unit + 1e5,
    }[spacing]
    far = torch.full_like(x, torch.inf)
    queries = torch.cat([x, x.nextafter(far), x.nextafter(-far), x.flip(0), far[:, :1], -far[:, :1]], 1)
    expected = [np.searchsorted(row[1:-1], it, "right") for row, it in zip(x.numpy(), queries.numpy(), strict=True)]
    assert np.array_equal(search.find_segments(x, queries), expected)


SHAPES = [
    ((), (), ()),
    ((), (), (3,)),
    ((), (3,), ()),
    ((), (3,), (3,)),
    ((1,), (3,), (1,)),
    ((3,), (), (3,)),
    ((3,), (3,), ()),
    ((2, 1), (3,), (2, 1, 1)),
    ((1, 1), (), (2,)),
]


@pytest.mark.parametrize("rows", SHAPES)
def test_broadcasting(path, rows):
    inputs = case(*rows)
    assert_close(interp1d(*inputs, extrapolate="clamp"), by_numpy(*inputs))
    assert torch.autograd.gradcheck(interp1d, inputs, fast_mode=True)


@pytest.mark.parametrize("extrapolate", ["linear", "clamp"])
def test_derivatives_match_finite_differences(path, extrapolate):
    def curve(x, y, xnew):
        return interp1d(x * tensor([[1], [-1]]), y, xnew * tensor([[1], [-1]]), extrapolate=extrapolate)

    inputs = case((2,), (2,), (2,), knots=4)
    assert torch.autograd.gradcheck(curve, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(curve, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_every_order_of_forward_and_reverse_gives_one_second_derivative(path):
    x, y, xnew = case()
    v = torch.randn_like(x)

    def loss(x):
        return interp1d(x, y, xnew).square().sum()

    def along(x):
        return torch.func.jvp(loss, (x,), (v,))[1]

    expected = (loss(x + 1e-4 * v) - 2 * loss(x) + loss(x - 1e-4 * v)) / 1e-8
    with forward_ad.dual_level():
        value = loss(forward_ad.make_dual(x, v))
        reverse_over_forward = torch.autograd.grad(forward_ad.unpack_dual(value).tangent, x, retain_graph=True)[0]
        forward_over_reverse = forward_ad.unpack_dual(torch.autograd.grad(value, x)[0]).tangent
    for second in (
        (reverse_over_forward * v).sum(),
        (forward_over_reverse * v).sum(),
        torch.func.jvp(along, (x,), (v,))[1],
    ):
        assert_close(second, expected, rtol=1e-4, atol=0)


def test_vmap_over_values_and_queries(path):
    x, y, xnew = case(x_rows=())
    assert_close(torch.vmap(interp1d, (None, 0, 0))(x, y, xnew), interp1d(x, y, xnew))


@pytest.mark.parametrize("extrapolate", ["linear", "clamp"])
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (0, None, 0), (1, 0, None)])
def test_vmap_over_knots(axes, extrapolate):
    def loss(x, y, xnew):
        return interp1d(x, y, xnew, extrapolate=extrapolate).square().sum()

    x, y, xnew = case()
    inputs = [(x * tensor([[1], [-1], [1]])).detach().requires_grad_(), y, xnew]
    mapped = [it[0] if axis is None else it.movedim(0, axis) for it, axis in zip(inputs, axes, strict=True)]
    whole = [it[0] if axis is None else it for it, axis in zip(inputs, axes, strict=True)]
    (expected,) = torch.autograd.grad(loss(*whole), inputs[0])
    assert_close(torch.vmap(torch.func.grad(loss), axes)(*mapped), expected)
    assert_close(torch.vmap(loss, axes)(*mapped).sum(), loss(*whole))


def test_under_vmap_an_error_names_the_sample():
    x = tensor([[[0, 1, 2], [0, 1, 2]], [[0, 3, 2], [0, 1, 2]]])
    with pytest.raises(InputError, match=r"interp1d's knots are not sorted in row \(1, 0\)"):
        torch.vmap(torch.vmap(interp1d))(x, x, x)
    with pytest.raises(InputError, match="interp1d's query 1 in row 1 of xnew is 3"):
        torch.vmap(lambda xnew: interp1d(x[0, 0], x[0, 0], xnew, extrapolate="raise"))(x[:, 0])
    with pytest.raises(InputError, match="only one out"):
        torch.vmap(lambda y: interp1d(x[0, 0], y, x[0, 0], torch.empty(3)))(x[0])


class Curve(torch.nn.Module):
    def forward(self, x, y, xnew):
        return interp1d(x, y, xnew)


TRACERS = {
    "jit": lambda inputs: torchscript.trace(Curve(), inputs),
    "fx": lambda inputs: torch.fx.symbolic_trace(Curve()),
    "make_fx": lambda inputs: make_fx(Curve())(*inputs),
    "export": lambda inputs: torch.export.export(Curve(), inputs).module(),
}


@pytest.mark.cpu_only("on a GPU a traced check is an assertion in a kernel, which ends the process's CUDA context")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_for_other_knots_and_keeps_its_check(tracer):
    x, y, xnew = (it.detach() for it in case())
    traced = TRACERS[tracer]((x, y, xnew))
    x = tensor([[4, 3, 2, 1, 0], [0, 0, 1, 2, 2], [0, 1, 1, 2, 3]])
    curves = zip(x.tolist(), y.tolist(), xnew.tolist(), strict=True)
    assert_close(traced(x, y, xnew), tensor([[by_loop(*it, q)[0] for q in queries] for *it, queries in curves]))
    with pytest.raises((InputError, RuntimeError, torch.jit.Error), match="interp1d's knots"):
        traced(x.roll(1, 1), y, xnew)


@settings(max_examples=60)
@given(st.data(), st.sampled_from([0, 1_700_000_000, 1_700_000_000_123_456_789, -(2**62)]), st.sampled_from([1, -1]))
def test_integer_knots_and_queries_are_exact(data, origin, direction):
    near = st.builds(lambda far, step: origin + far * 10**17 + step, st.integers(0, 1), st.integers(-9, 9))
    x = sorted(data.draw(st.lists(near, min_size=2, max_size=6).filter(lambda it: len(set(it)) > 1)))[::direction]
    y = data.draw(st.lists(st.integers(-9, 9), min_size=len(x), max_size=len(x)))
    xnew = data.draw(st.lists(near.filter(lambda it: min(x) <= it <= max(x)), min_size=1, max_size=4))
    for queries in (torch.tensor(xnew), torch.tensor(xnew).double()):
        expected = [by_loop(x, list(map(Fraction, y)), Fraction(q), clamp=True)[0] for q in queries.tolist()]
        assert_close(interp1d(torch.tensor(x), tensor(y), queries, None, "clamp"), tensor(list(map(float, expected))))


def test_integer_queries_are_not_rounded_to_the_knots_dtype():
    x = torch.tensor([2.0**30, 2.0**30 + 128])
    assert interp1d(x, torch.tensor([0.0, 128]), torch.tensor([2**30 + 3])).tolist() == [3]


def test_failure_5_results_assigned_in_a_loop_give_the_gradient_by_the_queries(path):
    x, y, xnew = case(query_rows=(4, 3))
    result, optimizer = torch.zeros_like(xnew), torch.optim.SGD([xnew], lr=0.1)
    for i in range(4):
        result[i] = interp1d(x, y, xnew[i])
    result.square().sum().backward()
    points = [[[by_loop(x[r].tolist(), y[r].tolist(), q) for q in it[r]] for r in range(3)] for it in xnew.tolist()]
    expected = xnew.detach() - 0.1 * 2 * tensor(points).prod(-1)
    optimizer.step()
    assert_close(xnew, expected)


def test_a_large_input_as_it_comes():
    inputs = case((300,), (300,), (300,), knots=400, queries=500)
    value = interp1d(*inputs, extrapolate="clamp")
    assert_close(value, by_numpy(*inputs))
    for which, grad in enumerate(torch.autograd.grad(value.sum(), inputs)):
        v = torch.randn_like(grad)
        up, down = (by_numpy(*(it + h * v if i == which else it for i, it in enumerate(inputs))) for h in (1e-8, -1e-8))
        assert_close((grad * v).sum(), (up - down).sum() / 2e-8, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("x", "y", "xnew", "expected"),
    [
        ([0, 1], [[0, 1], [10, 30]], [0.5], [[0.5], [20]]),
        ([0, 1e-8, 2e-8], [0, 1, 0], [5e-9, 1e-8], [0.5, 1]),
        ([2, 1, 0], [4, 1, 0], [0.5, 1.5], [0.5, 2.5]),
        ([0, 1, 1], [0, 2, 2], [1, 2], [2, 4]),
    ],
    ids=["shared x", "close knots", "descending", "repeated last knot"],
)
def test_where_torchinterp1d_is_silently_wrong(path, x, y, xnew, expected):
    assert_close(interp1d(*(tensor(it).float() for it in (x, y, xnew))), tensor(expected).float())


def test_the_curve_meets_its_knots_exactly(path):
    x, y, _ = (it.float() for it in case())
    assert torch.equal(interp1d(x, y, x, extrapolate="raise"), y)


def test_queries_that_are_not_finite(path):
    x, y, xnew = tensor([0, 1, 2]).requires_grad_(), tensor([1, 2, 5]), tensor([-torch.inf, torch.inf, torch.nan])
    assert_close(interp1d(x, y, xnew), xnew, equal_nan=True)
    assert_close(interp1d(x, y, xnew, extrapolate="clamp"), tensor([1, 5, torch.nan]), equal_nan=True)
    interp1d(x, y, xnew[:2], extrapolate="clamp").sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("shape", [(3, 4), (12,)])
def test_out_is_filled_and_differentiable(shape):
    inputs, out = case(), torch.empty(shape, dtype=torch.float64)
    assert_close(interp1d(*inputs, out), interp1d(*inputs))
    assert_close(torch.autograd.grad(out.sum(), inputs), torch.autograd.grad(interp1d(*inputs).sum(), inputs))
    with pytest.raises(InputError, match=r"out is.*\(5,\)"):
        interp1d(*inputs, out=torch.empty(5))


def test_the_result_may_be_changed_in_place(path):
    inputs = case((), (), ())
    assert torch.autograd.gradcheck(lambda *it: interp1d(*it).mul_(2), inputs)


def test_empty_and_scalar_queries(path):
    assert interp1d(*case(queries=0)).shape == (3, 0)
    assert interp1d(*case((0,), (0,), (0,))).shape == (0, 4)
    assert_close(interp1d(tensor([0, 2]), tensor([[0, 4], [1, 2]]), tensor(1)), tensor([2, 1.5]))


def test_integers_and_complex_values():
    seconds = torch.tensor([0, 2]) + 1_700_000_000
    assert_close(interp1d(seconds, torch.tensor([0, 1]), seconds[:1] + 1), torch.tensor([0.5]))
    assert_close(interp1d(torch.tensor([0.0, 1]), torch.tensor([1j, 2]), torch.tensor([0.5])), torch.tensor([1 + 0.5j]))


def test_autocast_and_half_precision(path, device):
    x, y, xnew = (it.to(device, torch.bfloat16) for it in case())
    exact = interp1d(x.float(), y.float(), xnew.float())
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(interp1d(x.float(), y, xnew), exact)
        assert torch.equal(interp1d(x, y, xnew), exact.bfloat16())


def test_another_device(device):
    results = []
    for where in ("cpu", device):
        inputs = [it.detach().float().to(where).requires_grad_() for it in case(y_rows=())]
        value = interp1d(*inputs)
        assert value.device.type == where
        results.append([it.cpu() for it in (value, *torch.autograd.grad(value.sum(), inputs))])
    assert_close(*results, rtol=1e-4, atol=1e-4)
    with pytest.raises(InputError, match="one device"):
        interp1d(inputs[0].to("meta"), *inputs[1:])


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([[0, 1, 2], [2, 1, 0], [0, 3, 2]], InputError, "not sorted in row 2 of x.*knot 1 is 3 and knot 2 is 2"),
        ([[[0, 1, 2], [2, 3, 0]]], InputError, r"not sorted in row \(0, 1\)"),
        ([0, 1, 0], InputError, "not sorted in x"),
        ([[0, 1, 2], [1, 1, 1]], InputError, "row 1 of x are all 1"),
        ([[0, 1, 2], [0, torch.nan, 2]], NonFiniteError, "knot 1 in row 1 of x is nan"),
        ([0, 1, torch.inf], NonFiniteError, "knot 2 in x is inf"),
        ([-1e308, 0, 1e308], NonFiniteError, "overflows"),
        ([0, 1], InputError, "differ in their last axis"),
        ([[0, 1, 2]] * 4, InputError, r"\(4, 3\).*do not broadcast"),
    ],
)
def test_bad_knots(path, x, error, message):
    with pytest.raises(error, match=message) as caught:
        interp1d(tensor(x), torch.zeros(2, 3) if "broadcast" in message else torch.zeros(3), torch.zeros(1))
    assert caught.value.hint


def test_bad_queries_and_options(path):
    x = tensor([[0, 2], [1, 0]])
    with pytest.raises(InputError, match=r"query 1 in row 1 of xnew is 1.5.*\[0, 1\]"):
        interp1d(x, x, tensor([1, 1.5]), extrapolate="raise")
    with pytest.raises(InputError, match="nearest"):
        interp1d(x, x, x, extrapolate="nearest")
    with pytest.raises(InputError, match="no segment"):
        interp1d(x[:, :1], x[:, :1], x)


def test_the_example_learns_a_curve_that_beats_a_line():
    spec = importlib.util.spec_from_file_location("example", Path(__file__).parents[2] / "examples/learned_curve.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    curve, line = example.main()
    assert curve < 0.8 * line


def test_the_first_call_imports_nothing():
    program = """
import sys, torch
from gradserve_layers import interp1d

torch.ones((), requires_grad=True).backward()  # which has imports of its own
x, y, before = torch.arange(4.0), torch.ones(3, 4, requires_grad=True), set(sys.modules)
interp1d(x, y, x + 0.5).sum().backward()
print(*(set(sys.modules) - before))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
