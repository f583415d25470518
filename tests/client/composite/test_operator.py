"""`client.operator`, against a dense Hessian in float64."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import cg, eigsh, lobpcg
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradserve

LAYERS = [{"type": "Linear", "args": [2, 3]}, {"type": "Tanh"}, {"type": "Linear", "args": [3, 2]}]


@pytest.fixture
def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    x, y = torch.randn(10, 2), torch.randn(10, 2)

    def loss(flat):
        w1, b1, w2, b2 = flat.split([6, 3, 6, 2])
        return F.mse_loss((x.double() @ w1.view(3, 2).T + b1).tanh() @ w2.view(2, 3).T + b2, y.double())

    flat = nn.utils.parameters_to_vector(model.parameters()).double()
    return model, x, y, torch.autograd.functional.hessian(loss, flat).numpy()


def test_scipys_solvers(client, problem):
    model, x, y, dense = problem
    dense, random = dense + 3 * np.eye(17), np.random.default_rng(0)
    matrix = client.operator(model, (x, y), loss="mse", damping=3, dtype="float64")
    assert (matrix.shape, matrix.dtype) == ((17, 17), np.float64)
    largest, b = np.linalg.eigvalsh(dense)[-2:], random.normal(size=17)
    np.testing.assert_allclose(eigsh(matrix, k=2, v0=b)[0], largest)
    np.testing.assert_allclose(np.sort(lobpcg(matrix, random.normal(size=(17, 2)), tol=1e-4, maxiter=50)[0]), largest)
    np.testing.assert_allclose(cg(matrix, b, rtol=1e-10)[0], np.linalg.solve(dense, b))


def test_any_vector_of_a_model_in_files(client, problem, tmp_path):
    model, x, y, dense = problem
    torch.save(model.state_dict(), tmp_path / "net.pt")
    stack = gradserve.Layers(LAYERS, checkpoint=tmp_path / "net.pt")
    matrix, dense = client.operator(stack, (x, y), loss="mse", params="0.*"), dense[:9, :9]
    (tmp_path / "net.pt").unlink()
    v = np.random.default_rng(0).normal(size=(9, 3))
    assert matrix.dtype == (matrix @ v.astype(np.float32)).dtype == np.float32
    for vector in (v, v[:, 0], v[:, :1], v[:, :0], v[::-1], v + 1j * v[::-1], np.arange(9), 1e-200 * v, 0 * v):
        product, expected = matrix.H @ vector, dense @ vector
        assert (product.shape, product.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(product, expected, atol=1e-5 * np.abs(vector).max(initial=0))


def test_a_model_in_bfloat16_gives_a_linear_operator(client, problem):
    model, x, y, _ = problem
    matrix = client.operator(model.bfloat16(), (x, y), loss="mse")
    exact = client.operator(model.double(), (x, y), loss="mse")
    v = np.random.default_rng(0).normal(size=17)
    np.testing.assert_allclose(matrix @ v, exact @ v, atol=1e-5)


def test_it_stays_one_matrix_and_leaves_no_jobs(client, problem):
    model, x, y, _ = problem
    model.insert(1, nn.Dropout(0.3))
    loader = DataLoader(TensorDataset(x, y), batch_size=4, shuffle=True)
    matrix = client.operator(model, loader, loss=lambda a, b: (a - b).cosh().mean(), tags="one-matrix")
    first = matrix @ np.eye(17)
    np.testing.assert_allclose(first, first.T, atol=1e-5)
    model[0].weight.data.zero_()
    x.zero_()
    np.testing.assert_allclose(matrix @ np.ones(17), first.sum(1), atol=1e-5)
    assert client.jobs(tag="one-matrix") == []


def test_lost_files_are_sent_again_unless_they_have_changed(tmp_path):
    model, x = nn.Linear(300, 300, bias=False), torch.eye(300)  # too large for the SDK to keep a copy
    with gradserve.local(data_dir=tmp_path, device="cpu") as client:
        matrix, v = client.operator(model, (x, x), loss="mse"), np.arange(300.0**2)
        shutil.rmtree(tmp_path / "blobs/v1/default/blobs")
        np.testing.assert_allclose(matrix @ v, 2 * v / 300**2, rtol=1e-5)
        shutil.rmtree(tmp_path / "blobs/v1/default/blobs")
        model.weight.data.zero_()
        with pytest.raises(gradserve.RequestError, match="changed while it was needed"):
            matrix @ v


def test_what_an_operator_does_not_take(client, problem):
    model, x, y, _ = problem
    with pytest.raises(gradserve.RequestError, match="wrt: an operator"):
        client.operator(model, (x, y), loss="mse", wrt="input")
    with pytest.raises(gradserve.RequestError, match="loss has no default"):
        client.operator(model, (x, y))
    with pytest.raises(gradserve.RequestError, match="is complex"):
        client.operator(nn.Linear(2, 1, dtype=torch.cfloat), x.cfloat(), objective=lambda f, z: f(z).abs().sum())
