"""Tracks sharpness, the Hessian's top eigenvalue, while a net trains. Training never waits for it."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import gradserve

RATE = 1.0


def main(client):
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    data = client.upload(zip(x.split(600), y.split(600), strict=True))
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    jobs = {}
    for step in range(101):
        if step % 10 == 0:  # the weights have been copied when this returns
            jobs[step] = client.submit("eigen", model, data, loss="cross_entropy", eigenvectors=False)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    results = {step: job.result() for step, job in jobs.items()}
    print(f"Gradient descent is stable while sharpness stays under 2 / rate = {2 / RATE:g}.")
    for step, result in results.items():
        print(f"step {step:3}  loss {result.loss:.3f}  sharpness {result.eigenvalues[0]:.2f}")
    return results


if __name__ == "__main__":
    with gradserve.local() as client:
        main(client)
