"""The curvature kinds through the real service, against dense float64 matrices."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import gradserve
from gradserve_layers import DEQ, Reversible
from tests.cluster import eventually
from tests.sandbox.jobs.test_layer_kinds import Cell, couplings, labelled, ragged, stored, unrolled
from tests.worker.faults import assert_serves

CLOSE = {"rtol": 1e-6, "atol": 1e-8}
LOSS = {"loss": "cross_entropy"}


def flat(named, lead=0):
    return torch.cat([tensor.flatten(lead) for tensor in named.values()], -1)


def jacobian(values, parameters, **options):
    rows = [torch.autograd.grad(it, parameters, retain_graph=True, materialize_grads=True, **options) for it in values]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


class Dense:
    """A model, its data, and each matrix written out by plain autograd on `forward`."""

    def __init__(self, model, forward):
        self.model, (self.x, self.y) = model, labelled()
        self.data, self.query = ragged(self.x, self.y), labelled()
        parameters, output = list(model.parameters()), forward(self.x)
        losses = F.cross_entropy(output, self.y, reduction="none")
        self.per_sample = jacobian(losses, parameters)
        self.query_gradient = jacobian([F.cross_entropy(forward(self.query[0]), self.query[1])], parameters)[0]
        rows, chances = jacobian(output.flatten(), parameters), output.detach().softmax(1)
        middle = torch.block_diag(*(p.diag() - p.outer(p) for p in chances)) / len(losses)
        self.matrices = {
            "hessian": jacobian(jacobian([losses.mean()], parameters, create_graph=True)[0], parameters),
            "ggn": rows.T @ middle @ rows,
            "empirical_fisher": self.per_sample.T @ self.per_sample / len(losses),
        }
        self.size = rows.shape[1]
        self.identity = torch.eye(self.size, dtype=torch.float64)


@pytest.fixture(scope="module", params=["plain", "layers"])
def dense(request):
    torch.manual_seed(0)
    if request.param == "plain":
        model = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Tanh(), nn.Linear(3, 4)).double()
        return Dense(model, model)
    blocks, cell = couplings(1), Cell()
    model = nn.Sequential(Reversible(*blocks), DEQ(cell, tol=1e-12)).eval()
    return Dense(model, lambda x: unrolled(cell, stored(blocks, x), torch.zeros_like(x)))


@pytest.mark.parametrize("matrix", ["hessian", "ggn", "empirical_fisher"])
def test_products_of_each_matrix(client, dense, matrix):
    vectors = torch.randn(2, dense.size, dtype=torch.float64)
    result = client.hvp(dense.model, dense.data, vector=vectors, matrix=matrix, damping=0.5, **LOSS)
    assert_close(flat(result.hvp, 1), vectors @ (dense.matrices[matrix] + 0.5 * dense.identity), **CLOSE)


def test_the_sampled_fisher_is_one_matrix_that_follows_the_seed(client, dense):
    vector = torch.randn(dense.size, dtype=torch.float64)
    first, again, other = (
        flat(client.hvp(dense.model, dense.data, vector=vector, matrix="fisher", seed=seed, **LOSS).hvp)
        for seed in (1, 1, 2)
    )
    assert_close(first, again)
    assert not torch.allclose(first, other)
    assert first @ vector > 0


def test_per_sample_gradients(client, dense):
    result = client.grad(dense.model, dense.data, per_sample=True, **LOSS)
    assert_close(flat(result.grad, 1), dense.per_sample, **CLOSE)


@pytest.mark.parametrize("which", ["largest", "smallest"])
def test_eigen(client, dense, which):
    result = client.eigen(dense.model, dense.data, k=3, which=which, tol=1e-8, **LOSS)
    spectrum, vectors = torch.linalg.eigvalsh(dense.matrices["hessian"]), flat(result.eigenvectors, 1)
    assert_close(result.eigenvalues, (spectrum.flip(0) if which == "largest" else spectrum)[:3], **CLOSE)
    assert_close(vectors @ dense.matrices["hessian"], result.eigenvalues[:, None] * vectors, rtol=0, atol=1e-6)
    assert result.values["eigenvalues"] == result.eigenvalues.tolist()
    assert result.record.progress.model_dump() == {
        "done": result.products,
        "total": result.products,
        "unit": "products",
    }
    assert result.warnings == []


def test_eigen_with_a_preconditioner_and_a_start(client, dense):
    scales, start = torch.rand(2, dense.size, dtype=torch.float64) + 0.5
    fields = {"matrix": "ggn", "preconditioner": scales, "start": start, "eigenvectors": False, "tol": 1e-8}
    result = client.eigen(dense.model, dense.data, **fields, **LOSS)
    scaled = dense.matrices["ggn"] / scales.outer(scales).sqrt()
    assert_close(result.eigenvalues, torch.linalg.eigvalsh(scaled)[-1:], **CLOSE)
    assert "eigenvectors" not in result.tensors


def test_trace_and_diagonal_are_exact_given_enough_products(client, dense):
    trace, expected = client.trace(dense.model, dense.data, **LOSS), dense.matrices["hessian"].diagonal()
    assert (trace.trace, trace.std_error) == pytest.approx((expected.sum().item(), 0), abs=1e-7)
    assert sum(trace.per_parameter.values()) == pytest.approx(trace.trace)
    assert_close(flat(client.diagonal(dense.model, dense.data, **LOSS).diagonal), expected, **CLOSE)


def test_density(client, dense):
    result = client.density(dense.model, dense.data, steps=20, probes=2, **LOSS)
    assert result.nodes.shape == result.weights.shape == (2, 20)
    assert torch.trapezoid(result.density, result.grid).item() == pytest.approx(1, abs=1e-3)
    assert result.nodes.max().item() == pytest.approx(
        torch.linalg.eigvalsh(dense.matrices["hessian"])[-1].item(), rel=1e-3
    )


def test_solve_with_an_indefinite_matrix(client, dense):
    matrix, vector = dense.matrices["hessian"] + 0.01 * dense.identity, torch.randn(dense.size, dtype=torch.float64)
    assert torch.linalg.eigvalsh(matrix)[0] < 0
    result = client.solve(dense.model, dense.data, vector=vector, damping=0.01, tol=1e-7, **LOSS)
    assert (matrix @ flat(result.solution) - vector).norm() / vector.norm() < 2e-7
    assert result.residual <= 1e-7


def test_influence(client, dense):
    result = client.influence(dense.model, dense.data, query=dense.query, damping=0.1, tol=1e-9, **LOSS)
    direction = torch.linalg.solve(dense.matrices["ggn"] + 0.1 * dense.identity, dense.query_gradient)
    assert_close(result.scores, dense.per_sample @ direction, **CLOSE)


def test_not_converging_is_an_error_with_the_residual_unless_told_to_warn(client, dense):
    fields = {"vector": torch.ones(dense.size), "damping": 0.01, "max_products": 4, **LOSS}
    with pytest.raises(gradserve.NotConverged) as caught:
        client.solve(dense.model, dense.data, **fields)
    result = client.solve(dense.model, dense.data, on_unconverged="warn", **fields)
    assert result.residual == pytest.approx(caught.value.details["residual"])
    assert result.residual > 1e-4
    assert result.warnings


@pytest.mark.parametrize(
    ("kind", "fields", "error", "text"),
    [
        ("eigen", {"k": 0}, gradserve.RequestError, "k: "),
        ("eigen", {"k": 21}, gradserve.JobError, "21"),
        ("eigen", {"preconditioner": -torch.ones(20)}, gradserve.InvalidData, "positive"),
        ("trace", {"tol": 0.1}, gradserve.RequestError, "tol: "),
        ("solve", {}, gradserve.RequestError, "vector: "),
        ("solve", {"vector": torch.ones(3)}, gradserve.InvalidData, "20"),
        ("influence", {"query": torch.ones(2, 4)}, gradserve.InvalidData, "query"),
        ("density", {"matrix": "ggn", "loss": "model"}, gradserve.RequestError, "apart from its loss"),
    ],
)
def test_bad_input_is_named(client, kind, fields, error, text):
    with pytest.raises(error, match=text):
        client.run(kind, nn.Linear(4, 4), labelled(), **LOSS | fields)


def test_an_iterative_job_that_runs_out_of_memory_recovers(client):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2000), nn.Tanh(), nn.Linear(2000, 4))
    x, y = torch.randn(6000, 4), torch.randint(4, (6000,))
    fields = {"steps": 2, "probes": 1, **LOSS}
    result = client.density(model, (x, y), limits={"memory_mib": 150}, **fields)
    assert "ran out of memory" in result.warnings[-1]
    assert_close(result.nodes, client.density(model, (x, y), **fields).nodes, rtol=1e-3, atol=1e-4)


def test_a_long_job_shows_progress_and_can_be_canceled(client):
    model = nn.Sequential(nn.Linear(4, 2000), nn.Tanh(), nn.Linear(2000, 4))
    job = client.submit("density", model, (torch.randn(2000, 4), torch.randint(4, (2000,))), probes=10_000, **LOSS)
    assert eventually(lambda: job.record.progress.done and job.record.progress).unit == "products"
    assert job.cancel()
    assert_serves(client)


@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        ("eigen -k 2", "eigenvalues", [4.0, 1.0]),
        ("diagonal --matrix ggn", "diagonal/weight", [[1.0, 4.0]]),
        ("solve --vector v.npz --damping 1", "solution/weight", [[0.5, 0.2]]),
        ("influence --query b.npz --damping 0", "scores", [2.0, 2.0]),
    ],
)
def test_from_the_command_line(client, tmp_path, arguments, name, expected):
    """With weights of 0 and this batch, the Hessian of the mean squared error is diag(1, 4)."""
    (tmp_path / "m.py").write_text("import torch\nline = torch.nn.Linear(2, 1, bias=False)\nline.weight.data.zero_()\n")
    np.savez(tmp_path / "b.npz", input=np.float32([[1, 0], [0, 2]]), target=np.float32([[1], [1]]))
    np.savez(tmp_path / "v.npz", weight=np.float32([[1, 1]]))
    words = f"run {arguments} --model m.py:line --loss mse --data b.npz --url {client.url} --out out".split()
    subprocess.run([sys.executable, "-m", "gradserve", *words], cwd=tmp_path, check=True)
    assert_close(load_file(tmp_path / "out")[name].float(), torch.tensor(expected))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 3).bfloat16(), nn.Linear(3, 4)

    def forward(self, x):
        return self.head(self.body(x.bfloat16()).tanh().float())


def test_a_model_in_mixed_precision(client):
    torch.manual_seed(0)
    model = Mixed()
    exact = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 4)).double()
    nn.utils.vector_to_parameters(flat(dict(model.named_parameters())).double(), exact.parameters())
    dense = Dense(exact, exact)
    top = client.eigen(model, dense.data, **LOSS)
    vector, value = flat(top.eigenvectors, 1)[0].double(), top.eigenvalues[0]
    assert (dense.matrices["hessian"] @ vector - value * vector).norm() < 1.1e-4 * value
    assert top.loss == pytest.approx(F.cross_entropy(exact(dense.x), dense.y).item(), rel=1e-6)
    scores = dense.per_sample @ torch.linalg.solve(dense.matrices["ggn"] + dense.identity, dense.query_gradient)
    found = client.influence(model, dense.data, query=dense.query, damping=1, **LOSS)
    assert_close(found.scores.double(), scores, rtol=0, atol=1e-3)
    with pytest.raises(gradserve.GradserveError, match="rounding of products in bfloat16"):
        client.eigen(exact, dense.data, dtype="bfloat16", **LOSS)


def test_real_and_complex_parameters(client):
    def objective(model, x):
        return model["real"].square().sum() + (2 * model["both"].real ** 2 + 3 * model["both"].imag ** 2).sum()

    model = nn.ParameterDict({"real": torch.ones(1), "both": torch.ones(2, dtype=torch.cfloat)})
    job = {"model": model, "data": torch.zeros(1), "objective": objective}
    assert client.trace(**job).per_parameter == {"real": 2, "both": 20}
    assert client.diagonal(**job).diagonal["both"].tolist() == [4 + 6j] * 2
    assert client.density(**job).nodes.max() == pytest.approx(6, rel=1e-5)
    solved = client.solve(**job, vector={"real": torch.ones(1), "both": torch.full((2,), 4 + 3j)}).solution
    assert_close(solved, {"real": torch.tensor([0.5]), "both": torch.full((2,), 1 + 0.5j)})
