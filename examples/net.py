"""The model for the README's curl example. Run it to write the other files that the example sends."""

import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.fc = nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, x):
        return self.fc(self.hidden(x).tanh())


if __name__ == "__main__":
    model = Net()
    torch.save(model.state_dict(), "net.pt")
    torch.save({name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}, "v.pt")
    random = np.random.default_rng(0)
    np.savez("batch.npz", input=random.normal(size=(128, 64)), target=random.integers(10, size=128))
