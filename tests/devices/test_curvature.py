"""What the curvature library does only for an accelerator."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from gradserve_curvature import DataError, DataLoss, Hessian, gradient, per_sample_gradient
from gradserve_curvature._autograd.graphs import custom_nodes
from gradserve_curvature._autograd.kernels import use_exact_kernels
from gradserve_curvature._derivatives.per_sample import _BatchGradients
from gradserve_curvature._rules import SecondOrderRules, table
from gradserve_curvature._samples import formulas
from gradserve_worker.sandbox.torch_internals import hidden_settings
from tests.curvature.matrices.test_hessian import Attention, Recurrent, noisy
from tests.curvature.oracle import assert_close, mlp, randn, random_vector, split
from tests.devices.fixtures import needs_cuda


def test_batches_vectors_and_class_weights_follow_the_model(accelerator):
    model, data = mlp().float(), split([3, 2], randn(5, 4), torch.tensor([0, 1, 2, 0, -100]))
    vectors, loss = (random_vector(model), randn(5, 4)), nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))
    here, there = (
        Hessian(it, data, loss, wrt="both", damping=0.1).product(*vectors)
        for it in (model, copy.deepcopy(model).to(accelerator))
    )
    assert {it.device.type for it in there.params.values()} == {accelerator}
    assert_close({name: it.cpu() for name, it in there.params.items()}, here.params, 1e-5)
    assert_close(there.input, here.input, 1e-5)


def test_a_bad_label_never_reaches_the_device(accelerator):
    with pytest.raises(DataError, match="label 3"):
        gradient(DataLoss(mlp().float().to(accelerator), (randn(1, 4), torch.tensor([3])), "cross_entropy"))


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(
    ("build", "shape"),
    [(Attention, (8, 6, 4)), (Recurrent, (8, 6, 4)), (lambda: nn.Conv2d(64, 64, 3, padding=1), (8, 64, 16, 16))],
)
def test_cuda_keeps_single_precision_and_its_settings(build, shape):
    model, batch = build().double().eval(), (randn(*shape), randn(*shape))
    vector = random_vector(model)
    expected = flat_results(model, batch, vector)
    precision = torch.backends.cudnn.conv.fp32_precision
    for actual, exact in zip(flat_results(model.float().cuda(), batch, vector), expected, strict=True):
        assert (actual.cpu() - exact).norm() < 3e-5 * exact.norm()
    assert torch.backends.cudnn.enabled
    assert torch.backends.cudnn.conv.fp32_precision == precision


def flat_results(model, batch, vector):
    hessian = Hessian(model, batch, "mse")
    return torch.cat([it.flatten() for it in gradient(hessian.of).params.values()]), hessian @ vector


@pytest.mark.gpu
@needs_cuda
def test_cuda_replays_dropout_and_keeps_its_generator():
    model = noisy().cuda()
    hessian, vector = Hessian(model, [(randn(8, 4), randn(8, 3))] * 2, "mse"), random_vector(model)
    first = hessian @ vector
    torch.rand(3, device="cuda")
    state = torch.cuda.get_rng_state()
    assert_close(hessian @ vector, first)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3, groups=2), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 4, 2, 2), nn.GroupNorm(2, 4)
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(64, 3)).eval()


def test_per_sample_gradients_come_from_the_layers_formulas(accelerator, monkeypatch):
    model, (x, y) = convolutional(), (torch.randn(5, 2, 4, 4), torch.randint(3, (5,)))
    monkeypatch.delattr(_BatchGradients, "_one_by_one")
    found = per_sample_gradient(DataLoss(copy.deepcopy(model).to(accelerator), (x, y), "cross_entropy")).params
    for sample in range(5):
        loss = F.cross_entropy(model.double()(x[sample, None].double()), y[sample, None])
        expected = [part.float() for part in torch.autograd.grad(loss, list(model.parameters()))]
        assert_close([stack[sample] for stack in found.values()], expected, 1e-4)


def test_the_formula_for_batch_norm_reads_cudnns_own_node():
    x, weight = torch.empty(4, 2, 3, 3, device="meta"), torch.empty(2, device="meta", requires_grad=True)
    mean, variance = torch.empty(2, 2, device="meta")
    y = torch.ops.aten.cudnn_batch_norm(x, weight, weight.detach(), mean, variance, False, 0.1, 1e-5)[0]
    formula = formulas.FORMULAS[y.grad_fn.name()][1]
    assert formula.term(formulas.Site(y.grad_fn, 1), y.detach(), lambda rows: rows[:, None]).dense().shape == (4, 2)


def test_a_node_that_keeps_other_fields_takes_the_slow_way(monkeypatch):
    of = DataLoss(convolutional().double(), (randn(5, 2, 4, 4), torch.randint(3, (5,))), "cross_entropy")
    expected = per_sample_gradient(of).params
    monkeypatch.setattr(formulas, "saved_by", lambda _, name: getattr(SimpleNamespace(), name))
    assert_close(per_sample_gradient(of).params, expected)


@pytest.fixture(
    params=[
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cudnn, "fp32_precision", "tf32"),
    ]
)
def asks_for_tf32(request):
    owner, name, value = request.param
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


def test_tf32_is_off_in_a_way_that_a_model_can_read_and_put_back(asks_for_tf32):
    backends, before = torch.backends, hidden_settings()
    with ExitStack() as undo:
        use_exact_kernels(undo, [], torch.device("cuda"), order=1)
        with backends.cudnn.flags(enabled=False):
            pass
        assert (backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32) == (False, False)
        assert "tf32" not in (backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision)
    assert hidden_settings() == before


class CountsReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in ("item", "tolist", "__float__", "__int__", "__bool__")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("call", ["product", "per_sample"])
def test_the_waits_for_the_device_do_not_grow_with_the_layers(device, call):
    def reads(depth):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(depth))).double()
        hessian = Hessian(model, (randn(4, 3), randn(4, 3)), "mse")
        vector = {name: torch.ones_like(parameter) for name, parameter in model.named_parameters()}
        hessian @ vector
        with CountsReads() as counted:
            hessian @ vector if call == "product" else per_sample_gradient(hessian.of)
        return counted.count

    assert 0 < reads(50) == reads(2)


def test_the_table_says_which_rules_a_device_gets(accelerator):
    x = randn(3, 4).to(accelerator).requires_grad_()
    with SecondOrderRules():
        normalised, activated = F.layer_norm(x, [4]), F.gelu(x)
    assert bool(custom_nodes(normalised)) == (accelerator in table.FOR_SPEED["layer_norm"])
    assert bool(custom_nodes(activated)) == (accelerator in table.FOR_SPEED["activation"])
