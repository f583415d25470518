"""A caller who trains with TF32 or bfloat16 matrix products still gets an estimator's full digits."""

import torch
from torch import nn

from gradserve_curvature import Hessian, eigen


def test_eigenvectors_are_orthonormal_and_the_setting_is_put_back():
    model = nn.Sequential(nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 4))
    matrix, during = Hessian(model, (torch.randn(32, 128), torch.randn(32, 4)), "mse"), set()
    torch.set_float32_matmul_precision("medium")
    try:
        found = eigen(matrix, k=3, progress=lambda *_: during.add(torch.get_float32_matmul_precision()))
        assert (during, torch.get_float32_matmul_precision()) == ({"highest"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")
    vectors = matrix.flatten(found.eigenvectors).double()
    assert (vectors @ vectors.T - torch.eye(3)).abs().max() < 1e-5
