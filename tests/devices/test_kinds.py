"""One job of every kind through the real service, on each device and in each dtype, against the CPU's float64."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from gradserve_common.protocol.registry import JOB_REQUEST
from gradserve_layers import AdditiveCoupling, Reversible

ERRORS = {"float32": 2e-4, "bfloat16": 0.1}  # relative to the norm of the whole result
TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "bfloat16": 3e-2}  # that an iteration is asked for
LOSS = {"loss": "cross_entropy"}
EXACT = {"max_products": 100}  # more than the network has parameters


class Cell(nn.Linear):
    def forward(self, z, x):
        return torch.tanh(0.5 * super().forward(z) + x)


def labelled(*shape):
    return [(torch.randn(count, *shape), torch.randint(3, (count,))) for count in (6, 3)]


def images():
    layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.GELU(), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 3)
    return nn.Sequential(*layers).eval(), labelled(1, 3, 3)


def couplings():
    def half():
        return nn.Sequential(nn.Linear(2, 2), nn.Tanh())

    return Reversible(AdditiveCoupling(half(), half()), AdditiveCoupling(half(), half())), labelled(4)


def curve():
    return torch.arange(5.0), torch.randn(5), torch.tensor([0.5, 1.25, 3.75])


def vector():
    return {"vector": [torch.randn_like(parameter) for parameter in images()[0].parameters()]}


def queries():
    return {"queries": labelled(1, 3, 3), "refine": 5, "damping": 1.0}


def damped(tol):
    return LOSS | {"matrix": "ggn", "damping": 1.0, "tol": tol}


# By kind: its arguments, its fields for a tolerance, and the results to compare.
JOBS = {
    "forward": (images, lambda _: {}, lambda result: result.output),
    "grad": (images, lambda _: LOSS | {"per_sample": True}, lambda result: result.grad),
    "jvp": (images, lambda _: vector(), lambda result: result.jvp),
    "jacobian": (images, lambda _: {}, lambda result: result.jacobian),
    "hvp": (images, lambda _: LOSS | vector(), lambda result: result.hvp),
    "eigen": (images, lambda tol: LOSS | {"k": 2, "tol": tol}, lambda result: result.eigenvalues),
    "trace": (images, lambda _: LOSS | EXACT, lambda result: torch.tensor([*result.per_parameter.values()])),
    "diagonal": (images, lambda _: LOSS | EXACT, lambda result: result.diagonal),
    "density": (images, lambda _: LOSS | {"steps": 30, "probes": 1}, lambda result: result.nodes.max()),
    "solve": (images, lambda tol: damped(tol) | vector(), lambda result: result.solution),
    "influence": (images, lambda tol: damped(tol) | {"query": labelled(1, 3, 3)[0]}, lambda result: result.scores),
    "factors": (images, lambda _: LOSS, lambda result: torch.tensor(result.mean_eigenvalue)),
    "index": (images, lambda _: LOSS, lambda result: torch.tensor(result.damping)),
    "self_influence": (images, lambda _: LOSS | {"damping": 1.0}, lambda result: result.scores),
    "attribution": (images, lambda _: LOSS | queries(), lambda result: result.scores),
    "landscape": (images, lambda _: LOSS | {"points": 3}, lambda result: result.losses),
    "laplace": (images, lambda _: LOSS | {"inputs": torch.randn(2, 1, 3, 3)}, lambda result: result.probabilities),
    "deq": (lambda: (Cell(4, 4), labelled(4)), lambda tol: LOSS | {"tol": tol}, lambda result: result.grad),
    "invertible": (couplings, lambda tol: LOSS | {"tol": tol}, lambda result: result.grad),
    "interp1d": (curve, lambda _: {}, lambda result: (result.output, result.input_grad)),
    "probe": (images, lambda _: LOSS | {"taps": ["0", "4"]}, lambda result: result.taps),
    "check": (images, lambda _: LOSS, lambda result: torch.tensor(float(result.ok))),
}


def answer(client, kind, dtype):
    arguments, fields, results = JOBS[kind]
    torch.manual_seed(0)
    result = getattr(client, kind)(*arguments(), dtype=dtype, **fields(TOLERANCES[dtype]))
    return torch.cat([part.double().flatten() for part in tree_leaves(results(result))])


@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize("kind", JOB_REQUEST.json_schema()["discriminator"]["mapping"])
def test_a_job(any_client, client, kind, dtype, record_property):
    exact = answer(client, kind, "float64")
    error = float((answer(any_client, kind, dtype) - exact).norm() / exact.norm())
    record_property(f"Relative error in {dtype}", f"{kind} {error:.0e}")
    assert error < ERRORS[dtype]
