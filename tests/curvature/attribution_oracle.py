"""A model for each kind of layer that attribution covers, and what its scores are by plain autograd."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from tests.curvature.oracle import dense_ggn, randn
from tests.curvature.sample_oracle import LAYERS, Tagger, Wrapped, rows, tied


class InputsFirst(nn.Module):
    """A linear layer that stores its weight transposed, as Hugging Face's `Conv1D` does."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(4, 3), nn.Linear(4, 2, bias=False), nn.Linear(2, 3, bias=False)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


class TiedTable(nn.Module):
    """Its table is also its head, and all samples share one lookup of positions."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.norm = nn.Embedding(5, 4), nn.Embedding(4, 4), nn.RMSNorm(4)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(4, device=ids.device)[None])
        return F.linear(self.norm(x.cumsum(1)), self.tokens.weight).mT


def _images(*layers):
    return nn.Sequential(nn.Unflatten(1, (4, 3, 3)), *layers, nn.Tanh(), nn.Flatten())


# Each with the width of its input, or None if it takes tokens.
COVERED = {
    "reused": (tied, 4),
    "transposed weight": (InputsFirst, 4),
    "lora": (LowRank, 4),
    "weight norm": (lambda: weight_norm(nn.Linear(4, 3)), 4),
    "depthwise": (lambda: _images(nn.Conv2d(4, 4, 2, groups=4)), 36),
    "reflect": (lambda: _images(nn.Conv2d(4, 2, 3, 2, 1, padding_mode="reflect"), nn.ReLU(inplace=True)), 36),
    "dilated": (lambda: _images(nn.Conv2d(4, 2, 2, padding="same", dilation=2), nn.InstanceNorm2d(2, affine=True)), 36),
    "volume": (lambda: _images(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 2, 2)), 36),
    "grouped transposed": (lambda: _images(nn.ConvTranspose2d(4, 2, 2, 2, 1, 1, groups=2)), 36),
    "attention": (lambda: Tagger(flattens=False), None),
    "tied table": (TiedTable, None),
    "recurrent cell": (lambda: Wrapped(nn.GRUCell(4, 4), lambda cell, x: cell(x, cell(x))), 4),
    **{name: (LAYERS[name], 4) for name in ("frozen batch norm", "group norm", "layer norm", "prelu", "checkpoint")},
}


def covered(name, samples=7):
    """A model in float64, and a batch for cross-entropy."""
    torch.manual_seed(0)
    build, width = COVERED[name]
    model = build().double().eval()
    x = torch.randint(5, (samples, 4)) if width is None else randn(samples, width)
    with torch.no_grad():
        shape = model(x).shape
    return model, x, torch.randint(shape[1], shape[:1] + shape[2:])


def gradients(model, x, y, loss=F.cross_entropy):
    return rows([loss(model(x[at : at + 1]), y[at : at + 1]) for at in range(len(x))], model)


def ggn(model, x, y, loss=F.cross_entropy):
    return dense_ggn(model(x), lambda output: loss(output, y), list(model.parameters()))
