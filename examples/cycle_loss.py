"""One reversible net maps threes to eights, and back. The loss runs it both ways; the service gives its gradients."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import gradserve
from gradserve_layers import AdditiveCoupling


def half():
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))


def cycle_loss(net, batch):
    """Each direction should land on the other digit, and still come home after being clamped to a valid image."""
    threes, eights = batch["threes"], batch["eights"]
    as_eights, as_threes = net(threes), net.inverse(eights)
    landing = (as_eights - eights).square().mean() + (as_threes - threes).square().mean()
    return landing + (net.inverse(as_eights.clamp(0, 1)) - threes).square().mean()


def main(client):
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.data, dtype=torch.float32) / 16
    data = client.upload({"threes": images[digits.target == 3][:170], "eights": images[digits.target == 8][:170]})
    net = nn.Sequential(*[AdditiveCoupling(half(), half()) for _ in range(4)])
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
    losses = []
    for step in range(61):
        result = client.invertible(net, data, objective=cycle_loss)
        for name, parameter in net.named_parameters():
            parameter.grad = result.grad[name]
        optimizer.step()
        losses.append(result.loss)
        if step % 20 == 0:
            print(f"step {step:2}  loss {result.loss:.4f}  reconstruction error {result.reconstruction_error:.1e}")
    return losses


if __name__ == "__main__":
    with gradserve.local() as client:
        main(client)
