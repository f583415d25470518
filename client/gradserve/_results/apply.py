"""Writes a result into the caller's model."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradserve.errors import RequestError
from gradserve_common.wire.loss_parameters import parameters_of
from gradserve_common.wire.torch_internals import buffer_table
from gradserve_common.wire.wrapper_names import unwrapped

ANOTHER_MODEL = "Apply it to the model that the job was given."


def apply(
    tensors: Mapping[str, Any], model: nn.Module, of_loss: Collection[str], loss: object, *, accumulate: bool
) -> None:
    """All is checked before anything is written. `of_loss` names the gradients that are not the model's."""
    if not isinstance(model, nn.Module):
        raise RequestError(f"apply: expected an nn.Module, not a {type(model).__name__}.")
    if not (tensors.get("grad") or tensors.get("buffers") or tensors.keys() >= {"output", "buffers"}):
        raise RequestError(
            f"apply: this result has no grad and no buffers; its tensors are: {', '.join(tensors) or 'none'}. "
            "Apply a gradient by the parameters, or a forward job in train mode."
        )
    parameters: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    given = tensors.get("grad", {})
    gradients = _fitted(
        {name: tensor for name, tensor in given.items() if name not in of_loss}, parameters, "parameter"
    )
    if loss is not None:
        held = {**parameters_of(loss, "loss", model), **parameters_of(loss, "objective", model)}
        gradients |= _fitted({name: given[name] for name in of_loss}, held, "parameter")
        parameters |= held
    elif of_loss:
        advice = "To train it, call apply(model, loss=…); if it is not to be trained, turn its requires_grad off."
        warnings.warn(f"The gradient of the loss's own {min(of_loss)} was not applied. {advice}", stacklevel=3)
    buffers = _fitted(tensors.get("buffers", {}), _buffer_slots(model), "buffer")
    with torch.inference_mode(False), torch.no_grad():
        copies = {name: torch.empty_like(parameters[name]).copy_(gradient) for name, gradient in gradients.items()}
        for name, gradient in copies.items() if accumulate else ():
            if (earlier := parameters[name].grad) is not None:
                gradient.add_(earlier)
    for name, gradient in copies.items():
        parameters[name].grad = gradient
    write_buffers(model, buffers, next((tensor.device for tensor in parameters.values()), torch.device("cpu")))


def write_buffers(model: nn.Module, buffers: Mapping[str, Tensor], device: torch.device) -> None:
    """In place where the shape allows. `device` is for a buffer that the model does not hold yet."""
    slots = _buffer_slots(model)
    for name, new in buffers.items():
        old = slots.get(name)
        if old is None or old.shape != new.shape:
            path, _, attribute = name.rpartition(".")
            placed = new.to(device, copy=True) if old is None else new.to(old, copy=True)
            buffer_table(model.get_submodule(path))[attribute] = placed
        # Compared in the job's dtype, so that a job in a narrower one does not round the constants.
        elif not torch.equal(old.detach().to_dense().to(new), new):
            with torch.no_grad():
                old.copy_(new if old.layout is torch.strided else new.to_sparse(layout=old.layout))


def _buffer_slots(model: nn.Module) -> dict[str, Tensor | None]:
    """Unlike `named_buffers`, with those that are None until a forward pass fills them."""
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, module in model.named_modules(remove_duplicate=False)
        for name, buffer in buffer_table(module).items()
    }


def _fitted(values: Mapping[str, Tensor], own: Mapping[str, Tensor | None], what: str) -> dict[str, Tensor]:
    """The values, under the model's own names for them."""
    fitted, written = {}, dict[int, str]()
    for (name, value), own_name in zip(values.items(), _own_names(values, own, what), strict=True):
        fitted[own_name] = value
        if (target := own[own_name]) is None:
            continue
        if nn.parameter.is_lazy(target) or target.is_meta:
            raise RequestError(f"apply: the {what} {own_name} has no values yet. Load the model's weights first.")
        if value.shape != target.shape or value.is_complex() != target.is_complex():
            is_stacked = what == "parameter" and value.ndim and value.shape[1:] == target.shape
            advice = "A per_sample gradient does not fit .grad: reduce it over axis 0 yourself."
            raise RequestError(
                f"apply: the result's {name} is {_shown(value)}, but the model's {what} is {_shown(target)}. "
                + (advice if is_stacked else ANOTHER_MODEL)
            )
        if written.setdefault(id(target), name) != name:
            raise RequestError(
                f"apply: {written[id(target)]} and {name} are tied in this model, but were not in the job's. "
                + ANOTHER_MODEL
            )
    return fitted


def _own_names(names: Collection[str], own: Collection[str], what: str) -> list[str]:
    if all(name in own for name in names):
        return list(names)
    by_bare_name: dict[str, list[str]] = {}
    for name in own:
        by_bare_name.setdefault(unwrapped(name), []).append(name)
    if strange := [name for name in names if len(by_bare_name.get(unwrapped(name), ())) != 1]:
        raise RequestError(
            f"apply: {len(strange)} of the result's {len(names)} {what}s, such as {strange[0]}, "
            f"are not in this model. {ANOTHER_MODEL}"
        )
    return [by_bare_name[unwrapped(name)][0] for name in names]


def _shown(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
