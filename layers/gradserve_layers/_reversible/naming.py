"""Every error that leaves a layer says which layer, and which block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from gradserve_layers._errors import InputError, LayerError
from gradserve_layers._torch_internals import in_func_transform


def is_transformed() -> bool:
    """Under torch.func, or while a graph is being captured."""
    return torch.compiler.is_exporting() or in_func_transform() or bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


@contextmanager
def naming(layer: nn.Module) -> Iterator[None]:
    try:
        yield
    except LayerError as error:
        if error.layer is layer and (name := type(layer).__name__) not in error.message:
            error.message = f"{name}: {error.message}"
            error.args = (error.message,)
        raise
    except Exception as error:
        if (name := type(layer).__name__) not in " ".join([str(error), *getattr(error, "__notes__", ())]):
            locate(error, f"This happened in {name}.", in_message=True)
        raise


def unscriptable(layer: nn.Module) -> InputError:
    message = f"torch.jit.script cannot compile {type(layer).__name__}, which takes any extra arguments."
    return InputError(message, "Use torch.export or torch.jit.trace.", layer=layer)


def locate(error: Exception, place: str, in_message: bool) -> None:
    """Add to an error of torch's or of the user's. It keeps its class, which callers may be waiting for."""
    if isinstance(error, LayerError):
        return
    if in_message and len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0]}\n{place}",)
    else:
        error.add_note(place)
