"""What each second-order rule gains on a device, with the others as the table has them."""

import statistics
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from benchmarks.measuring import Figure, medians
from benchmarks.workloads import curvature_case
from gradserve_curvature import Hessian
from gradserve_curvature._rules import mode, table

# The cases in which each rule has something to do.
CASES = {
    "convolution": ("resnet20", "vgg11", "depthwise"),
    "winograd": ("vgg11",),
    "linear": ("mlp", "gpt"),
    "relu": ("resnet20", "vgg11"),
    "activation": ("mlp", "gpt"),
    "softmax": ("gpt",),
    "attention": ("gpt",),
    "max_pool": ("vgg11",),
    "batch_norm": ("resnet20", "resnet20-train"),
    "folding": ("resnet20", "vgg11", "depthwise"),
    "layer_norm": ("gpt",),
}
COPIES = {"cpu": (1,), "cuda": (1, 16)}  # of the batch: the small ones leave a GPU waiting for Python
NOISE = 0.05


def figures(device: str) -> Iterator[Figure]:
    for rule, cases in CASES.items():
        gains = {
            f"{name} ×{copies}" if copies > 1 else name: gain(rule, name, copies, device)
            for name in cases
            for copies in COPIES[device]
        }
        mean = statistics.geometric_mean(gains.values())
        measured = "pays" if mean > 1 + NOISE else "costs" if mean < 1 - NOISE else "is even"
        chosen = "on" if table.is_on(rule, device) else "off"
        detail = ", ".join(f"{name} {value:.2f}" for name, value in gains.items())
        yield Figure(f"The rule {rule} is {chosen}, and {measured}", mean, detail)


def gain(rule: str, name: str, copies: int, device: str) -> float:
    """A repeated product's time without the rule, over that with it."""
    without, with_it = medians(*(product(rule, is_on, name, copies, device) for is_on in (False, True)), rounds=9)
    return without / with_it


def product(rule: str, is_on: bool, name: str, copies: int, device: str) -> Callable[[], object]:
    model, batch = curvature_case(name)
    hessian = Hessian(model.to(device), tuple(torch.cat([part] * copies) for part in batch), "cross_entropy")
    vector = torch.randn(hessian.size, device=device)
    with mock.patch.object(mode, "is_on", lambda other, on: is_on if other == rule else table.is_on(other, on)):
        hessian @ vector  # builds the graph
    assert hessian.kept_batches == 1
    return lambda: hessian @ vector  # which waits for the device, to see that its result is finite
