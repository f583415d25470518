"""Where a DEQ cannot run. How long its solver goes on depends on the values, which no transform or trace follows."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.autograd import forward_ad

from gradserve_layers._errors import InputError
from gradserve_layers._torch_internals import in_func_transform, is_one_of_many
from gradserve_layers._traced import running_tracer


class Unsupported(InputError, NotImplementedError):
    """As torch's own refusals of these are, it is a `RuntimeError` too."""


def refuse_transforms(leaves: Sequence[object], layer: nn.Module) -> None:
    if in_func_transform():
        raise Unsupported(
            "A DEQ cannot run under torch.func's transforms or vmap.",
            "Use torch.autograd.grad or torch.autograd.functional. In place of vmap, put the samples on axis 0.",
            layer=layer,
        )
    if tracer := running_tracer(*leaves):
        raise Unsupported(
            f"A DEQ cannot be recorded by {tracer}, which would repeat this input's solver steps for every input.",
            "Trace or compile its cell alone. torch.compile leaves the layer out by itself.",
            layer=layer,
        )


def refuse_tangents(outputs: Sequence[Tensor], layer: nn.Module) -> None:
    if any(forward_ad.unpack_dual(output).tangent is not None for output in outputs):
        raise no_forward_mode(layer)


def no_forward_mode(layer: nn.Module | None) -> Unsupported:
    """It would differentiate the solver's steps, and nothing checks that those tangents converge."""
    return Unsupported(
        "A DEQ has no forward-mode derivative.",
        "Use torch.autograd.functional.jvp, which gets the same product from two backward passes.",
        layer=layer,
    )


def refuse_several_gradients(g: Tensor, layer: nn.Module | None) -> None:
    if is_one_of_many(g):
        raise Unsupported(
            "A DEQ's backward pass cannot run under vmap, for several gradients at once.",
            "Leave out `vectorize=True` or `is_grads_batched=True`.",
            layer=layer,
        )
