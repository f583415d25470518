"""Makes a model a smooth float64 function of its parameters, as far as it is meant to be one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm

from gradserve_layers import DEQ, Reversible
from gradserve_worker.sandbox.faults.dispatch import EachOperator
from gradserve_worker.sandbox.torch_internals import SpectralNormParametrization, forward_pre_hooks, schema_of

WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64) | {
    torch.complex64: torch.complex128
}
SOLVER_TOL, SOLVER_STEPS = 1e-13, 500


@contextmanager
def in_float64() -> Iterator[None]:
    """Even what the code casts to a narrower type, going forward or back."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with EachOperator(_call_widened):
            yield
    finally:
        torch.set_default_dtype(default)


def _call_widened(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if operator is torch.ops.aten.lift_fresh.default:  # what torch.tensor and torch.from_numpy end with
        return _widened(args[0])
    if getattr(operator, "is_view", True) or schema_of(operator).is_mutable:
        return operator(*args, **kwargs)
    return operator(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


def _widened(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.to(WIDER[argument.dtype]) if argument.dtype in WIDER else argument
    return WIDER.get(argument, argument) if isinstance(argument, torch.dtype) else argument


def settle(model: nn.Module) -> None:
    """Takes out the approximations that layers make by design, which finite differences would see as faults."""
    for module in model.modules():
        if isinstance(module, DEQ):
            module.tol = module.backward_tol = SOLVER_TOL
            module.max_iter = module.backward_max_iter = max(module.max_iter, SOLVER_STEPS)
            module.on_unconverged, module.phantom_steps = "warn", None
        elif isinstance(module, Reversible):
            module.exact = False
        elif isinstance(module, SpectralNormParametrization):  # its singular vectors count as converged
            module.eval()
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):  # the first call has shortened the rows that are used
            module.max_norm = None
        for hook in forward_pre_hooks(module).values():
            if isinstance(hook, SpectralNorm):
                hook.n_power_iterations = 0
