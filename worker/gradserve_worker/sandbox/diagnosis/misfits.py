"""Which of a library layer's rules its input has broken. Each is tried on the tensors, so a hint is never a guess."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradserve_common.wire.torch_internals import AnyRunningNorm
from gradserve_curvature.hosting import dtype_name
from gradserve_worker.sandbox.diagnosis.failed_layer import FailedLayer, described
from gradserve_worker.sandbox.torch_internals import forward_pre_hooks

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
MaskShapes = dict[str, list[tuple[int, ...]]]
NORM_AXES = {
    nn.BatchNorm1d: (2, 3),
    nn.BatchNorm2d: (4,),
    nn.BatchNorm3d: (5,),
    nn.InstanceNorm1d: (2, 3),
    nn.InstanceNorm2d: (3, 4),
    nn.InstanceNorm3d: (4, 5),
}
CHANGE_THE_AXES = "Reshape its input, or use the layer of that kind that has the right number of dimensions."


class Misfit(NamedTuple):
    fact: str  # of which the layer is the subject
    cure: str


def misfit_of(layer: FailedLayer) -> Misfit | None:
    """In a shape, or in the range of an index."""
    if layer.in_users_code or forward_pre_hooks(layer.module) or not layer.arguments:  # they may change the input
        return None
    return next(_misfits(layer.module, layer.arguments), None)


def dtype_misfit_of(layer: FailedLayer) -> Misfit | None:
    """Norms are left out, since they take some mixed dtypes."""
    module, given = layer.module, next(iter(layer.arguments.values()), None)
    is_strict = isinstance(module, nn.Linear | Convolution | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)
    if layer.in_users_code or not (is_strict and _runs_torchs_forward(module)) or not isinstance(given, Tensor):
        return None
    weight = next(module.parameters(), given)
    if given.dtype == weight.dtype:
        return None
    return Misfit(
        f"has {dtype_name(weight.dtype)} weights, and was given {dtype_name(given.dtype)}",
        f"Convert its input with .to({weight.dtype}). A job converts a batch's floats, but neither its integers nor "
        "what the model makes or casts itself.",
    )


def _misfits(module: nn.Module, arguments: dict[str, Any]) -> Iterator[Misfit]:
    given = next(iter(arguments.values()))
    if not _runs_torchs_forward(module):
        yield from _of_positions(module, arguments)
    elif isinstance(given, Tensor) and not given.is_nested:
        yield from _of_input(module, given, arguments)
    elif type(given) is tuple and _takes_a_tensor(module):
        yield Misfit(
            f"takes one tensor, and was given a tuple of {len(given)}",
            "Recurrent layers and attention return a tuple, with their output first. Pass on only that, which needs a "
            "forward of your own in place of a Sequential.",
        )


def _runs_torchs_forward(module: nn.Module) -> bool:
    """A subclass may have other rules, as a LayerNorm over channels has."""
    return str(getattr(module.forward, "__module__", "")).startswith("torch.nn.")


def _takes_a_tensor(module: nn.Module) -> bool:
    return getattr(module.forward, "__annotations__", {}).get("input") in (Tensor, "Tensor")


def _of_input(module: nn.Module, given: Tensor, arguments: dict[str, Any]) -> Iterator[Misfit]:
    if isinstance(module, nn.Linear):
        yield from _of_linear(module, given)
    elif isinstance(module, Convolution):
        yield from _of_convolution(module, given)
    elif isinstance(module, AnyRunningNorm):
        yield from _of_running_norm(module, given)
    elif isinstance(module, nn.GroupNorm) and module.affine and given.ndim > 1:
        yield from _of_channels(given, 1, module.num_channels, "num_channels")
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        yield from _of_layer_norm(tuple(module.normalized_shape), given)
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        yield from _of_embedding(module.num_embeddings, given)
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        yield from _of_features(given, module.input_size, "input_size")
    elif isinstance(module, nn.MultiheadAttention):
        yield from _of_attention(module, arguments)
    elif isinstance(module, nn.CrossEntropyLoss | nn.NLLLoss):
        yield from _of_labels(module.ignore_index, given, arguments.get("target"))


def _of_features(given: Tensor, expected: int, option: str, what: str = "its input") -> Iterator[Misfit]:
    if given.ndim and given.shape[-1] != expected:
        yield Misfit(
            f"takes {expected} features on the last axis of {what}, and was given {given.shape[-1]}",
            f"Build it with {option}={given.shape[-1]}, or change what comes before it to give {expected}.",
        )


def _of_linear(module: nn.Linear, given: Tensor) -> Iterator[Misfit]:
    for misfit in _of_features(given, module.in_features, "in_features"):
        if given.ndim > 2 and math.prod(given.shape[1:]) == module.in_features:
            yield misfit._replace(cure=f"Put nn.Flatten() before it: each sample has {module.in_features} numbers.")
        yield misfit


def _of_channels(given: Tensor, axis: int, expected: int, option: str) -> Iterator[Misfit]:
    if given.shape[axis] == expected:
        return
    cure = f"Build it with {option}={given.shape[axis]}, or change what comes before it to give {expected}."
    if given.shape[-1] == expected:
        cure = f"If the channels are on the last axis, move them with .movedim(-1, {axis}). Otherwise b{cure[1:]}"
    yield Misfit(f"takes {expected} channels on axis {axis}, and was given {given.shape[axis]}", cure)


def _of_axes(given: Tensor, allowed: tuple[int, ...]) -> Iterator[Misfit]:
    if given.ndim not in allowed:
        yield Misfit(f"takes {' or '.join(map(str, allowed))} axes, and was given {given.ndim}", CHANGE_THE_AXES)


def _of_convolution(module: Convolution, given: Tensor) -> Iterator[Misfit]:
    space = len(module.kernel_size)
    yield from _of_axes(given, (space + 1, space + 2))
    for misfit in _of_channels(given, given.ndim - space - 1, module.in_channels, "in_channels"):
        if given.ndim == space + 1:
            cure = f"It reads {given.ndim} axes as one sample. If they are a batch, add channels with .unsqueeze(1)."
            yield misfit._replace(cure=f"{cure} {misfit.cure}")
        yield misfit
    if module.transposed or module.padding == "same":
        return
    padding = (0,) * space if isinstance(module.padding, str) else module.padding
    reach = tuple(step * (size - 1) + 1 for size, step in zip(module.kernel_size, module.dilation, strict=True))
    padded = tuple(size + 2 * pad for size, pad in zip(given.shape[-space:], padding, strict=True))
    if any(size < least for size, least in zip(padded, reach, strict=True)):
        yield Misfit(
            f"has a kernel that spans {reach}, and its input is only {padded} with padding",
            "Send larger inputs, shrink them less before this layer, or give it padding or a smaller kernel.",
        )


def _of_running_norm(module: Any, given: Tensor) -> Iterator[Misfit]:
    allowed = next((axes for kind, axes in NORM_AXES.items() if isinstance(module, kind)), None)
    if allowed is None:
        return
    yield from _of_axes(given, allowed)
    is_batch_norm = isinstance(module, BatchNorm)
    if module.affine or module.track_running_stats:
        axis = 1 if is_batch_norm or given.ndim == allowed[-1] else 0
        yield from _of_channels(given, axis, module.num_features, "num_features")
    if is_batch_norm and module.training and given.numel() == given.shape[1]:
        cure = ', or use its running statistics with mode="eval"' if module.track_running_stats else ""
        yield Misfit(
            "is in train mode, and cannot take the variance of a batch of one sample",
            f"Send at least two samples in each batch, the last one too{cure}.",
        )


def _of_layer_norm(expected: tuple[int, ...], given: Tensor) -> Iterator[Misfit]:
    if (found := tuple(given.shape[-len(expected) :])) != expected:
        yield Misfit(
            f"takes a shape that ends in {expected}, and was given one that ends in {found}",
            f"Build it with normalized_shape={found}, or change what comes before it to end in {expected}.",
        )


def _range_of(indices: Tensor) -> tuple[int, int]:
    return (int(indices.min()), int(indices.max())) if indices.numel() else (0, 0)


def _of_embedding(rows: int, given: Tensor) -> Iterator[Misfit]:
    if given.dtype not in (torch.int32, torch.int64):
        yield Misfit(
            f"takes indices in int64 or int32, and was given {described(given)}",
            "Send the indices as int64, or convert them with .long() before this layer.",
        )
    least, most = _range_of(given)
    if least < 0 or most >= rows:
        yield Misfit(
            f"has rows 0 to {rows - 1}, and was given indices from {least} to {most}",
            f"If they are tokens, use the model's own tokenizer. If they are positions, cut each sequence to {rows}. "
            "Otherwise keep them in that range, or give the layer more rows.",
        )


def _of_attention(module: nn.MultiheadAttention, arguments: dict[str, Any]) -> Iterator[Misfit]:
    query, key, value = (arguments.get(name) for name in ("query", "key", "value"))
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        return
    yield from _of_features(query, module.embed_dim, "embed_dim", "its query")
    yield from _of_features(key, module.kdim, "kdim", "its key")
    yield from _of_features(value, module.vdim, "vdim", "its value")
    if query.ndim == key.ndim == 2:
        shapes: MaskShapes = {"attn_mask": [(len(query), len(key)), (module.num_heads, len(query), len(key))]}
        shapes["key_padding_mask"] = [(len(key),)]
        yield from _of_masks(shapes, arguments, "It reads 2 axes as one sequence. Change the mask, or add an axis.")
    if not query.ndim == key.ndim == 3:
        return
    along = int(module.batch_first)
    samples, queries, keys = query.shape[1 - along], query.shape[along], key.shape[along]
    order = f"With batch_first={module.batch_first}, it reads axis {1 - along} as the samples."
    if key.shape[1 - along] != samples:
        fact = f"was given {samples} samples in its query, and {key.shape[1 - along]} in its key"
        yield Misfit(fact, f"{order} Change batch_first, or the tensors' axes.")
    masks: MaskShapes = {
        "attn_mask": [(queries, keys), (samples * module.num_heads, queries, keys)],
        "key_padding_mask": [(samples, keys)],
    }
    yield from _of_masks(masks, arguments, f"{order} Change the mask, or batch_first.")


def _of_masks(masks: MaskShapes, arguments: dict[str, Any], cure: str) -> Iterator[Misfit]:
    for name, shapes in masks.items():
        if isinstance(mask := arguments.get(name), Tensor) and tuple(mask.shape) not in shapes:
            fact = f"takes {name} in the shape {' or '.join(map(str, shapes))}, and was given {tuple(mask.shape)}"
            yield Misfit(fact, cure)


def _of_labels(ignored: int, scores: Tensor, labels: object) -> Iterator[Misfit]:
    if not isinstance(labels, Tensor) or labels.dtype != torch.int64 or scores.ndim < 2:
        return
    if labels.shape != (expected := (scores.shape[0], *scores.shape[2:])):
        yield Misfit(
            f"takes labels of shape {expected} for these scores, and was given {tuple(labels.shape)}",
            "Give one label for each row of scores, whose classes must be on axis 1.",
        )
    least, most = _range_of(labels[labels != ignored])
    if least < 0 or most >= scores.shape[1]:
        yield Misfit(
            f"has scores for classes 0 to {scores.shape[1] - 1}, and was given labels from {least} to {most}",
            f"Number the classes from 0, or give the model more outputs. The label {ignored} is ignored.",
        )


def _of_positions(module: nn.Module, arguments: dict[str, Any]) -> Iterator[Misfit]:
    """BERT and its kin fail on a long sequence before they reach their table of positions."""
    table, tokens = dict(module.named_children()).get("position_embeddings"), arguments.get("input_ids")
    if isinstance(table, nn.Embedding) and isinstance(tokens, Tensor) and tokens.shape[-1] > table.num_embeddings:
        yield Misfit(
            f"has {table.num_embeddings} positions, and was given sequences of {tokens.shape[-1]} tokens",
            "Shorten them, as the tokenizer does with truncation=True and a max_length.",
        )
