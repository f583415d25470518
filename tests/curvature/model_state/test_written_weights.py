"""A forward pass that writes to parameters gets a right answer or a refusal, and the caller's model stays as it was."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import (
    GGN,
    DataLoss,
    DataOutput,
    Hessian,
    ModelError,
    eigen,
    forward,
    gradient,
    influence,
    jvp,
    per_sample_gradient,
)
from tests.curvature.oracle import assert_near, randn


class Initialising(nn.Module):
    def __init__(self, flag, write):
        super().__init__()
        self.gain, self.write = nn.Parameter(torch.ones(3)), write
        if isinstance(flag, torch.Tensor):
            self.register_buffer("ready", flag)
        else:
            self.ready = flag

    def forward(self, x):
        if not self.ready:
            self.write(self, 1 / x.detach().std(0))
            self.ready = self.ready.fill_(1) if isinstance(self.ready, torch.Tensor) else True
        return (x * self.gain).tanh()


WRITES = {
    "new_data": lambda layer, values: setattr(layer.gain, "data", values),
    "through_data": lambda layer, values: layer.gain.data.copy_(values),
    "detached": lambda layer, values: layer.gain.detach().copy_(values),
    "new_parameter": lambda layer, values: setattr(layer, "gain", nn.Parameter(values)),
}
KINDS = {
    "gradient": lambda model, data: gradient(DataLoss(model, data, "mse")),
    "per_sample": lambda model, data: per_sample_gradient(DataLoss(model, data, "mse")),
    "forward": lambda model, data: forward(DataOutput(model, data), lambda _: None),
    "jvp": lambda model, data: jvp(DataOutput(model, data), lambda _: None, torch.ones(3)),
    "product": lambda model, data: Hessian(model, data[0], "mse", memory_budget=0) @ torch.ones(3),
    "eigen": lambda model, data: eigen(GGN(model, data, "mse")),
    "influence": lambda model, data: influence(GGN(model, data, "mse", damping=1), data[0]),
}


@pytest.mark.filterwarnings("ignore:The loss does not reach")
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("flag", ["buffer", False, None])
def test_a_layer_that_initialises_itself_is_refused_until_it_has(flag, write):
    model = Initialising(torch.tensor(0) if flag == "buffer" else flag, WRITES[write]).double()
    data, gain = [(scale * randn(8, 3), randn(8, 3)) for scale in (1, 5)], model.gain
    for kind in KINDS.values():
        with pytest.raises(ModelError, match="'gain'") as caught:
            kind(model, data)
        assert "one batch through" in caught.value.hint.lower()
        assert (model.gain is gain, gain.tolist(), bool(model.ready)) == (True, [1, 1, 1], False)
    model(data[0][0])
    for kind in KINDS.values():
        kind(model, data)


def with_a_hidden_flag(place):
    ready = False

    class Layer(nn.Linear):
        by_class = False

        def is_ready(self):
            return ready or Layer.by_class or self.state["ready"] or bool(self.seen) or bool(self.scalar)

        def forward(self, x):
            nonlocal ready
            if not self.is_ready():
                self.bias.data.copy_(-x.mean(0))
                ready, Layer.by_class, self.state["ready"] = place == "closure", place == "class", place == "dict"
                self.seen.update(["x"] if place == "set" else [])
                self.scalar.fill_(place == "tensor")
            return super().forward(x)

    layer = Layer(3, 3).double()
    layer.state, layer.seen, layer.scalar = {"ready": False}, set(), torch.zeros(())
    return layer


@pytest.mark.parametrize("place", ["closure", "class", "dict", "set", "tensor"])
def test_a_flag_is_found_and_put_back_wherever_it_is_kept(place):
    model = with_a_hidden_flag(place)
    with pytest.raises(ModelError, match="initialises itself"):
        gradient(DataLoss(model, (randn(8, 3), randn(8, 3)), "mse"))
    assert not model.is_ready()


class Renormed(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        return super().forward(x)


class Clamped(nn.Linear):
    def constrain(self):
        self.weight.data.clamp_(-0.1, 0.1)

    def forward(self, x):
        self.constrain()
        return super().forward(x)


@pytest.mark.parametrize("width", [3, 1500])
@pytest.mark.parametrize("layer", [Renormed, Clamped, nn.Embedding])
def test_a_constraint_gives_the_derivatives_at_the_constrained_weights(layer, width):
    torch.manual_seed(0)
    first = nn.Embedding(4, width, max_norm=0.5) if layer is nn.Embedding else layer(4, width)
    model = nn.Sequential(first, nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 2)).double()
    data = [(torch.arange(6) % 4 if layer is nn.Embedding else randn(6, 4), randn(6, 2)) for _ in range(2)]
    sent, vector = copy.deepcopy(model.state_dict()), [torch.randn_like(it) for it in model.parameters()]
    gradients, products = [], []
    for x, y in data:
        local = copy.deepcopy(model)
        slopes = torch.autograd.grad(F.mse_loss(local(x), y) / 2, local.parameters(), create_graph=True)
        gradients.append(slopes[0].detach())
        products.append(torch.autograd.grad(slopes, local.parameters(), vector)[0])
    assert_near(gradient(DataLoss(model, data, "mse")).params["0.weight"], sum(gradients), rtol=1e-5, atol=1e-7)
    hessian = Hessian(model, data, "mse")
    for _ in range(2):
        assert_near((hessian @ vector)[0], sum(products))
    assert_near(model.state_dict(), sent, rtol=0, atol=0)
