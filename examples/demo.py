"""Trains a small conv net on digits, gets its Hessian-vector product from the service, and survives a segfault."""

import ctypes
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradserve


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        )
        self.fc = nn.Linear(16 * 4 * 4, 10)

    def forward(self, x):
        return self.fc(self.features(x).flatten(1))


class Segfaults(Net):
    def forward(self, x):
        ctypes.string_at(0)  # stands for a fault in a C extension
        return super().forward(x)


def train(model, data):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(5):
        for x, y in DataLoader(data, batch_size=64, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    model.eval()


def plain_hvp(model, x, y, vector):
    """By double backward, on the whole data set as one batch."""
    parameters = list(model.parameters())
    gradient = torch.autograd.grad(F.cross_entropy(model(x), y), parameters, create_graph=True)
    return torch.autograd.grad(gradient, parameters, list(vector.values()))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def main():
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.images).unsqueeze(1) / 16, torch.tensor(digits.target)
    model = Net().double()
    train(model, TensorDataset(x, y))
    accuracy = (model(x).argmax(1) == y).double().mean()
    print(f"Trained a BatchNorm conv net on {len(x):,} digits, to a training accuracy of {accuracy:.1%}.")

    with gradserve.local() as client:
        print(f"Started Redis, the service and a worker at {client.url}.\n")
        data = client.upload(DataLoader(TensorDataset(x, y), batch_size=256))
        vector = {name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}
        result = client.hvp(model, data, vector=vector, loss="cross_entropy")
        expected = flat(plain_hvp(model, x, y, vector))
        error = (flat(result.hvp.values()) - expected).norm() / expected.norm()
        print(f"Hessian-vector product over {len(data)} batches, the last one ragged, in {result.stats.run_s:.2f} s.")
        print(f"Relative error against plain autograd, in float64: {error:.1e}\n")

        print("Now a model that segfaults:")
        try:
            client.grad(Segfaults(), data, loss="cross_entropy")
        except gradserve.Crashed as crash:
            for field in ("code", "message", "where", "hint"):
                print(f"  {field:<8} {getattr(crash, field)}")

        started = time.perf_counter()
        result = client.grad(model, data, loss="cross_entropy")
        print(
            f"\nThe next job is answered {time.perf_counter() - started:.2f} s later, with a loss of {result.loss:.4f}."
        )


if __name__ == "__main__":
    main()
