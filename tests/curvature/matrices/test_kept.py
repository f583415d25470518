"""Kept graphs change how fast a product is, and nothing else."""

import weakref
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from gradserve_curvature import GGN, DataError, Hessian, ModelError, NonFiniteError
from tests import torchscript
from tests.curvature.oracle import assert_close, mlp, randn, random_vector, split


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Tanh(), nn.Linear(5, 3)).double()
    return model, split([4, 4, 4], randn(12, 4), randn(12, 3)), random_vector(model)


def partial_budget(model, data, vector):
    ample = Hessian(model, data, "mse")
    ample @ vector
    return ample.kept_bytes - 1


CHANGES = {
    "in_place": lambda model, _: model[0].weight.detach().mul_(2),
    "version_only": lambda model, _: model[4].weight.detach().mul_(1),
    "through_data": lambda model, _: model[0].weight.data.neg_(),
    "new_data": lambda model, _: setattr(model[0].weight, "data", randn(5, 4)),
    "new_parameter": lambda model, _: setattr(model[0], "weight", nn.Parameter(randn(5, 4))),
    "buffer": lambda model, _: model[1].running_var.data.add_(1),
    "mode": lambda model, _: model.train(),
    "setting": lambda model, _: setattr(model[1], "eps", 0.1),
    "layer": lambda model, _: model.__setitem__(3, nn.Sigmoid()),
    "hook": lambda model, _: model[0].register_forward_hook(lambda *call: 2 * call[2]),
    "batch": lambda _, data: data[0][0].add_(1),
    "more_batches": lambda _, data: data.append((randn(3, 4), randn(3, 3))),
}


@pytest.mark.parametrize("is_partial", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_stale_graph_is_built_again(change, is_partial):
    model, data, vector = problem()
    model.eval()
    hessian = Hessian(model, data, "mse", memory_budget=partial_budget(model, data, vector) if is_partial else None)
    hessian @ vector
    CHANGES[change](model, data)
    assert_close(hessian @ vector, Hessian(model, data, "mse", memory_budget=0) @ vector)


GAIN = 1.0


@dataclass(slots=True)
class Config:
    gain: float = 1.0


def global_gain():
    return GAIN


class Tunable(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        enclosed = 1.0

        def enclose(value):
            nonlocal enclosed
            enclosed = value

        self.net, self.activation, self.enclose, self.enclosed = mlp(), torch.tanh, enclose, lambda: enclosed
        self.gains, self.pair, self.table, self.optional = [1.0], (1.0, [1.0]), {"deep": {"gain": 1.0}}, None
        self.config, self.options, self.names = Config(), SimpleNamespace(gain=1.0), set()
        self.array, self.constant, self.bound = np.ones(1), [randn(3)], partial(torch.mul, other=1.0)

    def forward(self, x):
        gain = sum(self.gains) * self.pair[0] * self.pair[1][0] * self.table["deep"]["gain"] * (self.optional or 1)
        gain *= self.config.gain * self.options.gain * self.enclosed() * global_gain() * self.shared
        gain *= float(self.array[0]) + len(self.names)
        return self.activation(self.bound(gain * self.net(x) * self.constant[0]))


class Tempered:
    temperature = 1.0

    def __call__(self, output, target):
        return (output / self.temperature - target).square().mean()


def hook_on_all_modules(patch):
    handle = nn.modules.module.register_module_forward_hook(lambda *call: 2 * call[2])
    table = handle.hooks_dict_ref()
    patch.setitem(table, handle.id, table.pop(handle.id))


STATE = {
    "function": lambda model, *_: setattr(model, "activation", torch.sin),
    "list": lambda model, *_: model.gains.append(1.0),
    "tuple": lambda model, *_: setattr(model, "pair", (2.0, [1.0])),
    "in_a_tuple": lambda model, *_: model.pair[1].__setitem__(0, 2.0),
    "dict": lambda model, *_: model.table["deep"].update(gain=2.0),
    "set": lambda model, *_: model.names.add("a"),
    "none": lambda model, *_: setattr(model, "optional", 2.0),
    "slots": lambda model, *_: setattr(model.config, "gain", 2.0),
    "namespace": lambda model, *_: setattr(model.options, "gain", 2.0),
    "closure": lambda model, *_: model.enclose(2.0),
    "partial": lambda model, *_: model.bound.keywords.update(other=2.0),
    "array": lambda model, *_: model.array.fill(2),
    "listed_tensor": lambda model, *_: model.constant[0].data.mul_(2),
    "parameter_hook": lambda model, *_: model.net[0].weight.register_hook(lambda g: 2 * g),
    "loss": lambda _, loss, __: setattr(loss, "temperature", 2.0),
    "global": lambda _, __, patch: patch.setitem(globals(), "GAIN", 2.0),
    "class": lambda _, __, patch: patch.setattr(Tunable, "shared", 2.0),
    "library_class": lambda _, __, patch: patch.setattr(nn.Linear, "forward", lambda f, x: x @ f.weight.T - f.bias),
    "hook_on_all_modules": lambda _, __, patch: hook_on_all_modules(patch),
}


@pytest.mark.parametrize("change", STATE)
def test_any_state_that_the_forward_pass_reads_is_followed(change, monkeypatch):
    model, loss, batch, run = Tunable(), Tempered(), (randn(6, 4), randn(6, 3)), []
    hessian, vector = Hessian(model, batch, loss), random_vector(model)
    hessian.on_batch = run.append
    before = hessian @ vector
    hessian @ vector
    assert run == [1]
    STATE[change](model, loss, monkeypatch)
    expected = Hessian(model, batch, loss, memory_budget=0) @ vector
    assert not torch.allclose(before, expected)
    assert_close(hessian @ vector, expected)


def test_a_loaders_own_tensors_are_followed():
    model, dataset = mlp(), TensorDataset(randn(6, 4), randn(6, 3))
    hessian, vector = Hessian(model, DataLoader(dataset, 4), "mse"), random_vector(model)
    hessian @ vector
    dataset.tensors[0].mul_(2)
    assert_close(hessian @ vector, Hessian(model, dataset.tensors, "mse") @ vector)


@pytest.mark.parametrize("in_a_loader", [False, True])
def test_a_write_through_data_to_a_large_batch_is_followed(in_a_loader):
    model, x, y = mlp(), randn(6000, 4)[1:], randn(5999, 3)
    data = DataLoader(TensorDataset(x, y), None, sampler=[slice(None)]) if in_a_loader else (x, y)
    hessian, vector = Hessian(model, data, "mse"), random_vector(model)
    hessian @ vector
    x.data[-1, -1] += 100
    assert_close(hessian @ vector, Hessian(model, (x, y), "mse", memory_budget=0) @ vector)


class Augmented(Dataset):
    def __init__(self):
        self.x, self.y = randn(12, 4), randn(12, 3)

    def __len__(self):
        return 12

    def __getitem__(self, at):
        return self.x[at] + randn(4), self.y[at]


@pytest.mark.parametrize("has_generator", [False, True])
def test_dropout_shuffling_and_augmentation_make_one_matrix_at_every_budget(has_generator):
    model, _, vector = problem()
    generator = torch.Generator().manual_seed(1) if has_generator else None
    loader = DataLoader(Augmented(), batch_size=4, shuffle=True, generator=generator)
    expected = Hessian(model, loader, "mse", memory_budget=0) @ vector
    for budget, run_again in ((0, [1, 2, 3]), (partial_budget(model, loader, vector), [3]), (None, [])):
        hessian, run = Hessian(model, loader, "mse", memory_budget=budget), []
        hessian.on_batch = run.append
        for _ in range(3):
            assert_close(hessian @ vector, expected)
        assert run == [1, 2, 3, *run_again, *run_again]


def test_data_that_is_dealt_anew_is_never_mixed_with_kept_batches():
    class Rotating:
        def __iter__(self):
            data.append(data.pop(0))
            return iter(data)

    model, data, vector = problem()
    hessian = Hessian(model.eval(), Rotating(), "mse", memory_budget=partial_budget(model, data, vector))
    assert_close(hessian @ vector, hessian @ vector)


def test_an_iterator_serves_only_while_all_its_graphs_are_kept():
    model, data, vector = problem()
    ample = Hessian(model, iter(data), "mse")
    assert_close(ample @ vector, ample @ vector)
    short = Hessian(model, iter(data), "mse", memory_budget=partial_budget(model, data, vector))
    short @ vector
    with pytest.raises(DataError, match="iterator"):
        short @ vector


@pytest.mark.parametrize("matrix", [Hessian, GGN])
def test_frozen_parameters_stay_frozen_and_any_grad_mode_will_do(matrix):
    model, data, vector = problem()
    expected = matrix(model, data, "mse", memory_budget=0) @ torch.cat([vector[:25], 0 * vector[25:]])
    operator = matrix(model.requires_grad_(False), data, "mse", params="0.*")
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert_close(operator @ vector[:25], expected[:25])
        assert not any(it.requires_grad for it in model.parameters())


@pytest.mark.cpu_only("it reads the CPU's allocator")
def test_the_measure_covers_what_the_allocator_holds():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Linear(7200, 3))
    for matrix in (Hessian, GGN):
        operator = matrix(model, (torch.randn(16, 3, 32, 32), torch.randn(16, 3)), "mse")
        vector = torch.randn(operator.size)
        with torch.profiler.profile(profile_memory=True) as profile:
            operator @ vector
        held = sum(it.self_cpu_memory_usage for it in profile.key_averages())
        assert held <= operator.kept_bytes <= 1.2 * held


def test_dropping_the_operator_frees_its_graphs_at_once():
    model, data, vector = problem()
    hessian = Hessian(model, data, "mse")
    hessian @ vector
    matrix = weakref.ref(hessian._kept.batches[0].matrix)
    del hessian
    assert matrix() is None


def test_every_form_of_vector_and_every_fault_on_kept_graphs():
    model = mlp()
    hessian = Hessian(model, (randn(6, 4), randn(6, 3)), "mse", damping=0.1)
    rows = randn(2, hessian.size)
    expected = hessian.apply(rows)
    assert_close(hessian.flatten(hessian @ hessian.unflatten(rows)), expected)
    assert_close(hessian.flatten(hessian @ list(hessian.unflatten(rows[0]).values())), expected[0])
    assert_close(torch.from_numpy(hessian.to_scipy() @ rows.numpy().T), expected.T)
    assert_close(torch.from_numpy(hessian.to_scipy() @ rows[0].numpy()), expected[0])
    assert (hessian.products, hessian.loss_weight) == (8, 18)
    with pytest.raises(NonFiniteError, match="The vector"):
        hessian.apply(rows * torch.nan)
    for wrong in (rows[:, 1:], rows[None], rows[:0], rows[0, 0]):
        with pytest.raises(DataError):
            hessian.apply(wrong)
    with pytest.raises(ModelError, match="memory_budget"):
        Hessian(model, rows, "sum", memory_budget=-1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_is_followed():
    model, data, vector = problem()
    scripted = torchscript.script(model[2:].eval())
    model = nn.Sequential(*model[:2], scripted)
    hessian = Hessian(model, data, "mse")
    hessian @ vector
    scripted.train()
    assert_close(hessian @ vector, Hessian(model, data, "mse", memory_budget=0) @ vector)
