"""A packed model gives the gradients that plain autograd gives on the original."""

import abc
import argparse
import contextlib
import dataclasses
import enum
import functools
import pathlib
import threading
import warnings
from typing import ClassVar, Generic, NamedTuple, TypedDict, TypeVar

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire import tensors
from gradserve_common.wire.modules import pack
from gradserve_common.wire.modules.placement import Placement
from gradserve_common.wire.modules.rebuild import Arrival
from gradserve_common.wire.modules.source import Source
from gradserve_common.wire.modules.unpacking import unpack
from gradserve_common.wire.trees import Unsendable
from tests import torchscript

SCALE = 1.5
SHIFT = torch.tensor([0.1, 0.2, 0.3, 0.4])
T = TypeVar("T")


def travel(model, device="cpu", dtype=None, **functions):
    return arrive(pack(model, functions), device, dtype)


def arrive(packed, device="cpu", dtype=None):
    weights = tensors.decode(bytearray(b"".join(bytes(piece) for piece in tensors.encode(packed.tensors))))
    arrival = Arrival(Source(packed.source), weights, Placement(torch.device(device), dtype), lambda module: None)
    return unpack(packed.structure, arrival)


def derivatives(model, x):
    torch.manual_seed(1)
    output = model(x)
    wanted = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return output, dict(zip(wanted, torch.autograd.grad(output.sin().sum(), list(wanted.values())), strict=True))


class Around(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.fc, self.after = nn.Linear(4, 4), after

    def forward(self, x):
        assert x.shape[-1] == 4, "four features"
        return self.after(self.fc(x))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 7 * grad * ctx.saved_tensors[0]  # not the true derivative, so that it shows if it is lost


class Kind(enum.Enum):
    SOFT = ("soft", 2.0)
    HARD = ("hard", 3.0)

    def __init__(self, label, gain):
        self.gain = gain

    def apply(self, x):
        return x * self.gain if self is Kind.SOFT else -x


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


class Name(enum.StrEnum):
    A = enum.auto()


@dataclasses.dataclass(frozen=True)
class Base:
    gain: float = 2.0
    sizes: tuple = dataclasses.field(default_factory=lambda: (1, 2))
    count: ClassVar[int] = 3


@dataclasses.dataclass(frozen=True)
class Config(Base):
    kind: Kind = Kind.SOFT
    check: dataclasses.InitVar[bool] = True

    def __post_init__(self, check):
        assert check


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 4.0


class Options(TypedDict):
    gain: float


class Pair(NamedTuple):
    left: torch.Tensor
    right: float = 0.5

    def product(self):
        return self.left * self.right


class Registered(nn.Module, abc.ABC, Generic[T]):
    registry: ClassVar[dict] = {}

    def __init_subclass__(cls, *, key):
        super().__init_subclass__()
        Registered.registry[key] = cls

    @abc.abstractmethod
    def gain(self): ...

    def forward(self, x):
        return x * self.gain() * len(Registered.registry)


class Child(Registered[int], key="child"):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.__hidden = 0.5

    def gain(self):
        return self.factor * self.__hidden * self.twice * self.once * self.made()

    @property
    def twice(self):
        return 2

    @functools.cached_property
    def once(self):
        return 1.25

    @classmethod
    def made(cls):
        return cls.factor

    def forward(self, x):
        return super().forward(x) + 1


Child.factor = 3.0


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@functools.lru_cache(maxsize=4)
def factorial(n):
    return n * factorial(n - 1) if n else 1


@torch.no_grad()
def size_of(x):
    return x.norm()


@contextlib.contextmanager
def three():
    yield 3


@doubled
def decorated(x, power=2, *, shift=SHIFT):
    with three() as n:
        return x**power * factorial(n) / size_of(x) + shift


def shared_closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    def after(x, depth=2):
        count()
        return after(x, depth - 1) if depth else x * calls

    return Around(after)


def local_class():
    gain = 0.3

    class Local(nn.Linear):
        def forward(self, x):
            class Inner:
                value = gain

            return super().forward(x) * Inner.value + sum(SCALE * i for i in range(3))

    return Local(4, 4)


def records():
    config, slotted, flags = Config(gain=0.7), Slotted(), {Level.LOW | Level.HIGH: 2, Name.A: 3}

    def after(x):
        changed = dataclasses.replace(config, gain=Config().gain + Slotted(1.0).value + slotted.value)
        assert changed != config
        assert hash(Config()) == hash(Config())
        return changed.kind.apply(Pair(x).product()) * changed.gain * Config.count * flags[Level(3)] * flags["a"]

    return Around(after)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    return model


def hooked():
    model = Around(nn.Tanh())
    model.fc.register_forward_pre_hook(lambda module, args: args[0] * SCALE)
    model.handle = model.fc.register_forward_hook(lambda module, args, output: output + model.fc.bias)
    model.after.register_full_backward_hook(lambda module, into, out: (into[0] * 3,))
    model.fc.weight.register_hook(lambda grad: grad * 5)
    return model


def symmetric():
    class Symmetric(nn.Module):
        def forward(self, weight):
            return weight + weight.T

    return parametrize.register_parametrization(nn.Linear(4, 4), "weight", Symmetric())


def mixed_modes():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.BatchNorm1d(4))
    model(torch.randn(8, 4))
    model[1].eval()
    return model


def held_values():
    sparse, array, generator = torch.eye(3).to_sparse_csr(), np.arange(4.0), torch.Generator().manual_seed(3)
    return Around(lambda x: sparse @ x * torch.tensor(array).float() + torch.rand(4, generator=generator))


def scripted(x):
    return x * x.sigmoid()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Delegating:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def settings_objects():
    dotted, delegating, path = Dotted(gain=2.0), Delegating(argparse.Namespace(gain=3.0)), pathlib.Path("a/bcd.pt")
    return Around(lambda x: x * dotted.gain * delegating.gain * len(path.stem) * len(pathlib.PurePath("ab").name))


def found_by_string(x):
    return x.cos() * SCALE


class LookingUp(nn.Linear):
    def __init__(self, name):
        super().__init__(4, 4)
        self.name = name

    def forward(self, x):
        return globals().get(self.name, torch.relu)(super().forward(x)) + eval("SHIFT * 2")


class Checkpointed(nn.Linear):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(
            lambda x: super(Checkpointed, self).forward(x).tanh(), x, use_reentrant=False
        )


def own_forward():
    model = nn.Linear(4, 4)
    original = model.forward
    model.forward = lambda x: original(x).tanh()
    return model


def pruned():
    return prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)


def compiled_in_place():
    model = tied()
    model.compile(backend="eager")
    return model


@functools.singledispatch
def dispatched(x):
    return x


@dispatched.register
def _(x: torch.Tensor):
    return x.sin()


class WithAView(nn.Linear):
    low: float = 1.0
    high: float = 2.0

    def __init__(self):
        super().__init__(4, 4)
        self.whole = torch.ones(2, 8)
        self.view = self.whole[1, ::2]

    def forward(self, x):
        self.whole[1] = torch.arange(8) * sum(getattr(self, name) for name in type(self).__annotations__)
        return super().forward(x) * self.view.clone()


CASES = {
    "a view of a held tensor": WithAView,
    "settings objects": settings_objects,
    "globals by string": lambda: LookingUp("found_by_string"),
    "checkpointed": lambda: Checkpointed(4, 4),
    "own forward": own_forward,
    "pruned": pruned,
    "compiled in place": compiled_in_place,
    "traced by fx": lambda: torch.fx.symbolic_trace(tied()),
    "single dispatch": lambda: Around(dispatched),
    "globals": lambda: Around(lambda x: x * SCALE + SHIFT),
    "lambdas on one line": lambda: nn.Sequential(Around(lambda x: x + 1), Around(lambda x: x + 2)),
    "autograd function": lambda: Around(Cube.apply),
    "class machinery": lambda: Around(Child()),
    "decorators": lambda: Around(decorated),
    "partial": lambda: Around(functools.partial(F.leaky_relu, negative_slope=0.3)),
    "library functions": lambda: nn.Sequential(Around(torch.tanh), Around(F.gelu), Around(torch.Tensor.exp)),
    "operators": lambda: nn.Sequential(Around(torch.ops.aten.sin), Around(torch.ops.aten.cos.default)),
    "typed dict": lambda: Around(lambda x: x * Options(gain=2.0)["gain"]),
    "dispatched function": lambda: Around(functools.partial(F.max_pool1d, kernel_size=2)),
    "bound method": lambda: Around(Kind.SOFT.apply),
    "shared closure": shared_closure,
    "local class": local_class,
    "records": records,
    "tied": tied,
    "hooks": hooked,
    "mixed modes": mixed_modes,
    "held values": held_values,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "own parametrization": symmetric,
    "old weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "recurrent": lambda: Recurrent(4, 4),
    "recurrent weight norm": lambda: nn.utils.weight_norm(Recurrent(4, 4), "weight_hh_l0"),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "data parallel": lambda: nn.DataParallel(tied()),
    "compiled": lambda: torch.compile(tied(), backend="eager"),
    "compiled function": lambda: Around(torch.compile(scripted, backend="eager")),
    "scripted function": lambda: Around(torchscript.script(scripted)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_gradients_match_autograd(case):
    model, x = CASES[case](), torch.randn(3, 4)
    arrived, _ = travel(model)
    assert [name for name, _ in arrived.named_parameters()] == [name for name, _ in model.named_parameters()]
    assert [part.training for part in arrived.modules()] == [part.training for part in model.modules()]
    torch.testing.assert_close(derivatives(arrived, x), derivatives(model, x))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["tied", "hooks", "local class", "own parametrization", "records"]), min_size=1), st.data()
)
def test_any_stack_with_shared_layers_matches(cases, data):
    torch.manual_seed(0)
    layers = [CASES[case]() for case in cases[:4]]
    model = nn.Sequential(*data.draw(st.lists(st.sampled_from(layers), min_size=1, max_size=5)))
    x = torch.randn(3, 4)
    torch.testing.assert_close(derivatives(travel(model)[0], x), derivatives(model, x))


def test_values_are_current_and_stay_out_of_the_source(monkeypatch):
    model, x = Around(lambda x: x * SCALE), torch.randn(3, 4)
    before = pack(model, {})
    monkeypatch.setitem(globals(), "SCALE", -4.0)
    assert pack(model, {}).source == before.source
    torch.testing.assert_close(travel(model)[0](x), model.fc(x) * -4.0)


def test_packing_copies_and_changes_nothing():
    model = hooked()
    before = [dict(vars(part)) for part in model.modules()]
    assert pack(model, {}).tensors["fc.weight"] is model.fc.weight
    assert [vars(part) for part in model.modules()] == before


def test_an_untouched_library_has_no_patches():
    assert b"patch" not in pack(nn.TransformerEncoderLayer(4, 2, 8), {}).structure


def test_a_loss_shares_objects_with_the_model():
    model = nn.Linear(4, 4)
    arrived, functions = travel(model, loss=lambda: model.weight)
    assert functions["loss"]() is arrived.weight


def test_everything_moves_to_the_device_and_dtype():
    model = Around(lambda x, device="cuda:1": (SHIFT, device))
    model.device, model.device_name, model.label = torch.device("cuda:1"), "cuda", "cuda"
    model.extras, model.args = [{"mask": torch.ones(2), "index": torch.arange(2)}], argparse.Namespace(device="cpu")
    arrived, functions = travel(model, "meta", torch.float64, loss=nn.CrossEntropyLoss(torch.ones(4)))
    shift, default = arrived.after(None)
    for tensor in (arrived.fc.weight, arrived.extras[0]["mask"], shift, functions["loss"].weight):
        assert (tensor.device.type, tensor.dtype) == ("meta", torch.float64)
    assert arrived.extras[0]["index"].dtype == torch.int64
    assert arrived.device == torch.device("meta")
    assert (arrived.device_name, arrived.args.device, default, arrived.label) == ("meta", "meta", "meta", "cuda")


def test_settings_in_dicts_and_dtypes_follow_the_job():
    model = nn.Linear(2, 2)
    model.inner = {"device": "cuda:0", "dtype": torch.float32, "name": "cuda"}
    model.settings, model.dtype, model.amp_dtype = {"runs": [model.inner]}, torch.float32, torch.bfloat16
    arrived, _ = travel(model, "meta", torch.float64)
    assert arrived.settings["runs"][0] is arrived.inner
    assert arrived.inner == {"device": "meta", "dtype": torch.float64, "name": "cuda"}
    assert (arrived.dtype, arrived.amp_dtype) == (torch.float64, torch.bfloat16)
    assert travel(model)[0].dtype == torch.float32
    assert model.inner["device"] == "cuda:0"


def test_a_global_that_stayed_at_home_never_gives_way_to_a_default():
    arrived, _ = travel(Around(lambda x: globals().get("".join(["SC", "ALE"]), 1.0) * globals().get("absent", 2.0)))
    with pytest.raises(JobFailure, match="the global 'SCALE'"):
        arrived.after(None)
    assert travel(Around(lambda x: globals().get("absent", 2.0)))[0].after(None) == 2.0


@pytest.mark.parametrize("use", [lambda t: torch.ones(4) @ t, lambda t: torch.cat([t, t]), lambda t: t.T, Cube.apply])
def test_a_stale_tensor_cannot_cut_the_gradient(use):
    model = Around(None)
    model.fc.doubled = model.fc.weight * 2
    stale = travel(model)[0].fc.doubled
    assert stale.shape == (4, 4)
    assert torch.equal(stale.detach(), model.fc.doubled)
    with pytest.raises(JobFailure, match=r"model\.fc\.doubled was computed") as failure:
        use(stale)
    assert failure.value.code == "invalid_model"


def without_source():
    scope = {}
    exec("def made(x): return x", scope)
    return scope["made"]


def reading_a_lock():
    lock = threading.Lock()
    return lambda x: lock


def custom_operator():
    return torch.library.custom_op("tests::same", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")


def script_module():
    with warnings.catch_warnings(action="ignore"):
        return torchscript.script(nn.Tanh())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"guard": threading.Lock()}, r"model\.after\['guard'\] cannot be sent: it is a lock"),
        (reading_a_lock, r"<lambda>'s variable lock cannot be sent"),
        (without_source, r"model\.after cannot be sent: the function made has no source"),
        (lambda: nn.LazyLinear(3), r"model\.after\.weight .* Run one batch"),
        (lambda: nn.Linear(2, 2, device="meta"), r"model\.after\.weight .* meta device"),
        (custom_operator, r"model\.after .* torch\.library\.custom_op"),
        (script_module, r"model\.after .* TorchScript"),
    ],
)
def test_refusals_name_the_attribute(make, message):
    with pytest.raises(Unsendable, match=message):
        pack(Around(make()), {})


def test_a_class_is_not_a_model():
    with pytest.raises(Unsendable, match="the class Around"):
        pack(Around, {})
