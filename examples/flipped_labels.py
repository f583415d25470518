"""Finds the wrong labels in a training set, by each sample's influence on the loss of a small clean one."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import gradserve

FLIPPED, DECAY = 60, 3e-3


def train(x, y):
    model = nn.Linear(64, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9, weight_decay=DECAY)
    for _ in range(300):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def main(client):
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    x, y = torch.tensor(digits.data, dtype=torch.float32)[order] / 16, torch.tensor(digits.target)[order]
    clean, x, y = (x[:500], y[:500]), x[500:], y[500:]
    flipped = torch.randperm(len(y))[:FLIPPED]
    y[flipped] = (y[flipped] + torch.randint(1, 10, (FLIPPED,))) % 10

    batches = zip(x.split(512), y.split(512), strict=True)
    result = client.influence(train(x, y), batches, query=clean, loss="cross_entropy", damping=DECAY)
    # More of a sample changes the query's loss by minus its score, so the lowest scores do the most harm.
    suspects = result.scores.argsort()[:FLIPPED]
    found = int(torch.isin(suspects, flipped).sum())
    print(f"{FLIPPED} of {len(y):,} labels were flipped. {found} of the {FLIPPED} most harmful samples are among them.")
    return found


if __name__ == "__main__":
    with gradserve.local() as client:
        main(client)
