"""Models that differentiate inside `forward`, under the rules and in a wider dtype, as the estimators run them."""

import copy

import pytest
import torch
from torch import nn

from gradserve_curvature import Hessian, eigen


class SecondSlope(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 3), activation(), nn.LayerNorm(3), nn.Softmax(1), nn.Linear(3, 1))

    def forward(self, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.net(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x, create_graph=True)[0]


class Saliency(nn.Module):
    """Reads the gradient at a convolution's output, which a rule would fold away or hand over channels-last."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 2, 1)
        self.rest = nn.Sequential(nn.BatchNorm2d(2), nn.Conv2d(2, 2, 2), nn.Tanh()).eval()

    def forward(self, x):
        image = self.first(x)
        (slope,) = torch.autograd.grad(self.rest(image).square().sum(), image, create_graph=True)
        return slope.view(len(x), -1)


def dense_hessian(model, x):
    """By central differences of the loss's gradient, in float64."""
    model, x = copy.deepcopy(model).double(), x.double()
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):  # torch's fused kernel has a wrong third derivative
            module.forward = lambda h, norm=module: (
                (h - h.mean(1, keepdim=True)) * (h.var(1, keepdim=True, correction=0) + norm.eps).rsqrt() * norm.weight
                + norm.bias
            )
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()

    def gradient_at(point):
        nn.utils.vector_to_parameters(point, model.parameters())
        parts = torch.autograd.grad(model(x).square().mean(), list(model.parameters()), materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    steps = 1e-6 * torch.eye(len(weights), dtype=torch.float64, device=x.device)
    return torch.stack([(gradient_at(weights + step) - gradient_at(weights - step)) / 2e-6 for step in steps])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU, None])
def test_the_top_eigenvalue_is_that_of_finite_differences(activation, dtype, device):
    torch.manual_seed(0)
    model, x = (SecondSlope(activation), torch.randn(5, 2)) if activation else (Saliency(), torch.randn(4, 1, 3, 3))
    expected = torch.linalg.eigvalsh(dense_hessian(model.to(dtype), x.to(dtype)))[-1]
    matrix = Hessian(model.to(device), x.to(device, dtype), objective=lambda model, x: model(x).square().mean())
    assert float(eigen(matrix).eigenvalues[0]) == pytest.approx(float(expected), rel=1e-3)
