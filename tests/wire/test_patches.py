"""A library's patch is in force where the model arrives, or is refused by name."""

import contextlib
import functools
import gc
import math
import operator
import random
import subprocess
import sys
import types
import weakref
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, distributions, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import activations, modeling_utils
from transformers.loss import loss_utils
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama

from gradserve_common.wire import tensors
from gradserve_common.wire.modules import pack
from gradserve_common.wire.modules.patches.survey import Survey
from gradserve_common.wire.modules.placement import Placement
from gradserve_common.wire.modules.rebuild import Arrival
from gradserve_common.wire.modules.source import Source
from gradserve_common.wire.modules.unpacking import unpack
from gradserve_common.wire.trees import Unsendable

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 2, 12).view(3, 4).cos()


@contextlib.contextmanager
def arrived(packed):
    weights = tensors.decode(bytearray(b"".join(map(bytes, tensors.encode(packed.tensors)))))
    arrival = Arrival(Source(packed.source), weights, Placement(torch.device("cpu"), None), lambda module: None)
    with arrival.undo:
        yield unpack(packed.structure, arrival)[0], arrival


def derivatives(model):
    output = model(X)
    return output, torch.autograd.grad(output.sin().sum(), list(model.parameters()), materialize_grads=True)


class Wide(nn.Module):
    """Reaches far into the libraries, by its own code and by theirs."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4), nn.Tanh())
        self.name, self.head = "hardswish", nn.Linear(4, 4)

    def forward(self, x):
        from torch.special import expit

        y = F.leaky_relu(self.layers(x)) + getattr(F, self.name)(x) + expit(x) + F.max_pool1d(x, 2).sum()
        y = self.head(y) * getattr(nn.Linear, "gain", 1) + nn.Softplus()(y).exp() + torch.linalg.norm(y)
        normal, other = distributions.Normal(y, 2.0), distributions.Laplace(0.0, 1.0)
        y = normal.log_prob(x) + distributions.kl_divergence(normal, other) + normal._validate_args
        y = y + (nn.ReLU6()(x) + torch.sigmoid(x) if hasattr(F, "mish") else 0)
        return y * float(np.tanh(0.5) + np.linalg.norm([3.0, -4.0]) + np.pi) / math.sqrt(90)


class Guided(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, inplace=False):
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, g):
        return g.clamp(min=0), None


class Scaled:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, x, **_):
        return x * self.gain


class Steep(nn.Softplus):
    def forward(self, x):
        return super().forward(3 * x)


def tripled(input, inplace=False):
    return input * 3


def guided(patch):
    patch.setattr(torch, "relu", Guided.apply)


def setting(owner, name, value):
    return lambda patch: patch.setattr(owner, name, value, raising=False)


OF_TORCH = {
    "another function of its module": setting(F, "relu", F.silu),
    "a builtin, under library code": setting(torch, "relu", torch.sin),
    "a builtin for a builtin": setting(F, "leaky_relu", torch.tanh),
    "a function's apply": guided,
    "a callable object": setting(F, "gelu", Scaled(2.0)),
    "an operator": setting(torch, "relu", torch.ops.aten.sin.default),
    "a library's callable object": setting(torch, "tanh", operator.methodcaller("cos")),
    "a bound method": setting(torch, "tanh", Scaled(3.0).__call__),
    "a module of torch": setting(torch, "tanh", nn.Softsign()),
    "a partial of itself": setting(F, "leaky_relu", functools.partial(F.leaky_relu, negative_slope=0.5)),
    "a cached function": setting(math, "sqrt", functools.lru_cache(lambda x: x / 4)),
    "torch's decorator around itself": setting(F, "relu", torch.no_grad()(F.relu)),
    "torch's decorator around a method": setting(nn.GELU, "forward", torch.no_grad()(nn.GELU.forward)),
    "a function that a call made": setting(F, "max_pool1d", F.avg_pool1d),
    "one that is found by a string": setting(F, "hardswish", F.hardtanh),
    "one that the code imports": setting(torch.special, "expit", torch.special.erf),
    "a class of one's own": setting(nn, "Softplus", Steep),
    "another class": setting(nn, "Softplus", nn.Sigmoid),
    "another class's method": setting(nn.Tanh, "forward", nn.Sigmoid.forward),
    "an inherited method": setting(nn.ReLU6, "forward", nn.Sigmoid.forward),
    "a builtin with a longer name": setting(torch, "sigmoid", F.logsigmoid),
    "a class's constant": setting(distributions.Distribution, "_validate_args", False),
    "a tensor's method": setting(Tensor, "exp", Tensor.cos),
    "a tensor's operator": setting(Tensor, "__truediv__", Tensor.__mul__),
    "torch.linalg": setting(torch.linalg, "norm", torch.sum),
    "a distribution's method": setting(distributions.Normal, "log_prob", distributions.Normal.cdf),
    "a module's import": setting(nn.modules.normalization, "F", types.SimpleNamespace(layer_norm=lambda x, *_: x)),
    "a constant": setting(math, "pi", 3.0),
    "a constant of NumPy": setting(np, "pi", 3.0),
    "a ufunc": setting(np, "tanh", np.cosh),
    "a wrapped ufunc": setting(np, "tanh", lambda x, tanh=np.tanh: tanh(x) * 5),
    "a function of NumPy": setting(np.linalg, "norm", np.sum),
    "a function of math": setting(math, "sqrt", math.log),
    "an added attribute": setting(nn.Linear, "gain", 2.5),
    "a deleted function": lambda patch: patch.delattr(F, "mish"),
    "defaults": setting(F.leaky_relu, "__defaults__", (0.7, False)),
    "a constructor's defaults": setting(nn.Softplus.__init__, "__defaults__", (4.0, 20.0)),
    "code": setting(F.relu, "__code__", tripled.__code__),
    "another function's code": setting(F.relu, "__code__", F.silu.__code__),
    "a divergence": lambda patch: patch.setitem(
        distributions.kl._KL_MEMOIZE, (distributions.Normal, distributions.Laplace), lambda p, q: p.loc * 7
    ),
}


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=8, initializer_range=0.5, **sizes)
        self.llama = transformers.LlamaForCausalLM(config)

    def forward(self, x):
        ids = (x * 7).long().abs()
        return activations.ACT2FN["gelu"](self.llama(ids, labels=ids).loss)


def values_alone(module, query, key, value, *args, **kwargs):
    return value.transpose(1, 2), None


def entry(registry, key, value):
    return lambda patch: patch.setitem(registry, key, value)


OF_TRANSFORMERS = {
    "a function of the same name": setting(modeling_llama, "rotate_half", modeling_glm.rotate_half),
    "a decorated function": setting(modeling_llama, "apply_rotary_pos_emb", modeling_glm.apply_rotary_pos_emb),
    "another model's method": setting(modeling_llama.LlamaRMSNorm, "forward", nn.Tanh.forward),
    "what an entry calls": setting(F, "scaled_dot_product_attention", lambda q, k, v, **_: v),
    "an activation": entry(activations.ACT2FN, "gelu", nn.Tanh),
    "an attention of one model": entry(modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", values_alone),
    "a registered attention": entry(transformers.AttentionInterface._global_mapping, "sdpa", values_alone),
    "a loss": entry(loss_utils.LOSS_MAPPING, "ForCausalLM", loss_utils.ForMaskedLMLoss),
}


def check(model, changes):
    with pytest.MonkeyPatch.context() as patch:
        for change in changes:
            change(patch)
        expected, packed = derivatives(model), pack(model, {})
    with pytest.raises(AssertionError):
        torch.testing.assert_close(derivatives(model), expected)
    with arrived(packed) as (copy, _):
        torch.testing.assert_close(derivatives(copy), expected)
    with arrived(pack(model, {})) as (_, arrival):
        assert arrival.postponed == []


@pytest.mark.parametrize(
    ("build", "change"),
    [
        *(pytest.param(Wide, change, id=name) for name, change in OF_TORCH.items()),
        *(pytest.param(Language, change, id=name) for name, change in OF_TRANSFORMERS.items()),
    ],
)
def test_a_patch_travels(build, change):
    torch.manual_seed(0)
    check(build(), [change])


@pytest.mark.parametrize("seed", range(4))
def test_any_patches_travel_together(seed):
    torch.manual_seed(seed)
    check(Wide(), random.Random(seed).sample(list(OF_TORCH.values()), 4))


@pytest.mark.parametrize("options", [{"return_value": X}, {"autospec": True}, {"wraps": F.relu}])
@pytest.mark.parametrize("name", ["torch.nn.functional.relu", "torch.linalg.norm"])
def test_a_mock_is_refused_by_name(name, options):
    with mock.patch(name, **options), pytest.raises(Unsendable, match=f"patch of {name} cannot be sent: it is a mock"):
        pack(Wide(), {})


def test_the_search_keeps_no_model_alive():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    model.after = torch.no_grad()(model.forward)
    pack(model, {})
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_patch_that_the_model_cannot_reach_is_no_obstacle():
    with mock.patch("torch.linalg.eigh"), mock.patch("torch.save"), mock.patch("warnings.warn"):
        pack(Wide(), {})


class Halving(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {}) / 2 if func is F.linear else func(*args, **kwargs or {})


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def rounding():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.half(), lambda x: x.float())


@pytest.mark.parametrize(("mode", "name"), [(Halving, "Halving"), (Passing, "Passing"), (rounding, "saved_tensors")])
def test_a_mode_around_the_call_is_refused_by_name(mode, name):
    model = nn.Linear(2, 2)
    with mode(), pytest.raises(Unsendable, match=f"{name}.* around this call"):
        pack(model, {})


def test_torchs_own_modes_are_no_obstacle():
    with torch.device("cpu"), FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu():
        pack(nn.Linear(2, 2), {})


class ById(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))
        self.gains, self.negated = {id(self[1].weight): 3.0}, {id(self[0])}

    def forward(self, x):
        for layer in self:
            x = layer(x) * self.gains.get(id(layer.weight), 1.0) * (-1 if id(layer) in self.negated else 1)
        return x


def test_the_ids_of_objects_follow_them():
    model = ById()
    with arrived(pack(model, {})) as (copy, _):
        torch.testing.assert_close(derivatives(copy), derivatives(model))


BEFORE_THE_IMPORT = """
import torch
torch.nn.functional.relu, torch.tanh = torch.nn.functional.silu, torch.sin
torch.nn.functional.elu.__defaults__ = 2.0, False
from gradserve_common.wire.modules.patches.survey import Survey
patches = Survey([torch.nn.Tanh, torch.nn.ELU], [], []).patches
assert sorted(patch.name for patch in patches) == ["__defaults__", "relu", "tanh"], patches
"""


def test_patches_from_before_the_import_are_found():
    subprocess.run([sys.executable, "-c", BEFORE_THE_IMPORT], check=True)


def test_what_the_libraries_do_to_each_other_is_no_patch():
    torch.compile(nn.Linear(1, 1), backend="eager")(torch.ones(1))
    torch.optim.Adam(nn.Linear(1, 1).parameters()).step()
    models = [getattr(transformers, f"{name}Model") for name in ("GPT2", "Bert", "T5", "Mamba2", "Mixtral", "CLIP")]
    classes = *models, lightning.LightningModule, torch.optim.Adam, torch.utils.data.DataLoader
    reads = [(module, ()) for module in (torch, nn, nn.init, torch.linalg, torch.special, distributions, np, math)]
    with lightning.fabric.utilities.data._replace_dunder_methods(torch.utils.data.DataLoader, "dataset"):
        assert Survey(classes, reads, [frozenset({"log", "generate", "step", "to"})]).patches == []


def test_what_a_library_works_out_for_itself_is_no_patch():
    torch.utils.checkpoint.DefaultDeviceType.get_device_type()
    check(Language(), [OF_TRANSFORMERS["a loss"]])
