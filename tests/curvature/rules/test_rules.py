"""Each rule against plain autograd in float64, over seeded draws of the operation's options."""

import random
from collections.abc import Callable
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradserve_curvature._autograd.graphs import nodes_behind
from gradserve_curvature._rules import SecondOrderRules

Case = tuple[Callable[..., Tensor], list[Tensor | None]]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def maybe(draw: random.Random, *shape: int) -> Tensor | None:
    return normal(*shape) if draw.random() < 0.7 else None


def laid_out(draw: random.Random, tensor: Tensor) -> Tensor:
    order = draw.choice([range(tensor.dim()), [0, *range(2, tensor.dim()), 1], range(tensor.dim())[::-1]])
    return torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype).copy_(tensor)


def convolution(draw: random.Random) -> Case:
    axes, groups = draw.choice([1, 2, 2, 2, 3]), draw.randint(1, 3)
    kernel, stride, dilation, padding = (
        [draw.randint(*it) for _ in range(axes)] for it in [(1, 3), (1, 3), (1, 2), (0, 2)]
    )
    kernel = draw.choice([kernel, kernel, [1] * axes])
    padding = draw.choice([padding, padding[0], padding[:1], "same", "valid"])
    options = {"stride": 1 if padding == "same" else stride, "padding": padding, "dilation": dilation, "groups": groups}
    inputs, outputs = draw.randint(1, 2), groups * draw.randint(1, 2)
    x = normal(draw.randint(1, 2), groups * inputs, *(draw.randint(5, 7) for _ in range(axes)))
    tensors = [laid_out(draw, x), laid_out(draw, normal(outputs, inputs, *kernel)), maybe(draw, outputs)]
    return partial(getattr(F, f"conv{axes}d"), **options), tensors


def wide_convolution(draw: random.Random) -> Case:
    height, width = draw.randint(1, 5), draw.randint(1, 4)
    x = normal(1 + 32 // (height * width), 40, height, width)
    return partial(F.conv2d, padding=1), [laid_out(draw, x), normal(41, 40, 3, 3) / 20, maybe(draw, 41)]


def linear(draw: random.Random) -> Case:
    x = laid_out(draw, normal(*(draw.randint(1, 3) for _ in range(draw.randint(1, 3))), 4))
    return F.linear, [x[0] if draw.random() < 0.3 else x, laid_out(draw, normal(3, 4)), maybe(draw, 3)]


def features(draw: random.Random, channels: int) -> Tensor:
    return laid_out(draw, normal(4, channels, *(draw.randint(1, 3) for _ in range(draw.choice([0, 1, 2, 2, 3])))))


def batch_norm(draw: random.Random) -> Case:
    channels, training = draw.randint(1, 3), draw.random() < 0.5
    mean, variance = normal(channels), normal(channels).exp()

    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, mean.clone(), variance.clone(), weight, bias, training, 0.2, 0.01)

    return layer, [features(draw, channels), maybe(draw, channels), maybe(draw, channels)]


def layer_norm(draw: random.Random) -> Case:
    x = features(draw, 3)
    shape = x.shape[-draw.randint(1, x.dim()) :]
    return lambda x, w, b: F.layer_norm(x, shape, w, b, 0.01), [x, maybe(draw, *shape), maybe(draw, *shape)]


def group_norm(draw: random.Random) -> Case:
    groups, weight = draw.choice([1, 2, 3, 6]), maybe(draw, 6)
    tensors = [features(draw, 6).contiguous(), weight, None if weight is None else maybe(draw, 6)]
    return lambda x, w, b: F.group_norm(x, groups, w, b, 0.01), tensors


def activation(draw: random.Random) -> Case:
    functions = [
        *(F.relu, torch.relu, lambda x: (x * x - 1).relu_(), lambda x: F.relu(x.sin(), inplace=True)),
        *(F.gelu, partial(F.gelu, approximate="tanh"), F.silu, F.mish, partial(F.elu, alpha=0.5)),
        *(partial(F.softplus, beta=2, threshold=1), torch.tanh, F.tanh, torch.sigmoid),
    ]
    return draw.choice(functions), [features(draw, 3)]


def softmax(draw: random.Random) -> Case:
    x = features(draw, 3)
    function = draw.choice([F.softmax, torch.softmax, F.log_softmax, Tensor.log_softmax])
    return partial(function, dim=draw.randrange(-x.dim(), x.dim())), [x]


def cross_entropy(draw: random.Random) -> Case:
    x = features(draw, 3).contiguous()
    target = torch.randint(3, x[:, 0].shape)
    target[0] = 0
    options = {"reduction": draw.choice(["mean", "sum", "none"]), "ignore_index": draw.choice([-100, 1])}
    return partial(F.cross_entropy, target=target, weight=draw.choice([None, normal(3).exp()]), **options), [x]


def attention(draw: random.Random) -> Case:
    allowed = torch.rand(3, 4) < 0.4
    options = draw.choice([{}, {"is_causal": True}, {"attn_mask": allowed}, {"attn_mask": normal(2, 1, 3, 4)}])
    layer = partial(F.scaled_dot_product_attention, scale=draw.choice([None, 0.3]), **options)
    return layer, [normal(2, 2, 3, 5), normal(2, 2, 4, 5), normal(2, 2, 4, 3)]


def max_pool(draw: random.Random) -> Case:
    sizes = draw.randint(2, 3), draw.choice([None, 1, (2, 1)]), draw.randint(0, 1), draw.randint(1, 2)
    pool = partial(F.max_pool2d, ceil_mode=draw.random() < 0.5)
    return lambda x, w: pool(F.conv2d(x, w).relu(), *sizes), [normal(2, 2, 7, 6), normal(draw.randint(1, 3), 2, 2, 2)]


def standardised(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + eps).sqrt()


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def plain_batch_norm(x, mean, variance, weight, bias, training, momentum, eps):
    x = x.movedim(1, -1)
    x = standardised(x, list(range(x.dim() - 1)), eps) if training else (x - mean) / (variance + eps).sqrt()
    return affine(x, weight, bias).movedim(-1, 1)


def plain_layer_norm(x, shape, weight, bias, eps):
    return affine(standardised(x, list(range(-len(shape), 0)), eps), weight, bias)


def plain_group_norm(x, groups, weight, bias, eps):
    x = standardised(x.reshape(len(x), groups, -1), [2], eps).reshape(x.shape)
    return affine(x.movedim(1, -1), weight, bias).movedim(-1, 1)


def plain_autograd():
    """Normalisations are written out: torch's own fail on some subsets, such as a bias without a weight."""
    return mock.patch.multiple(F, batch_norm=plain_batch_norm, layer_norm=plain_layer_norm, group_norm=plain_group_norm)


def slopes(outputs: list[Tensor], by: list[Tensor], **options: bool) -> list[Tensor]:
    """The gradient of a seeded combination of the outputs."""
    generator = torch.Generator().manual_seed(len(outputs))
    total = sum((it * torch.randn(it.shape, generator=generator).to(it)).sum() for it in outputs)
    total = total + 0 * by[0].sum()
    return list(torch.autograd.grad(total, by, materialize_grads=True, retain_graph=True, **options))


def assert_same(found: list[Tensor], expected: list[Tensor], tolerance: float = 1e-10) -> None:
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        assert (a - b).norm() <= tolerance * (1 + b.norm())


KINDS = [
    *(convolution, wide_convolution, linear, batch_norm, layer_norm, group_norm),
    *(activation, softmax, cross_entropy, attention, max_pool),
]


def cases(kind: Callable[[random.Random], Case], count: int):
    """A layer, its tensors, of which some need gradients, and some of those to differentiate by."""
    for seed in range(count):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        layer, tensors = kind(draw)
        given = [it for it in tensors if it is not None]
        tracked = [it.requires_grad_() for it in draw.sample(given, draw.choice([1, len(given), len(given)]))]
        yield layer, tensors, tracked[: draw.choice([1, 2, 3, 3])]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", KINDS)
def test_values_gradients_and_products_are_those_of_autograd(kind):
    for layer, tensors, by in cases(kind, 20 if kind is wide_convolution else 50):
        results = []
        for rules in (SecondOrderRules(), plain_autograd()):
            with sdpa_kernel(SDPBackend.MATH), rules:
                y = layer(*tensors)
            if not results and all(it is None or it.requires_grad for it in tensors):
                assert any(hasattr(node, "_forward_cls") for node in nodes_behind([y]))
            gradients = slopes([y.sin()], by, create_graph=True)
            u = torch.ones_like(y, requires_grad=True)
            j_v = slopes(list(torch.autograd.grad(y, by, u, create_graph=True)), [u])
            products = [*slopes(gradients, by), *slopes(gradients[-1:], by), *slopes(gradients, by[:1])]
            results.append([y, *slopes([y], by), *gradients, *products, *j_v])
        assert_same(*results)
        with sdpa_kernel(SDPBackend.MATH):
            assert results[0][0].is_contiguous() == layer(*tensors).is_contiguous()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", KINDS)
def test_third_derivatives_are_those_of_finite_differences(kind):
    """A gradient penalty needs them."""

    def second(layer, tensors, by, rules, **options):
        with sdpa_kernel(SDPBackend.MATH), rules:
            y = layer(*tensors)
        return slopes(slopes([y.sin()], by, create_graph=True), by, **options)

    for layer, tensors, by in cases(kind, 8):
        steps, weights = ([normal(*it.shape) for it in by] for _ in range(2))
        total = sum(
            (a * b).sum()
            for a, b in zip(second(layer, tensors, by, SecondOrderRules(), create_graph=True), weights, strict=True)
        )
        third = torch.autograd.grad(total + 0 * by[0].sum(), by, materialize_grads=True)
        ends = []
        for length in (1e-7, -2e-7):
            for variable, step in zip(by, steps, strict=True):
                variable.data.add_(step, alpha=length)
            ends.append(
                sum((a * b).sum() for a, b in zip(second(layer, tensors, by, plain_autograd()), weights, strict=True))
            )
        assert_same([sum((a * b).sum() for a, b in zip(third, steps, strict=True))], [(ends[0] - ends[1]) / 2e-7], 1e-5)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", [convolution, wide_convolution])
def test_the_float32_kernels_agree(kind):
    for layer, tensors, _ in cases(kind, 60 if kind is convolution else 10):
        results = []
        for dtype, rules in ((torch.float32, SecondOrderRules()), (torch.float64, plain_autograd())):
            by = [it.detach().to(dtype).requires_grad_() for it in tensors if it is not None]
            with rules:
                y = layer(*by)
            results.append(slopes(slopes([y.square()], by, create_graph=True), by))
        assert_same(*results, tolerance=2e-5)
