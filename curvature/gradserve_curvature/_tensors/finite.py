"""A NaN or an infinity is an error, which says where it arose."""

import cmath
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from gradserve_curvature._errors import NonFiniteError, listed
from gradserve_curvature._tensors.sums import read_together
from gradserve_curvature._tensors.trees import Tree, leaves

_LOOK_THERE = "Look there for log, sqrt or a division at 0, and for overflow, which a wider dtype may cure."
_MASKED = "If that is a mask, look for a label that it rules out, a row that it empties, or a product of it with 0."


def have_a_finite_sum(tensors: Iterable[Tensor | None]) -> bool:
    """A sum may also overflow, so False is only a reason to look closer."""
    return cmath.isfinite(sum(read_together([tensor.sum() for tensor in tensors if tensor is not None])))


def check_finite(what: str, names: Iterable[str], tensors: Sequence[Tensor | None], batch: int | None = None) -> None:
    if have_a_finite_sum(tensors):
        return
    faulty = {name: part for name, part in zip(names, tensors, strict=True) if part is not None and not is_finite(part)}
    if faulty:
        count = sum(int((~tensor.isfinite()).sum()) for tensor in faulty.values())
        raise NonFiniteError(
            f"{what}{'' if batch is None else f' of batch {batch}'} is NaN or infinite in {count} entries, "
            f"in {listed(faulty)}.",
            "Look for sqrt, log, norm, pow or a division at 0, also in a branch that torch.where discards, "
            "and for overflow, which a wider dtype may cure.",
            names=list(faulty)[:100],
            count=count,
            **({} if batch is None else {"batch": batch}),
        )


def explain_loss(value: float, index: int, sent: Tree, model: nn.Module, rerun: Callable[[], object]) -> NonFiniteError:
    return explain(f"The loss of batch {index} is {value}", index, sent, model, rerun)


def explain(problem: str, index: int, sent: Tree, model: nn.Module, rerun: Callable[[], object]) -> NonFiniteError:
    """Find the first NaN: in the batch, in the weights, or, by running the batch again, in a layer's output.

    A mask is -inf on purpose, so that is blamed only where nothing else is.
    """
    outputs = _faults_of_layers(model, rerun)
    for is_sound, fault in ((is_finite_or_masked, "NaN or infinity"), (is_finite, "-inf")):
        for path, tensor in leaves(sent):
            if not is_sound(tensor):
                message = f"{problem}: the batch's {f'entry {path!r}' if path else 'input'} holds {fault}."
                return NonFiniteError(message, "Clean or drop those samples.", batch=index, key=path)
        for name, parameter in model.named_parameters():
            if not is_sound(parameter):
                message = f"{problem}: the parameter {name!r} holds {fault}."
                hint = (
                    "Check that tensor in the weights that you sent. If it is finite there, it does not fit this dtype."
                )
                return NonFiniteError(message, hint, batch=index, parameter=name)
        if is_sound in outputs:
            name = outputs[is_sound]
            layer = f"{name or 'the model'} ({type(model.get_submodule(name)).__name__})"
            message = f"{problem}: the first output with {fault} is that of {layer}."
            return NonFiniteError(message, _LOOK_THERE if fault != "-inf" else _MASKED, batch=index, layer=name)
    return NonFiniteError(
        f"{problem}, though the model's output is finite: it arises in the loss.", _LOOK_THERE, batch=index
    )


def _faults_of_layers(model: nn.Module, rerun: Callable[[], object]) -> dict[Callable[[Tensor], bool], str]:
    """For each test, the first layer whose output fails it."""
    first: dict[Callable[[Tensor], bool], str] = {}

    def watch(name: str, _module: nn.Module, _args: Tree, output: Tree) -> None:
        for is_sound in (is_finite_or_masked, is_finite):
            if is_sound not in first and not all(is_sound(tensor) for _, tensor in leaves(output)):
                first[is_sound] = name

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        rerun()
    return first


def is_finite(tensor: Tensor) -> bool:
    return bool(tensor.detach().to_dense().isfinite().all())


def is_finite_or_masked(tensor: Tensor) -> bool:
    """-inf is the logarithm of a probability of 0, and an answer."""
    return bool((tensor.detach().to_dense() < math.inf).all()) if tensor.is_floating_point() else is_finite(tensor)
