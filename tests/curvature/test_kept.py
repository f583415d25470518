"""Kept graphs change how fast a product is, and nothing else."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gradserve_curvature import GGN, DataError, Hessian, ModelError, NonFiniteError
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
