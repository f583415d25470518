import copy

import pytest
import torch
from torch import nn

from gradserve_curvature import DataError, DataLoss, Hessian, gradient
from tests.curvature.oracle import assert_close, mlp, randn, random_vector, split
from tests.curvature.test_hessian import Attention, Recurrent, noisy
from tests.lazy_device import start_lazy_device


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "lazy":
        start_lazy_device()
    return request.param


def test_batches_vectors_and_class_weights_follow_the_model(device):
    model, data = mlp().float(), split([3, 2], randn(5, 4), torch.tensor([0, 1, 2, 0, -100]))
    vectors, loss = (random_vector(model), randn(5, 4)), nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))
    here, there = (
        Hessian(it, data, loss, wrt="both", damping=0.1).product(*vectors)
        for it in (model, copy.deepcopy(model).to(device))
    )
    assert {it.device.type for it in there.params.values()} == {device}
    assert_close({name: it.cpu() for name, it in there.params.items()}, here.params, 1e-5)
    assert_close(there.input, here.input, 1e-5)


def test_a_bad_label_never_reaches_the_device(device):
    with pytest.raises(DataError, match="label 3"):
        gradient(DataLoss(mlp().float().to(device), (randn(1, 4), torch.tensor([3])), "cross_entropy"))


@pytest.mark.gpu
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
def test_cuda_replays_dropout_and_keeps_its_generator():
    model = noisy().cuda()
    hessian, vector = Hessian(model, [(randn(8, 4), randn(8, 3))] * 2, "mse"), random_vector(model)
    first = hessian @ vector
    torch.rand(3, device="cuda")
    state = torch.cuda.get_rng_state()
    assert_close(hessian @ vector, first)
    assert torch.equal(torch.cuda.get_rng_state(), state)
