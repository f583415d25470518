"""What a pass over part of a batch must not do: draw random numbers, or leave a trace in the model."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gradserve_curvature._errors import UnsplittableError
from gradserve_curvature._tensors.randomness import torch_generators
from gradserve_curvature._torch_internals import AnyBatchNorm, AnyDropout


def refuse_known_layers(model: nn.Module) -> None:
    """A trial would find these too, but could not name them."""
    for name, module in model.named_modules():
        if isinstance(module, AnyBatchNorm) and module.training:
            raise UnsplittableError(f"{_title(name, module)} mixes samples in train mode")
        if isinstance(module, AnyBatchNorm) and module.running_mean is None:
            raise UnsplittableError(f"{_title(name, module)} mixes samples, as it keeps no running statistics")
        if isinstance(module, AnyDropout) and module.training and module.p > 0:
            raise UnsplittableError(f"{_title(name, module)} draws random numbers in train mode")


@contextmanager
def no_draws(device: torch.device | None) -> Iterator[None]:
    before = _generators(device)
    yield
    if _generators(device) != before:
        raise UnsplittableError("the model or the loss draws random numbers")


@contextmanager
def no_traces(model: nn.Module) -> Iterator[None]:
    before = _state(model)
    yield
    for (name, key), value in _state(model).items():
        if before.get((name, key)) != value:
            raise UnsplittableError(f"{_title(name, model.get_submodule(name))} changes its {key} as it runs")


def _generators(device: torch.device | None) -> list[object]:
    numpy_random = sys.modules.get("numpy.random")
    numpy_state = numpy_random and pickle.dumps(numpy_random.get_state(legacy=False))
    return [*torch_generators(device), random.getstate(), numpy_state]


def _state(model: nn.Module) -> dict[tuple[str, str], object]:
    state: dict[tuple[str, str], object] = {}
    for name, module in model.named_modules():
        for key, tensor in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)):
            state[name, key] = _fingerprint(tensor)
        for key, value in vars(module).items():
            if isinstance(value, int | float):
                state[name, key] = repr(value)
            elif isinstance(value, torch.Generator):
                state[name, key] = value.get_state().tolist()
            elif isinstance(value, Tensor):  # that it appears, as a statistic of the first batch would
                state[name, key] = "a tensor"
    return state


def _fingerprint(tensor: Tensor) -> object:
    """By value, since a write through `.data` leaves no other mark; and by sums, since a copy may not fit."""
    if nn.parameter.is_lazy(tensor):
        return None
    values = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    norm = torch.linalg.vector_norm(values).item() if values.is_floating_point() else None
    return repr((values.shape, values.sum().item(), norm))  # as text, in which NaN equals NaN


def _title(name: str, module: nn.Module) -> str:
    return f"{f'layer {name}' if name else 'the model'} ({type(module).__name__})"
