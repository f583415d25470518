"""The Laplace approximation, against laplace-torch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import gradserve
from benchmarks.measuring import Figure, medians
from benchmarks.workloads import Batch, images, mlp, resnet20

BATCH, PRIOR = 64, 10.0


def figures(device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    with gradserve.local(device=device) as client:
        yield from (agreement(client, loss) for loss in ("cross_entropy", "mse"))
        yield speed(client, "resnet20", resnet20, 512, device)
        yield speed(client, "mlp", mlp, 2048, device)


def by_peer(
    model: nn.Module, data: Batch, asked: Tensor, loss: str, structure: str, noise: float = 1.0
) -> list[Tensor]:
    """The log marginal likelihood, and the outputs' means and variances."""
    from laplace import Laplace

    likelihood = "regression" if loss == "mse" else "classification"
    fitted = Laplace(model, likelihood, "all", structure, prior_precision=PRIOR, sigma_noise=noise)
    fitted.fit(DataLoader(TensorDataset(*data), BATCH))
    parts = [fitted._glm_predictive_distribution(part) for part in asked.split(BATCH // 4)]
    mean, covariance = map(torch.cat, zip(*parts, strict=True))
    return [fitted.log_marginal_likelihood().detach(), mean, covariance.diagonal(dim1=1, dim2=2)]


def by_us(client: gradserve.Client, model: nn.Module, data: Batch, asked: Tensor, **fields: object) -> list[Tensor]:
    batches = list(zip(*(part.split(BATCH) for part in data), strict=True))
    found = client.laplace(model, batches, prior_precision=PRIOR, inputs=asked, **fields)
    return [found.mean.new_tensor(found.log_marginal_likelihood), found.mean, found.variance]


def agreement(client: gradserve.Client, loss: str) -> Figure:
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).double()
    x, asked = torch.randn(200, 8).double(), torch.randn(20, 8).double()
    y, noise = (torch.randn(200, 3).double(), {"noise": 0.3}) if loss == "mse" else (torch.randint(3, (200,)), {})
    ours = by_us(client, model, (x, y), asked, loss=loss, structure="full", **noise)
    theirs = by_peer(model, (x, y), asked, loss, "full", **noise)
    worst = max(float((own - other).norm() / other.norm()) for own, other in zip(ours, theirs, strict=True))
    return Figure(f"Laplace with the full GGN and {loss}: difference from laplace-torch", worst, "", at_most=1e-6)


def speed(client: gradserve.Client, name: str, build: Callable[[], nn.Module], samples: int, device: str) -> Figure:
    """On the layers that the peer's Kronecker factors cover."""
    model, data, asked = build().eval(), images(samples), images(BATCH)[0]
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    ours = partial(by_us, client, model.to(device), data, asked, loss="cross_entropy")
    theirs = partial(by_peer, model, data, asked.to(device), "cross_entropy", "kron")
    own, other = medians(ours, theirs, rounds=1)
    detail = f"{other:.1f} / {own:.1f} s, for {samples:,} samples and {BATCH} inputs"
    return Figure(
        f"Laplace's fit and predictions on {name}: speed against laplace-torch", other / own, detail, at_least=1.5
    )
