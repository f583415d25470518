"""Per-sample gradients, against a loop over the samples with plain autograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradserve_curvature import DataLoss, ModelError, NonFiniteError, UnsplittableError, gradient, per_sample_gradient
from tests.curvature.oracle import assert_close, mlp, randn, split
from tests.curvature.sample_oracle import CASES, LAYERS, Wrapped, make, quartic, rows, stacked, tied
from tests.curvature.sample_oracle import seeded_on_one_thread as seeded_on_one_thread


def count_passes(model):
    """How often the model runs, and how often a gradient reaches its output."""
    passes = {"forward": 0, "backward": 0}

    def backward(_):
        passes["backward"] += 1

    def forward(_module, _args, output):
        passes["forward"] += 1
        output.register_hook(backward)

    model.register_forward_hook(forward)
    return passes


@pytest.mark.parametrize("name", CASES)
def test_each_gradient_is_that_of_the_sample_alone(name):
    case = make(name)
    result = per_sample_gradient(DataLoss(case.model, case.data, **case.options))
    assert_close(stacked(result.params), case.gradients())
    whole = gradient(DataLoss(case.model, case.data, **case.options))
    assert (result.loss, result.loss_weight) == (pytest.approx(whole.loss), whole.loss_weight)
    assert all(it.grad is None for it in case.model.parameters())


@pytest.mark.parametrize("name", LAYERS)
def test_layers_by_parameters_and_input(name):
    model, data = LAYERS[name]().double(), split([3, 2], randn(5, 4), randn(5, 4))
    reference, by_parameters, by_input = copy.deepcopy(model), [], []
    for x, y in data:
        x = x.clone().requires_grad_()
        losses = (reference(x) - y).square().mean(1)
        by_parameters.append(rows(losses, reference))
        by_input += [torch.autograd.grad(it, x, retain_graph=True)[0][at] for at, it in enumerate(losses)]
    result = per_sample_gradient(DataLoss(model, data, "mse", wrt="both"))
    assert_close(stacked(result.params), torch.cat(by_parameters))
    assert_close(result.input, torch.stack(by_input))
    if model.training:
        assert_close(result.buffers, dict(reference.named_buffers()))


@pytest.mark.parametrize("activation", [nn.Tanh, nn.PReLU])
def test_dropout_has_the_masks_of_the_gradient(activation):
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), activation(), nn.Linear(6, 3)).double()
    x, y, masks = randn(5, 4), randn(5, 3), []
    with model[1].register_forward_hook(lambda _, __, output: masks.append(2.0 * (output != 0))):
        gradient(DataLoss(model, (x, y), "mse", seed=3))
    expected = rows((model[2:](model[0](x) * masks[0]) - y).square().mean(1), model)
    assert_close(stacked(per_sample_gradient(DataLoss(model, (x, y), "mse", seed=3)).params), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["frozen batch norm", "group norm", "layer norm", "tied", "transformer"])
def test_common_layers_take_two_backward_passes(name, dtype):
    if name == "transformer":
        case = make("flattened")
        model, batch, loss = case.model, case.data[0], "cross_entropy"
    else:
        model, batch, loss = nn.Sequential(LAYERS[name](), nn.Dropout()), (randn(9, 4), randn(9, 4)), "mse"
    passes = count_passes(model.to(dtype))
    per_sample_gradient(DataLoss(model, batch, loss))
    assert passes == {"forward": 1, "backward": 2}


def test_a_reentrant_checkpoint():
    inner, x, y = tied().double(), randn(3, 4), randn(3, 4)
    model = Wrapped(inner, lambda it, x: checkpoint(it, x.requires_grad_(), use_reentrant=True))
    result = per_sample_gradient(DataLoss(model, (x, y), "mse"))
    assert_close(stacked(result.params), rows((inner(x) - y).square().mean(1), inner))


def test_the_input_of_an_objective():
    model, x, y = mlp(), randn(4, 4).requires_grad_(), randn(4, 3)
    of = DataLoss(model, {"a": x, "b": y.long()}, objective=lambda m, it: quartic(m(it["a"]), it["b"]), wrt="input")
    assert_close(per_sample_gradient(of).input["a"], torch.autograd.grad(4 * quartic(model(x), y.long()), x)[0])


def test_a_model_that_returns_its_loss():
    class Scored(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, ids, labels):
            return F.cross_entropy(self.inner(ids), labels)

    case = make("sequences")
    data = [{"ids": x, "labels": y} for x, y in case.data]
    assert_close(stacked(per_sample_gradient(DataLoss(Scored(case.model), data, "model")).params), case.gradients())


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(nn.BatchNorm1d(3), "BatchNorm1d"), (nn.Dropout(), "random numbers"), (nn.Softmax(0), "do not add up")],
)
def test_an_objective_whose_samples_cannot_run_alone(layer, reason, device):
    model = nn.Sequential(mlp(), layer).to(device, torch.float64)
    of = DataLoss(model, (randn(4, 4), randn(4, 3)), objective=lambda m, it: quartic(m(it[0]), it[1]))
    with pytest.raises(ModelError, match=reason):
        per_sample_gradient(of)


def test_a_loss_of_ones_own_that_does_not_go_by_samples():
    model, batch = mlp(), (randn(4, 4), randn(4, 3))
    with pytest.warns(UserWarning, match="not the plain mean"):
        per_sample_gradient(DataLoss(model, batch, lambda output, target: (output - target).norm()))
    with pytest.raises(ModelError, match="one sample's rows"):
        per_sample_gradient(DataLoss(model, batch, lambda output, _: output[0] @ output[1]))
    with pytest.raises(NonFiniteError, match="sample 1"):
        per_sample_gradient(DataLoss(model, (batch[0], torch.tensor([0, -100, 1, 2])), lambda *it: F.nll_loss(*it)))


def test_an_output_with_no_rows_for_the_samples():
    model = Wrapped(mlp(), lambda it, x: it(x).sum(0))
    with pytest.raises(ModelError, match="4 samples"):
        per_sample_gradient(DataLoss(model, randn(4, 4), "sum"))


def test_unreached_parameters_and_empty_batches():
    model, x, y = mlp(), randn(3, 4), randn(3, 3)
    model.spare = nn.Parameter(randn(2))
    with pytest.warns(UserWarning, match="spare"):
        result = per_sample_gradient(DataLoss(model, split([2, 0, 1], x, y), "mse"))
    assert_close(stacked(result.params), rows((model(x) - y).square().mean(1), model))


@pytest.mark.parametrize("name", ["mse", "flattened"])
def test_pieces(name):
    case = make(name)
    result = per_sample_gradient(DataLoss(case.model, case.data, pieces=2, **case.options))
    assert_close(stacked(result.params), case.gradients())
    with pytest.raises(UnsplittableError):
        per_sample_gradient(DataLoss(case.model, case.data, quartic, pieces=2))
