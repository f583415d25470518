"""A NaN or an infinity is an error, which says where it arose."""

import cmath
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from gradserve_curvature._errors import NonFiniteError, listed
from gradserve_curvature._sums import read_together
from gradserve_curvature._trees import Tree, leaves


def have_a_finite_sum(tensors: Iterable[Tensor | None]) -> bool:
    """A sum may also overflow, so False is only a reason to look closer."""
    return cmath.isfinite(sum(read_together([tensor.sum() for tensor in tensors if tensor is not None])))


def check_finite(what: str, names: Iterable[str], tensors: Sequence[Tensor | None], batch: int | None = None) -> None:
    if have_a_finite_sum(tensors):
        return
    faulty = {name: it for name, it in zip(names, tensors, strict=True) if it is not None and not is_finite(it)}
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
    """Find the first NaN: in the batch, in the weights, or, by running the batch again, in a layer's output."""
    for path, tensor in leaves(sent):
        if not is_finite(tensor):
            message = f"{problem}: the batch's {f'entry {path!r}' if path else 'input'} holds NaN or infinity."
            return NonFiniteError(message, "Clean or drop those samples.", batch=index, key=path)
    for name, parameter in model.named_parameters():
        if not is_finite(parameter):
            message = f"{problem}: the parameter {name!r} holds NaN or infinity."
            return NonFiniteError(message, "Use weights from before training diverged.", batch=index, parameter=name)
    layers: list[str] = []

    def watch(name: str, _module: nn.Module, _args: Tree, output: Tree) -> None:
        if not layers and not all(is_finite(tensor) for _, tensor in leaves(output)):
            layers.append(name)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        rerun()
    hint = "Look there for log, sqrt or a division at 0, and for overflow, which a wider dtype may cure."
    if not layers:
        return NonFiniteError(
            f"{problem}, though the model's output is finite: it arises in the loss.", hint, batch=index
        )
    layer = f"{layers[0] or 'the model'} ({type(model.get_submodule(layers[0])).__name__})"
    return NonFiniteError(
        f"{problem}: the first output with NaN or infinity is that of {layer}.", hint, batch=index, layer=layers[0]
    )


def is_finite(tensor: Tensor) -> bool:
    return bool(tensor.detach().to_dense().isfinite().all())
