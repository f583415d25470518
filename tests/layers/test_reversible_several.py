"""Blocks of several tensors, and what Reversible does under transforms and tracing."""

import pytest
import torch
from torch import nn

from gradserve_layers import AdditiveCoupling, InputError, InversionError, OnFirst, Reversible, SplitOff, is_invertible
from tests import torchscript
from tests.layers.test_reversible import (
    Lambda,
    Mix,
    close,
    network,
    randn,
    seeded_on_one_thread,  # noqa: F401
    smooth,
    stored,
)


class TakesATuple(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Tanh())

    def forward(self, pair, gain=1):
        return pair[0] + gain * self.f(pair[1]), pair[1]

    def inverse(self, pair, gain=1):
        return [pair[0] - gain * self.f(pair[1]), pair[1]]


class TakesParts(TakesATuple):
    def forward(self, a, b, gain):
        return super().forward((a, b), gain)

    def inverse(self, a, b, gain):
        return super().inverse((a, b), gain)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_a_block_takes_a_tuple_or_its_parts(inverse, used):
    first, second = TakesATuple().double(), TakesParts().double()
    net, a, b = Reversible(first, second), randn(5, 4), randn(5, 3)

    def written_out(pair, gain):
        return first.inverse(second.inverse(*pair, gain), gain) if inverse else second(*first(pair, gain), gain)

    outcomes = []
    for run in (net.inverse if inverse else net, written_out):
        torch.manual_seed(1)
        outputs = run([a, b], 2)
        loss = sum(outputs[index].sin().sum() for index in used)
        outcomes.append([outputs, torch.autograd.grad(loss, [a, b, *net.parameters()], materialize_grads=True)])
    close(*outcomes)
    assert net.report.reconstruction_error < 1e-12
    assert is_invertible(net, (a, b), 2)


@pytest.mark.parametrize("exact", [False, True])
def test_a_coupling_changes_the_first_tensor(exact):
    net, x, mask = network(exact=exact), randn(3, 4), torch.arange(3)
    y = net({"x": x, "mask": mask})
    close(y, {"x": stored(net, x), "mask": mask})
    close(*(torch.autograd.grad(output.sin().sum(), x) for output in (y["x"], stored(net, x))))


def test_a_multiscale_flow():
    levels = [network("sm", width=8), network("sm", width=4), network("s", width=2)]
    net = Reversible(levels[0], SplitOff(), levels[1][0], OnFirst(levels[1][1]), SplitOff(2), levels[2])

    def written_out(x):
        x, first = stored(levels[0], x).chunk(2, 1)
        x, second = stored(levels[1], x).chunk(2, 1)
        return torch.cat([stored(levels[2], x), first, second], 1)

    x = randn(3, 8)
    parts, logdet = net(x, logdet=True)
    jacobian = torch.autograd.functional.jacobian(written_out, x, create_graph=True)
    expected = written_out(x), torch.stack([jacobian[i, :, i].slogdet()[1] for i in range(3)])
    found = torch.cat(parts, 1), logdet
    close(found, expected)
    wrt = [x, *net.parameters()]
    close(*(torch.autograd.grad(z.square().sum() - volume.sum(), wrt) for z, volume in (found, expected)))
    parts = [part.detach().requires_grad_() for part in parts]
    close(net.inverse(parts, logdet=True), (x, -logdet))
    assert torch.autograd.gradcheck(lambda *parts: net.inverse(parts), parts, fast_mode=True)
    assert is_invertible(net, x)


@pytest.mark.parametrize("inverse", [lambda y: (y[0], 2 * y[1]), lambda y: y[0]])
def test_a_small_or_a_missing_tensor_does_not_hide_behind_a_large_one(inverse):
    net, pair = Reversible(Lambda(lambda x: (x[0] + 1, x[1].sinh()), inverse)), (randn(3, 4), 1e-9 * randn(3, 4))
    with pytest.raises(InversionError, match="`inverse` of block 0"):
        sum(net(pair)).sum().backward()
    assert not is_invertible(net, pair)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: SplitOff(4)(randn(3, 4)), "SplitOff cannot take 4"),
        (lambda: SplitOff().inverse(randn(3, 4)), "SplitOff got no part"),
        (lambda: OnFirst(nn.ReLU()), "OnFirst got a ReLU"),
        (lambda: Reversible(Lambda(lambda x: (x, 1), tuple))(randn(3, 4)), "Reversible: .* a int in a tuple"),
        (lambda: network()(randn(4)), "Reversible: .* in block 0"),
        (lambda: Reversible(Mix(), exact=True), "Reversible: exact=True"),
        (lambda: torch.vmap(network())(randn(3, 4)), "Reversible: .* cannot be split"),
        (lambda: torchscript.script(nn.Sequential(network())), "cannot compile Reversible"),
        (lambda: torch.fx.symbolic_trace(nn.Sequential(network())), "trace into Reversible"),
        (lambda: torch.fx.symbolic_trace(nn.Sequential(network()[0])), "trace into AdditiveCoupling"),
    ],
)
def test_an_error_names_its_layer(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_an_error_of_torchs_keeps_its_class_and_names_the_block():
    net = Reversible(*network("a"), AdditiveCoupling(smooth().double(), nn.Dropout()))
    with pytest.raises(RuntimeError) as raised:
        torch.vmap(net)(randn(2, 3, 4))
    assert "block 1 of Reversible" in str(raised.value)
    with pytest.raises(RuntimeError, match="block 0 of Reversible"):
        net(randn(3, 6))


@pytest.mark.cpu_only("the stand-in has no fake tensors")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exact", [False, True])
def test_a_traced_or_exported_network_is_right_on_other_data(exact):
    net, example, x = network(exact=exact), randn(3, 4, grad=False), 1e9 * randn(3, 4)
    for captured in (torchscript.trace(net, example), torch.export.export(net, (example,)).module()):
        close(captured(x), stored(net, x))
        close(*(torch.autograd.grad(y.sum(), x) for y in (captured(x), stored(net, x))))
