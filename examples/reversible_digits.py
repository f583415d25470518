"""A 24-block reversible network learns scikit-learn's digits, and keeps no block's activations.

python examples/reversible_digits.py
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from gradserve_layers import AdditiveCoupling, Reversible, is_invertible

DEPTH, WIDTH, EPOCHS = 24, 64, 4


def half() -> nn.Module:
    last = nn.Linear(WIDTH, WIDTH // 2)
    nn.init.zeros_(last.weight)  # each block starts close to the identity
    return nn.Sequential(nn.Linear(WIDTH // 2, WIDTH), nn.BatchNorm1d(WIDTH), nn.GELU(), nn.Dropout(0.1), last)


def main() -> float:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    train, test = torch.randperm(len(images)).split([1400, len(images) - 1400])

    body = Reversible(*(AdditiveCoupling(half(), half()) for _ in range(DEPTH)))
    model = nn.Sequential(body, nn.Linear(WIDTH, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
    for epoch in range(1, EPOCHS + 1):
        for batch in train[torch.randperm(len(train))].split(200):
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}, input rebuilt to {body.report.reconstruction_error:.0e}")

    model.eval()
    with torch.no_grad():
        accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean().item()
    print(f"test accuracy {accuracy:.1%}; {is_invertible(body, images[test])}")
    return accuracy


if __name__ == "__main__":
    main()
