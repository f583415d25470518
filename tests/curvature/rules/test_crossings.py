"""What the trace and the diagonal leave out of the Hessian is symmetric, and outside every parameter's own block."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradserve_curvature import Hessian, trace
from tests.curvature.oracle import assert_close, dense_hessian, mlp, randn


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again = nn.Linear(4, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.again(self.again(self.first(x).tanh()).tanh())


class WeightFromInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        features = self.layer(x)
        return F.linear(features, features[:3].tanh())


class OwnSlope(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0][:, :3]


def attending():
    block = nn.TransformerEncoderLayer(2, 1, 3, 0.0, "gelu", batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), block, nn.Flatten(), nn.Linear(4, 3))


def convolving():
    body = nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Conv1d(2, 1, 1), nn.BatchNorm1d(1).eval()
    return nn.Sequential(nn.Unflatten(1, (1, 4)), *body, nn.Flatten())


@pytest.mark.parametrize("memory_budget", [None, 0])
@pytest.mark.parametrize("build", [mlp, Twice, WeightFromInput, OwnSlope, attending, convolving])
def test_each_parameters_block_stays_and_the_matrix_is_whole_afterwards(build, memory_budget):
    torch.manual_seed(0)
    model, x, y = build().double(), randn(6, 4), randn(6, 3)
    with sdpa_kernel(SDPBackend.MATH):
        dense = dense_hessian(F.mse_loss(model(x), y), list(model.parameters()))
    matrix, units = Hessian(model, (x, y), "mse", memory_budget=memory_budget), torch.eye(len(dense)).to(dense)
    assert_close(matrix @ units, dense)
    with matrix.for_its_diagonal():
        thinned = matrix @ units
    own_blocks = torch.block_diag(*(units.new_ones(part.numel(), part.numel()) for part in model.parameters()))
    assert_close(thinned * own_blocks, dense * own_blocks)
    assert_close(thinned, thinned.T)
    assert_close(matrix @ units, dense)


def test_an_untrained_networks_trace_has_a_fraction_of_the_error():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 4)).double()
    x, y = randn(6, 12), torch.randint(4, (6,))
    exact = float(dense_hessian(F.cross_entropy(model(x), y), list(model.parameters())).trace())
    ours, plain = (trace(Hessian(model, (x, y), "cross_entropy", tuned=tuned)) for tuned in (True, False))
    assert abs(ours.trace - exact) < 4 * ours.std_error < 2 * plain.std_error
