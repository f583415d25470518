"""Reversible against the same network written out with stored activations."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from gradserve_layers import (
    AdditiveCoupling,
    AffineCoupling,
    InputError,
    InversionError,
    NonFiniteError,
    Reversible,
    is_invertible,
)
from tests.cluster import eventually


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def stored(blocks, x, *args, inverse=False, **kwargs):
    """The oracle: the papers' equations under plain autograd."""
    for block in reversed(list(blocks)) if inverse else blocks:
        if not isinstance(block, AdditiveCoupling | AffineCoupling):
            x = (block.inverse if inverse else block)(x, *args, **kwargs)
            continue
        parts = list(x.tensor_split(2, block.dim))
        for i in (1, 0) if inverse else (0, 1):
            out = (block.f, block.g)[i](parts[1 - i].clone(), *args, **kwargs)
            if isinstance(block, AdditiveCoupling):
                parts[i] = parts[i] - out if inverse else parts[i] + out
            else:
                parts[i] = (parts[i] - out[1]) * torch.exp(-out[0]) if inverse else parts[i] * out[0].exp() + out[1]
        x = torch.cat(parts, block.dim)
    return x


class ScaleAndShift(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        out = self.body(x)
        return 0.3 * out.tanh(), out


class Mix(nn.Module):
    """A user's own block: an invertible matrix."""

    def __init__(self, width=4):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(width) + 0.1 * torch.randn(width, width))

    def forward(self, x, logdet=False):
        y = x @ self.weight
        return (y, self.weight.slogdet()[1]) if logdet else y

    def inverse(self, y, logdet=False):
        x = y @ self.weight.inverse()
        return (x, -self.weight.slogdet()[1]) if logdet else x


class Lambda(nn.Module):
    def __init__(self, forward, inverse=None):
        super().__init__()
        self.forward, self.inverse = forward, inverse


def smooth(a=2, b=2):
    return nn.Sequential(nn.Linear(a, 5), nn.Tanh(), nn.Linear(5, b))


def stateful(a=2, b=2):
    linear = nn.utils.parametrizations.spectral_norm(nn.Linear(5, b))
    return nn.Sequential(nn.ELU(inplace=True), nn.Linear(a, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), linear)


def network(kinds="aaa", half=smooth, width=4, **options):
    a, b = (width + 1) // 2, width // 2
    make = {
        "a": lambda: AdditiveCoupling(half(b, a), half(a, b)),
        "s": lambda: AffineCoupling(ScaleAndShift(half(b, a)), ScaleAndShift(half(a, b)), dim=-1),
        "m": lambda: Mix(width),
    }
    return Reversible(*(make[kind]() for kind in kinds), **options).double()


def randn(*shape, grad=True):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=grad)


def close(actual, expected, tol=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tol, atol=tol)


def assert_same_training(net, loss_of, tol=1e-9):
    """`loss_of(forward, inverse)` gives the same loss, gradients, buffers and random state either way."""
    twin, outcomes = copy.deepcopy(net), []
    oracle = (lambda x: stored(twin, x), lambda y: stored(twin, y, inverse=True))
    for model, directions in ((net, (net, net.inverse)), (twin, oracle)):
        torch.manual_seed(1)
        loss = loss_of(*directions)
        torch.rand(3)
        loss.backward()
        outcomes.append([loss, [it.grad for it in model.parameters()], model.state_dict(), torch.rand(3)])
    close(*outcomes, tol)


@settings(max_examples=40)
@given(st.text("asm", min_size=1, max_size=4), st.integers(2, 5), st.sampled_from([smooth, stateful]), st.data())
def test_gradients_and_buffers_equal_those_with_stored_activations(kinds, width, half, data):
    torch.manual_seed(0)
    exact = set(kinds) == {"a"} and data.draw(st.booleans())
    net, x = network(kinds, half, width, exact=exact), randn(6, width, grad=data.draw(st.booleans()))
    direction = data.draw(st.integers(0, 1))
    assert_same_training(net, lambda *directions: directions[direction](x).sin().sum())
    assert net.report.reconstruction_error <= (0 if exact else 1e-10)


@pytest.mark.parametrize(("kinds", "exact"), [("asma", False), ("aaa", True)])
class TestWithDropoutAndBatchNorm:
    def test_several_calls_in_both_directions_before_one_backward(self, kinds, exact):
        a, b = randn(6, 4), randn(5, 4, grad=False)
        net = network(kinds, stateful, exact=exact)
        assert_same_training(net, lambda f, inverse: inverse(f(a).tanh()).square().sum() + f(inverse(b)).sin().sum())

    def test_a_gradient_penalty(self, kinds, exact):
        def penalty(f, _):
            (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
            return slope.square().sum()

        x = randn(6, 4)
        assert_same_training(network(kinds, stateful, exact=exact), penalty)

    def test_the_caller_may_write_to_the_input_and_the_output(self, kinds, exact):
        def loss(f, _):
            scratch = x.clone()
            y = f(scratch)
            assert torch.equal(scratch, x)
            if isinstance(f, Reversible):
                scratch.zero_()
            return y.relu_().square().sum()

        x = randn(6, 4, grad=False)
        assert_same_training(network(kinds, stateful, exact=exact), loss)


@pytest.mark.parametrize("exact", [False, True])
def test_the_reporters_network_leaves_its_input_readable(exact):
    """Conv, BatchNorm and in-place ReLU; the input needs no gradient, and is read and checked afterwards."""

    def half():
        return nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True))

    def loss(f, _):
        y = f(x)
        assert x.untyped_storage().nbytes() == x.numel() * 8
        assert torch.equal(x.clone() + 1, original + 1)
        assert is_invertible(net, x)
        return y.square().mean() + (x * weight).sin().sum()

    net = Reversible(*(AdditiveCoupling(half(), half()) for _ in range(4)), exact=exact).double()
    x, weight = randn(4, 6, 5, 5, grad=False).contiguous(memory_format=torch.channels_last), randn(1)
    original = x.clone()
    assert_same_training(net, loss)
    close(weight.grad, 2 * (original * (original * weight).cos()).sum().reshape(1))
    assert {int(it.num_batches_tracked) for it in net.modules() if isinstance(it, nn.BatchNorm2d)} == {1}


@pytest.mark.parametrize(("kinds", "exact"), [("asm", False), ("aa", True)])
def test_derivatives_match_finite_differences(kinds, exact):
    net, x = network(kinds, exact=exact), randn(2, 4)
    for direction in (net, net.inverse):
        assert torch.autograd.gradcheck(direction, x, check_batched_grad=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(direction, x)


def test_several_vectors_through_one_graph_for_some_of_the_parameters():
    net, x, unused = network("asma"), randn(3, 4, grad=False), randn(1)
    net[0].f.requires_grad_(False)
    chosen = [net[3].f[0].weight, net[2].weight]
    results = []
    for y in (net(x), stored(net, x)):
        *grads, none = torch.autograd.grad(y.sin().sum(), [*chosen, unused], create_graph=True, allow_unused=True)
        assert none is None
        results.append([torch.autograd.grad(grads, chosen, [p**k for p in chosen], retain_graph=True) for k in (1, 2)])
    close(*results)
    assert all(it.grad is None for it in net.parameters())
    assert net.report.reconstruction_error < 1e-12


def test_tied_weights_repeated_blocks_arguments_closures_and_attributes():
    class Half(nn.Module):
        def forward(self, x, bias, *, gains):
            return torch.tanh(x @ self.weight + bias) * gains["g"] * outside

    leaf, x = randn(2, 2), randn(3, 4)
    seen = []
    leaf.register_hook(seen.append)
    half = Half()
    block = AdditiveCoupling(half, half)
    results = []
    for f in (Reversible(block, Reversible(block, block)), lambda *a, **k: stored([block] * 3, *a, **k)):
        outside = leaf.sum().cos()
        half.weight = leaf * outside
        y = f(x, leaf[0], gains={"g": outside * 2})
        half.weight = None
        results.append(torch.autograd.grad(y.square().sum(), [leaf, x]))
    close(*results)
    assert len(seen) == 2


def test_weights_lent_by_functional_call_and_a_mode_changed_before_backward():
    net, x = network("asm", stateful), randn(6, 4)
    twin = copy.deepcopy(net)
    lent = {name: (1.1 * it.detach()).requires_grad_() for name, it in net.named_parameters()}
    twin.load_state_dict(lent, strict=False)
    torch.manual_seed(1)
    y = torch.func.functional_call(net, lent, x)
    net.eval()
    y.square().sum().backward()
    torch.manual_seed(1)
    stored(twin, x).square().sum().backward()
    close([it.grad for it in lent.values()], [it.grad for it in twin.parameters()])
    assert not any(it.training for it in net.modules())


@pytest.mark.parametrize("exact", [False, True])
def test_function_transforms_and_checkpoints(exact):
    net, x = network(exact=exact), randn(3, 4)
    close(torch.func.jacrev(net)(x), torch.autograd.functional.jacobian(lambda x: stored(net, x), x))
    y = net(x)
    rows = torch.func.vmap(lambda v: torch.autograd.grad(y, x, v)[0])(torch.ones(2, 3, 4, dtype=torch.float64))
    close(rows[1], torch.autograd.grad(stored(net, x).sum(), x)[0])
    assert_same_training(net, lambda f, _: checkpoint(f, x, use_reentrant=False).sin().sum())


def test_attention_is_replayed_with_the_kernel_that_the_forward_pass_chose():
    def loss(f, _):
        with sdpa_kernel(SDPBackend.MATH):
            return f(x).sin().sum()

    halves = [nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True) for _ in range(2)]
    x = randn(2, 3, 8)
    assert_same_training(Reversible(AdditiveCoupling(*halves, dim=-1)).double(), loss)


@pytest.mark.parametrize("inverse", [False, True])
def test_logdet_is_that_of_the_dense_jacobian_and_has_its_gradient(inverse):
    net, x = network("sams", width=5), randn(3, 5)
    _, logdet = (net.inverse if inverse else net)(x, logdet=True)
    jacobian = torch.autograd.functional.jacobian(lambda x: stored(net, x, inverse=inverse), x, create_graph=True)
    expected = torch.stack([jacobian[i, :, i].slogdet()[1] for i in range(3)])
    close(logdet, expected)
    wrt = [x, *net.parameters()]
    close(*(torch.autograd.grad(it.square().sum(), wrt, materialize_grads=True) for it in (logdet, expected)))


def test_a_coupling_works_alone_and_its_hooks_and_overrides_count():
    net, x = network("sa"), randn(3, 4)
    y, logdet = net[0](x, logdet=True)
    close(y, stored([net[0]], x))
    close(net[0].inverse(y, logdet=True), (x, -logdet))
    seen = []
    net[1].register_forward_hook(lambda *arguments: seen.append(arguments[-1]))
    close(net(x), seen[0])


@pytest.mark.parametrize("tied", [False, True])
def test_dropout_in_a_block_that_inverts_its_parts_in_reverse(tied):
    class Handwritten(nn.Module):
        def __init__(self):
            super().__init__()
            self.f = nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 2))
            self.g = self.f if tied else copy.deepcopy(self.f)

        def forward(self, x):
            y1 = x[:, :2] + self.f(x[:, 2:])
            return torch.cat([y1, x[:, 2:] + self.g(y1)], 1)

        def inverse(self, y):
            x2 = y[:, 2:] - self.g(y[:, :2])
            return torch.cat([y[:, :2] - self.f(x2), x2], 1)

    net, x = Reversible(Handwritten(), *network("a", stateful)).double(), randn(6, 4)
    net[1].register_forward_pre_hook(lambda *_: None)
    assert_same_training(net, lambda f, inverse: f(x).sin().sum() + inverse(x).square().sum())
    assert is_invertible(net[0], x)


def test_a_block_may_change_the_shape():
    squeeze = Lambda(lambda x: F.pixel_unshuffle(x, 2), lambda y: F.pixel_shuffle(y, 2))
    couplings = [AdditiveCoupling(nn.Conv2d(n, n, 1), nn.Conv2d(n, n, 1)) for n in (1, 4)]
    x = randn(2, 2, 4, 4)
    assert_same_training(Reversible(couplings[0], squeeze, couplings[1]).double(), lambda f, _: f(x).sin().sum())


@pytest.mark.parametrize(("exact", "tol"), [(False, 3e-2), (True, 1e-2)])
def test_autocast_is_replayed(exact, tol):
    def loss(f, _):
        with torch.autocast("cpu", torch.bfloat16):
            return f(x).square().mean() + f(2 * x).mean()

    x = torch.randn(8, 4)
    assert_same_training(network(exact=exact).float(), loss, tol)


def live_bytes():
    storages = (it.untyped_storage() for it in gc.get_objects() if type(it) is torch.Tensor and not it.is_meta)
    return sum({it._cdata: it.nbytes() for it in storages}.values())


@pytest.mark.parametrize("inverse", [False, True])
def test_memory_does_not_grow_with_depth_and_is_freed_by_backward(inverse):
    def held(depth):
        net, activations, most = network("as" * depth), [], 0

        def count(_, __, output):
            nonlocal most
            activations.append(torch.multiprocessing.reductions.StorageWeakRef(output.untyped_storage()))
            most = max(most, sum(not it.expired() for it in activations))

        for module in net.modules():
            if isinstance(module, nn.Tanh):
                module.register_forward_hook(count)
        before = live_bytes()
        y = (net.inverse if inverse else net)(x)
        during = live_bytes() - before
        torch.autograd.grad(y.sum(), x)
        assert all(it.expired() for it in activations)
        eventually(lambda: live_bytes() - before == y.nbytes, within=1)  # a device's thread may be a moment behind
        return most, during

    x = randn(16, 4)
    gc.collect()
    gc.disable()
    try:
        assert held(1) == held(6)
    finally:
        gc.enable()


def test_an_output_that_is_dropped_frees_its_graph():
    net, extra = Reversible(AdditiveCoupling(*[Lambda(lambda x, a: x.sin() * a)] * 2)), randn(1)
    y, alive = net(randn(3, 4), extra), weakref.ref(extra)
    del y, extra
    assert alive() is None


def test_copies_hold_only_the_constructors_arguments():
    net, x = network(exact=True, tol=1e-3), randn(3, 4)
    assert net.report.reconstruction_error is None
    net(x).sum().backward()
    assert list(net.state_dict()) == list(nn.Sequential(*net.blocks).state_dict())
    assert b"_reversible" not in pickle.dumps(net)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert set(vars(twin)) - set(vars(nn.Module())) == {"exact", "tol"}
        assert torch.equal(twin(x), net(x))
    with torch.inference_mode():
        close(net[1:](net[:1](x)), net(x))


@pytest.mark.parametrize("shape", [(0, 4), (3, 4)])
@pytest.mark.parametrize("exact", [False, True])
def test_empty_and_zero_inputs(shape, exact):
    x = torch.zeros(shape, dtype=torch.float64)
    assert_same_training(network(exact=exact), lambda f, _: f(x).sin().sum())


@pytest.mark.parametrize(
    "wrong",
    [
        Lambda(lambda x: 2 * x, lambda y: y / 3),
        Lambda(torch.relu, lambda y: y),
        Lambda(torch.sinh, lambda y: y[:, :2]),
        Lambda(torch.sinh, torch.log),
    ],
)
@pytest.mark.parametrize("neighbours", [0, 2])
def test_a_wrong_inverse_names_its_block(wrong, neighbours):
    net, x = Reversible(*network("a" * neighbours), wrong, *network("a" * neighbours)), randn(5, 4)
    loss = net(x).sum()
    for _ in range(2):
        with pytest.raises(InversionError, match=f"`inverse` of block {neighbours}") as raised:
            loss.backward(retain_graph=True)
    assert raised.value.layer is net
    assert raised.value.details["block"] == str(neighbours)
    assert raised.value.details["error"] > raised.value.details["tol"]
    assert not is_invertible(net, x)


def test_wrong_inverses_that_cancel_are_found():
    flip = Lambda(torch.neg, lambda y: y)
    odd = AdditiveCoupling(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    with pytest.raises(InversionError):
        Reversible(flip, odd, flip)(torch.randn(3, 4)).sum().backward()


def test_drift_is_an_error_and_exact_has_none():
    blocks = network("a" * 24).bfloat16().blocks
    for parameter in Reversible(*blocks).parameters():
        parameter.data *= 3
    x = torch.randn(16, 4).bfloat16()
    with pytest.raises(InversionError, match=r"block \d+ loses the most") as raised:
        Reversible(*blocks)(x).sum().backward()
    assert "exact=True" in raised.value.hint
    exact = Reversible(*blocks, exact=True)
    exact(x).sum().backward()
    assert exact.report.reconstruction_error == is_invertible(exact, x).error == 0


@pytest.mark.parametrize("exact", [False, True])
def test_randomness_that_cannot_be_replayed_is_an_error(exact):
    generator = torch.Generator()
    noisy = Lambda(lambda x: x * torch.rand(x.shape, generator=generator).to(x.device))
    net = Reversible(*network("a"), AdditiveCoupling(noisy, smooth().double()), exact=exact)
    with pytest.raises(InversionError, match="block 1") as raised:
        net(randn(3, 4)).sum().backward()
    assert "default generators" in raised.value.hint


@pytest.mark.parametrize("exact", [False, True])
def test_nan_names_its_source(exact):
    net = network(exact=exact)
    with pytest.raises(NonFiniteError, match="input of"):
        net(torch.full((3, 4), torch.nan).double()).sum().backward()
    net[1].g[0].bias.data[0] = torch.nan
    with pytest.raises(NonFiniteError, match="block 1"):
        net(randn(3, 4)).sum().backward()


def test_exact_guards_its_range():
    net = network(exact=True)
    for scale in (1e-9, 1e20):
        x = scale * randn(3, 4)
        linear = Reversible(AdditiveCoupling(nn.Identity(), nn.Identity()), exact=True)
        close(linear(x) / scale, stored(linear, x) / scale)
    net[2].f[2].bias.data += 1e12
    with pytest.raises(InversionError, match="block 2 reaches"):
        net(randn(3, 4))


def test_writes_that_would_spoil_the_gradient_are_errors():
    net = network()
    y = net(randn(3, 4))
    with torch.no_grad():
        net[1].f[0].weight.add_(1e-12)
    with pytest.raises(InputError, match="`weight` in block 1"):
        y.sum().backward()

    bias = torch.zeros(2)
    y = Reversible(AdditiveCoupling(*[Lambda(torch.add)] * 2))(randn(3, 4), bias)
    bias += 1
    with pytest.raises(InputError, match="extra argument"):
        y.sum().backward()

    with pytest.raises(InputError, match="inplace operation in block 0"):
        Reversible(AdditiveCoupling(*[Lambda(lambda x: x.exp().mul_(2))] * 2))(randn(3, 4)).sum().backward()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Reversible(Mix(), nn.ReLU()), r"Block 1 \(ReLU\)"),
        (lambda: Reversible(tol=-1), "tol"),
        (lambda: network("as", exact=True), r"block 1 \(AffineCoupling\)"),
        (lambda: AdditiveCoupling(torch.sin, smooth()), "not a module"),
        (lambda: network()([randn(3, 4), None]), "got a NoneType in a list"),
        (lambda: network()(randn(4)), "cannot be split"),
        (lambda: AdditiveCoupling(smooth(2, 3), smooth())(torch.randn(3, 4)), r"`f` .* shape \(3, 3\)"),
        (lambda: AffineCoupling(smooth(), smooth())(torch.randn(2, 4)), "returned a Tensor"),
        (lambda: Reversible(Lambda(lambda x: x, lambda y: y))(randn(3, 4), logdet=True), "log-determinant"),
        (lambda: is_invertible(nn.ReLU(), randn(3)), "`inverse`"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(InputError, match=message) as raised:
        mistake()
    assert raised.value.hint


def test_is_invertible_replays_dropout_and_leaves_no_trace():
    net, x = network("asm", stateful), randn(6, 4)
    before = copy.deepcopy((net.state_dict(), torch.get_rng_state().tolist(), x))
    for module in (net, *net):
        result = is_invertible(module, x)
        assert result
        assert result.error < 1e-12
    close((net.state_dict(), torch.get_rng_state().tolist(), x), before, 0)
    assert net.report.reconstruction_error is None
    wrong = Lambda(lambda x: 2 * x, lambda y: y / 2.002)
    assert is_invertible(wrong, x).error == pytest.approx(1e-3, rel=0.01)
    assert is_invertible(wrong, x, tol=1e-2)


@pytest.mark.parametrize("exact", [False, True])
def test_the_devices_dropout_and_autocast_are_replayed(exact, device):
    def mixed(f, _):
        with torch.autocast(device, torch.float16):
            return f(x.float()).square().mean()

    x = randn(8, 4, grad=False)
    assert_same_training(network(half=stateful, exact=exact), lambda f, _: f(x).sin().sum())
    assert_same_training(network(half=stateful, exact=exact).float(), mixed, 1e-2)


def test_data_parallel_replicas(device):
    if device != "cuda":
        pytest.skip("only CUDA has replicas")
    x = randn(8, 4, grad=False)

    def loss(f, _):
        return (nn.parallel.replicate(f, [0])[0] if isinstance(f, Reversible) else f)(x).sin().sum()

    assert_same_training(network("asm"), loss)


class KeepsItsMask(nn.Module):
    mask = None

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.rand_like(x)
        return x.sin() * self.mask


def test_the_generator_moves_on_past_a_mask_that_a_block_keeps():
    block, x = AdditiveCoupling(KeepsItsMask(), KeepsItsMask()), torch.randn(2, 4, requires_grad=True)

    def train(net):
        torch.manual_seed(0)
        for _ in range(2):
            block.f.mask = block.g.mask = None
            gradient = torch.autograd.grad(net(x).square().sum(), x)
        return gradient, block.f.mask, torch.rand_like(x)

    torch.testing.assert_close(train(Reversible(block)), train(block))
