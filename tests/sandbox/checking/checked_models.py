"""Sent as a job's source. A line that a finding must name ends with a comment of the model's name."""

import logging
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from gradserve_layers import DEQ, AdditiveCoupling, Reversible, interp1d

WIDTH = 6


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.function(self.inner(x))


class Around(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


class OwnRelu(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0] > 0)


class SlightlyOff(Cube):
    @staticmethod
    def backward(ctx, g):  # slightly_off, off_in_reversible, off_in_checkpoint
        return 3.03 * ctx.saved_tensors[0] ** 2 * g


class Product(Function):
    @staticmethod
    def forward(a, b):
        return a * b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):  # second_input
        return g * ctx.saved_tensors[1], g * ctx.saved_tensors[1]


class Once(Cube):
    @staticmethod
    @once_differentiable
    def backward(ctx, g):  # once
        return 3 * ctx.saved_tensors[0] ** 2 * g


class InNumpy(Cube):
    @staticmethod
    def backward(ctx, g):  # numpy_backward
        return torch.from_numpy(3 * ctx.saved_tensors[0].detach().numpy() ** 2 * g.detach().numpy())


class Intermediate(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, g):  # intermediate
        return g * ctx.slope


class Sign(Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, g):  # sign, binary_weight
        return g


class ThroughModule(Function):
    """As adjoint methods do, it is given the parameters but reads them from their module."""

    @staticmethod
    def forward(ctx, layer, x, weight, bias):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, g):
        return None, g @ ctx.layer.weight, g.T @ ctx.saved_tensors[0], g.sum(0)


class Reversal(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):  # reversal
        return -0.5 * g


def in_float32(factor):
    class Rounded(Function):
        """Out of torch's sight, so that float64 does not reach it."""

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(np.sin(x.detach().numpy().astype("float32"))).to(x)

        @staticmethod
        def backward(ctx, g):  # float32_sign, float32_factor
            return factor * ctx.saved_tensors[0].cos() * g

    return Step(Rounded.apply)


class Jittery(Cube):
    """Repeatable, but with no smooth function behind it at any step."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 + 1e-2 * (1e13 * x).sin()


class Scaled(Function):
    @staticmethod
    def forward(x, by=1.0):
        return x.sin() * by

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = inputs[0].detach().cos() * inputs[1]

    @staticmethod
    def backward(ctx, g):  # by_keyword
        return g * ctx.slope, None


def envelope(x):
    """x²/2 as the maximum over z of xz - z²/2."""
    z = x.detach()  # envelope
    return x * z - z**2 / 2


def clamped(layer, x):
    layer.weight.data.clamp_(-0.1, 0.1)
    return layer(x)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, z, x):
        return torch.tanh(0.4 * self.inner(z) + x)


def under_no_grad(x):
    with torch.no_grad():  # no_grad
        scale = x.norm()
        scale = scale + x.mean()
    return x / scale


def scaled_by_hook(x):
    x.register_hook(lambda g: g * 1.01)  # hook
    return x


def halve(module, inputs, outputs):  # module_hook
    return (inputs[0] / 2,)


def hooked_layer():
    layer = nn.Tanh()
    layer.register_full_backward_hook(halve)
    return layer


def rounded_in_place(x):
    x.data.mul_(2)  # written
    return x


def overwritten(x):
    y = x.exp()  # overwritten
    y += 1
    return y


def logged(x):
    x.register_hook(lambda g: None)
    logging.debug("mean %s", x.mean().item())
    return x


def scaled_by_margin(x):
    """No torch has this loss's second derivative."""
    margins = F.multi_margin_loss(x, torch.zeros(len(x)).long(), p=2, reduction="none")  # margin
    return x * margins[:, None].cos()


def log_sum_exp(x):
    shifted = x - x.amax(1, keepdim=True).detach()
    return x - shifted.exp().sum(1, keepdim=True).log() - x.amax(1, keepdim=True).detach()


def zeroed():
    layer = nn.Linear(WIDTH, WIDTH)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    return Around(nn.Sequential(layer, nn.ReLU()), lambda layer, x: x + layer(x))


def reversible(function, **options):
    half = WIDTH // 2
    halves = [nn.Sequential(nn.Linear(half, half), Around(None, lambda _, x: function(x.tanh()))) for _ in range(2)]
    return Reversible(AdditiveCoupling(*halves), **options)


def attend(layer, x):
    return layer(x, x, x, need_weights=False)[0]


def embed(layer, x):
    return x + layer(torch.arange(len(x)) % 3)


SOUND = {
    "relu": lambda: Step(lambda x: F.relu(x, inplace=True).relu()),
    "relu_at_zero": zeroed,
    "own_relu_at_zero": lambda: Step(lambda x: OwnRelu.apply(x.relu())),
    "pool_ties": lambda: Step(lambda x: F.max_pool1d(x.relu().repeat_interleave(2, 1), 2)),
    "dropout": lambda: nn.Dropout(0.3),
    "other_generators": lambda: Step(lambda x: x * (1 + random.random()) + np.random.rand()),
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "layer_norm": lambda: nn.LayerNorm(WIDTH),
    "attention": lambda: Around(nn.MultiheadAttention(WIDTH, 2, dropout=0.1), attend),
    "padding": lambda: Around(nn.Embedding(3, WIDTH, padding_idx=0), embed),
    "max_norm": lambda: Around(nn.Embedding(3, WIDTH, max_norm=1.0), embed),
    "float32_function": lambda: in_float32(1),
    "sparse": lambda: Around(nn.Embedding(3, WIDTH, sparse=True), embed),
    "lstm": lambda: Around(nn.LSTM(WIDTH, WIDTH), lambda layer, x: layer(x)[0]),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "checkpoint": lambda: Around(Step(F.gelu), lambda layer, x: checkpoint(layer, x, use_reentrant=False)),
    "reentrant": lambda: Around(Step(F.gelu), lambda layer, x: checkpoint(layer, x, use_reentrant=True)),
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "detached_max": lambda: Step(lambda x: (x - x.max().detach()).softmax(1)),
    "log_sum_exp": lambda: Step(log_sum_exp),
    "logged": lambda: Step(logged),
    "float32": lambda: Step(lambda x: x.float().softmax(1, dtype=torch.float32).to(x.dtype)),
    "large": lambda: Step(lambda x: 1e4 * x),
    "small": lambda: Step(lambda x: 1e-6 * x),
    "masked_root": lambda: Step(lambda x: x.relu().sqrt()),
    "function": lambda: Step(lambda x: Cube.apply(x.tanh())),
    "through_module": lambda: Around(nn.Linear(WIDTH, WIDTH), lambda f, x: ThroughModule.apply(f, x, *f.parameters())),
    "gamma": lambda: Step(lambda x: torch.distributions.Gamma(x.sigmoid() + 1, 1.0).rsample()),
    "beta": lambda: Step(lambda x: torch.distributions.Beta(x.sigmoid() + 1, 1.0).rsample()),
    "deq": lambda: Around(DEQ(Cell()), lambda layer, x: layer(x.tanh())),
    "reversible": lambda: nn.Sequential(Step(torch.tanh), reversible(torch.sin)),
    "exact_reversible": lambda: nn.Sequential(Step(torch.tanh), reversible(torch.sin, exact=True)),
    "interp1d": lambda: Step(lambda x: interp1d(torch.linspace(-2, 2, WIDTH), x, x.tanh())),
}

FAULTY = {
    "slightly_off": lambda: Step(SlightlyOff.apply),
    "off_in_reversible": lambda: reversible(SlightlyOff.apply),
    "off_in_checkpoint": lambda: Around(Step(SlightlyOff.apply), lambda f, x: checkpoint(f, x, use_reentrant=False)),
    "float32_sign": lambda: in_float32(-1),
    "float32_factor": lambda: in_float32(1.2),
    "by_keyword": lambda: Step(lambda x: Scaled.apply(x, by=2.0)),
    "envelope": lambda: Step(envelope),
    "jittery": lambda: Step(Jittery.apply),
    "jittery_operations": lambda: Step(lambda x: x + 1e-2 * (1e13 * x).floor().sin()),
    "clamped": lambda: Around(nn.Linear(WIDTH, WIDTH), clamped),
    "second_input": lambda: Step(lambda x: Product.apply(x, x.cos())),
    "once": lambda: Step(Once.apply),
    "numpy_backward": lambda: Step(InNumpy.apply),
    "intermediate": lambda: Step(Intermediate.apply),
    "margin": lambda: Step(scaled_by_margin),
    "sign": lambda: Step(Sign.apply),
    "rounding": lambda: Step(lambda x: x + (x.round() - x).detach()),  # rounding
    "hard": lambda: Step(lambda x: x.sign() - x.detach() + x),  # hard
    "reversal": lambda: Step(Reversal.apply),
    "binary_weight": lambda: Around(nn.Linear(WIDTH, WIDTH), lambda f, x: F.linear(x, Sign.apply(f.weight), f.bias)),
    "gumbel": lambda: Step(lambda x: F.gumbel_softmax(x, hard=True)),  # gumbel
    "sample": lambda: Step(lambda x: torch.distributions.Normal(x, 1.0).sample()),  # sample
    "unseeded": lambda: Step(lambda x: x * np.random.default_rng().random()),
    "detach": lambda: Step(lambda x: x.detach()),  # detach
    "partial": lambda: Step(lambda x: x + 0.01 * x.detach().sin()),  # partial
    "data": lambda: Step(lambda x: x * x.data),  # data
    "item": lambda: Step(lambda x: x / x.norm().item()),  # item
    "tensor": lambda: Step(lambda x: torch.tensor(x)),  # tensor
    "numpy": lambda: Step(lambda x: torch.from_numpy(np.sin(x.detach().numpy()))),  # numpy
    "no_grad": lambda: Step(under_no_grad),
    "written": lambda: Step(rounded_in_place),
    "hook": lambda: Step(scaled_by_hook),
    "module_hook": hooked_layer,
    "quantised": lambda: Step(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127)),
    "idle": lambda: Around(Step(F.relu), lambda layer, x: x),
    "log": lambda: Step(lambda x: (x - 100).log()),  # log
    "overflow": lambda: Step(lambda x: (x + 100).exp()),  # overflow
    "root": lambda: Step(lambda x: x + (x - x).sqrt()),  # root
    "where": lambda: Step(lambda x: torch.where(x > 0, x.sqrt(), x)),  # where
    "overwritten": lambda: Step(overwritten),
}


def stack(*names):
    parts = [(SOUND | FAULTY)[name]() for name in names]
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *parts, nn.Linear(WIDTH, 3))


def without_parameters():
    return Around(None, lambda _, x: x * x.detach())  # without_parameters


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=20, pad_token_id=0, **sizes))


def offset_loss(output, target):
    return 1e9 + F.cross_entropy(output, target)


def cut_loss(output, target):
    return F.cross_entropy(output / output.std().detach(), target)  # cut_loss


def penalty(model, batch, create_graph=True):
    x = batch[0].requires_grad_()
    output = model(x).square().sum()
    (slope,) = torch.autograd.grad(output, x, retain_graph=True, create_graph=create_graph)  # lost_penalty
    return output + slope.square().sum()


def lost_penalty(model, batch):
    return penalty(model, batch, create_graph=False)
