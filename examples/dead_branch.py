"""A two-branch digit classifier in which one branch never learns. A probe finds which."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradserve


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.columns = nn.Linear(64, 32), nn.Linear(64, 32)
        self.head = nn.Linear(32, 10)

    def forward(self, image):
        features = [self.rows(image.flatten(1)), self.columns(image.mT.flatten(1))]
        return self.head((features[0] + features[0]).relu())  # the slip: the second should be features[1]


def main(client):
    torch.manual_seed(0)
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images) / 16, torch.tensor(digits.target))
    result = client.probe(TwoBranches(), DataLoader(data, batch_size=512), loss="cross_entropy", taps=["*"])
    for name, gradient in result.taps.items():
        remark = "  <- the loss never reaches it" if name in result.unreached else ""
        print(f"{name:<8} gradient norm {gradient.norm():.2e}{remark}")
    return result.unreached


if __name__ == "__main__":
    with gradserve.local() as client:
        main(client)
