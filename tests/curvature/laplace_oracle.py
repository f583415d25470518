"""The Laplace approximation from dense Jacobians, in float64, as in a textbook."""

import math

import torch
import torch.nn.functional as F

from tests.curvature.oracle import dense_ggn, flat


def jacobian(model, x):
    """Shaped (*output, parameters)."""
    output, weights = model(x), list(model.parameters())
    rows = [flat(torch.autograd.grad(y, weights, retain_graph=True, materialize_grads=True)) for y in output.flatten()]
    return torch.stack(rows).view(*output.shape, -1)


def gaussian(noise):
    return lambda output, y: -torch.distributions.Normal(output, noise).log_prob(y).sum()


def categorical(output, y):
    return F.cross_entropy(output, y, reduction="sum")


def bernoulli(output, y):
    return F.binary_cross_entropy_with_logits(output, y, reduction="sum")


class Dense:
    def __init__(self, model, x, y, negative_log_likelihood, *, is_diagonal=False):
        self.model, self.weights = model, flat(model.parameters()).detach()
        self.log_likelihood = -negative_log_likelihood(model(x), y).item()
        ggn = dense_ggn(model(x), lambda output: negative_log_likelihood(output, y), list(model.parameters()))
        self.ggn = ggn.diagonal().diag() if is_diagonal else ggn

    def precision(self, prior):
        return self.ggn + prior * torch.eye(len(self.ggn), dtype=torch.float64)

    def evidence(self, prior):
        ratio = float(torch.logdet(self.precision(prior).cpu())) - len(self.ggn) * math.log(prior)
        return self.log_likelihood - (ratio + prior * float(self.weights.square().sum())) / 2

    def variance(self, x, prior):
        rows = jacobian(self.model, x)
        return (rows @ torch.linalg.inv(self.precision(prior)) * rows).sum(-1)
