"""Choosing parameters, and reading vectors that are shaped like them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from gradserve_common.wire.wrapper_names import PRIVATE_WRAPPERS, unwrapped
from gradserve_curvature._errors import DataError, ModelError, listed
from gradserve_curvature._tensors.names import NameIndex
from gradserve_curvature._tensors.trees import Tree, describe


def select(model: nn.Module, patterns: str | Sequence[str] | None, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By their names in `named_parameters()`. A pattern may match a frozen parameter, or any name of a tied one.

    Those that the loss has `held` come last. Only a pattern that begins as they do, such as `loss.*`, matches them.
    """
    if patterns is None:
        chosen: dict[str, Tensor] = {name: param for name, param in model.named_parameters() if param.requires_grad}
        chosen |= held
    else:
        every_name = dict(model.named_parameters(remove_duplicate=False))
        wanted: set[int] = set()
        by_any_name = _with_plain_names(every_name)
        of_model, of_loss = NameIndex(by_any_name), NameIndex(held)
        for pattern in [patterns] if isinstance(patterns, str) else dict.fromkeys(patterns):
            matches = {id(by_any_name[name]) for name in of_model.matching(pattern)}
            if pattern.startswith(("loss.", "objective.")):
                matches |= {id(held[name]) for name in of_loss.matching(pattern)}
            if not matches:
                raise ModelError(
                    f"The pattern {pattern!r} in params matches no parameter. The model has {listed(every_name)}.",
                    "A pattern matches a whole name: write 'fc.*' for the parameters of the layer fc.",
                    pattern=pattern,
                )
            wanted |= matches
        chosen = {name: param for name, param in (*model.named_parameters(), *held.items()) if id(param) in wanted}
    if not chosen:
        raise ModelError("No parameter requires a gradient.", "Name some with params, or use wrt='input'.")
    if discrete := [name for name, param in chosen.items() if not (param.is_floating_point() or param.is_complex())]:
        raise ModelError(f"Integer parameters have no derivative: {listed(discrete)}.", "Leave them out of params.")
    return chosen


def parameter_groups(
    model: nn.Module, parameters: Mapping[str, Tensor], groups: Literal["layer"] | Sequence[str]
) -> dict[str, list[str]]:
    """The names of the chosen parameters in each group.

    Args:
        model: Whose parameters they are.
        parameters: The chosen ones, by name.
        groups: "layer", for each module that owns some, under its name in `named_modules()`. Or patterns, each of
            which is a group, and matches the names of parameters or of the modules that hold them.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
        >>> parameter_groups(model, dict(model.named_parameters()), "layer")
        {'0': ['0.weight', '0.bias'], '1': ['1.weight', '1.bias']}
    """
    names, places = list(parameters), {id(parameter): place for place, parameter in enumerate(parameters.values())}

    def chosen_among(members: Iterable[Tensor]) -> list[str]:
        return [names[place] for place in sorted({places[id(member)] for member in members if id(member) in places})]

    if groups == "layer":
        layers = {name: chosen_among(module.parameters(recurse=False)) for name, module in model.named_modules()}
        return {name: members for name, members in layers.items() if members}
    by_any_name = _with_plain_names(dict(model.named_parameters(remove_duplicate=False)))
    index, found = NameIndex(by_any_name), {}
    for pattern in [groups] if isinstance(groups, str) else groups:
        matches = index.matching(pattern) or index.matching(f"{pattern}.*")
        found[pattern] = chosen_among(by_any_name[name] for name in matches)
        if not found[pattern]:
            raise ModelError(
                f"The pattern {pattern!r} in groups matches none of the chosen parameters: {listed(parameters)}.",
                "Give 'layer', or patterns such as 'blocks.0.*' and '*.bias'.",
                pattern=pattern,
            )
    return found


def _with_plain_names(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each is there too under the name that it had before torch.compile or another wrapper."""
    return {unwrapped(name, PRIVATE_WRAPPERS): value for name, value in parameters.items()} | dict(parameters)


def split_vector(
    vector: Tree, parameters: Mapping[str, Tensor], dtype: torch.dtype | None = None
) -> tuple[list[Tensor], int | None]:
    """A mapping, a list in order or a flat tensor, as one tensor for each parameter; and how many are stacked."""
    if isinstance(vector, Tensor):
        vector = split_flat(vector, parameters)
    if isinstance(vector, tuple | list):
        if len(vector) != len(parameters):
            raise DataError(
                f"The vector lists {len(vector)} tensors for {len(parameters)} parameters: {listed(parameters)}.",
                "List one tensor for each parameter, in that order. Stack several vectors on a new first axis.",
            )
        vector = dict(zip(parameters, vector, strict=True))
    if not isinstance(vector, Mapping):
        raise DataError(f"The vector is {describe(vector)}.", "Give a mapping by name, a list or one flat tensor.")
    _check_names(vector, parameters)
    parts = [_placed(name, vector[name], parameter, dtype) for name, parameter in parameters.items()]
    first = next(iter(parameters.values()))
    stack = parts[0].shape[:1] if parts[0].ndim == first.ndim + 1 and parts[0].shape[1:] == first.shape else ()
    for part, (name, parameter) in zip(parts, parameters.items(), strict=True):
        expected = (*stack, *parameter.shape)
        if part.shape != expected:
            raise DataError(
                f"The vector's {name!r} has shape {tuple(part.shape)}, but {expected} was expected.",
                "Shape each entry like its parameter. Several vectors add the same first axis to every entry.",
                key=name,
                expected=list(expected),
                found=list(part.shape),
            )
    return parts, stack[0] if stack else None


def split_flat(flat: Tensor, parameters: Mapping[str, Tensor], *, any_axes: bool = False) -> list[Tensor]:
    sizes = [parameter.numel() for parameter in parameters.values()]
    total = sum(sizes)
    if flat.shape[-1:] != (total,) or (flat.ndim > 2 and not any_axes):
        raise DataError(
            f"A flat vector must have shape ({total},), or (k, {total}) for k vectors, but it has {tuple(flat.shape)}.",
            f"Join these parameters, flattened and in order: {listed(parameters)}.",
            expected=[total],
            found=list(flat.shape),
        )
    pieces = zip(flat.split(sizes, -1), parameters.values(), strict=True)
    return [piece.reshape((*flat.shape[:-1], *parameter.shape)) for piece, parameter in pieces]


def _check_names(vector: Mapping[str, Tree], parameters: Mapping[str, Tensor]) -> None:
    missing = [name for name in parameters if name not in vector]
    unexpected = [str(name) for name in vector if name not in parameters]
    if missing or unexpected:
        faults = [f"lacks {listed(missing)}"] if missing else []
        faults += [f"has {listed(unexpected)}, which the chosen parameters do not"] if unexpected else []
        raise DataError(
            f"The vector {' and '.join(faults)}.",
            f"Key it by exactly these names: {listed(parameters)}.",
            missing=missing[:100],
            unexpected=unexpected[:100],
        )


def _placed(name: str, part: Tree, parameter: Tensor, dtype: torch.dtype | None) -> Tensor:
    if isinstance(part, int | float):
        part = torch.tensor(part, dtype=torch.float64)
    if isinstance(part, Tensor) and part.is_complex() and not parameter.is_complex() and not part.imag.any():
        part = part.real  # a flat vector is complex throughout if any parameter is
    if not isinstance(part, Tensor) or (part.is_complex() and not parameter.is_complex()):
        raise DataError(f"The vector's {name!r} is {describe(part)}.", "Give a tensor like the parameter.", key=name)
    return part.detach().to_dense().to(parameter.device, dtype or parameter.dtype)
