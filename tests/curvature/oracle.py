"""References that share no code with the library: plain autograd on one joined batch, and finite differences."""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


def mlp(inputs=4, outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs)).double()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def split(sizes, *tensors):
    return list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))


def flat(parts):
    return torch.cat([part.reshape(-1) for part in (parts.values() if isinstance(parts, dict) else parts)])


def random_vector(model):
    return flat(torch.randn_like(parameter) for parameter in model.parameters())


def plain_gradient(model, loss):
    return flat(torch.autograd.grad(loss(), list(model.parameters()), materialize_grads=True))


def differenced_product(model, loss, vector, step=1e-5):
    """Central differences of the gradient, which need no second derivative from torch."""
    start = parameters_to_vector(model.parameters()).detach()
    sides = []
    for sign in (1, -1):
        vector_to_parameters(start + sign * step * vector, model.parameters())
        sides.append(plain_gradient(model, loss))
    vector_to_parameters(start, model.parameters())
    return (sides[0] - sides[1]) / (2 * step)


def dense_hessian(loss, variables):
    gradient = flat(torch.autograd.grad(loss, variables, create_graph=True, materialize_grads=True))
    rows = (torch.autograd.grad(entry, variables, retain_graph=True, materialize_grads=True) for entry in gradient)
    return torch.stack([flat(row) for row in rows])


def assert_near(actual, expected, **tolerances):
    """Small results, and those with a row for each sample, come back on the CPU from any device."""
    torch.testing.assert_close(actual, expected, check_device=False, **tolerances)


def assert_close(actual, expected, tolerance=1e-10):
    assert_near(actual, expected, rtol=tolerance, atol=tolerance)


def dense_ggn(output, loss_of_output, variables):
    rows = (torch.autograd.grad(it, variables, retain_graph=True, materialize_grads=True) for it in output.flatten())
    jacobian, free = torch.stack([flat(row) for row in rows]), output.detach().requires_grad_()
    return jacobian.T @ dense_hessian(loss_of_output(free), [free]) @ jacobian
