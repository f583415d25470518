"""Blocks that are invertible whatever their two functions are."""

from typing import Any, NoReturn

from torch import nn

from gradserve_layers._errors import InputError
from gradserve_layers._reversible.fixed_point import ExactStep, Grid
from gradserve_layers._reversible.half_steps import AdditiveStep, AffineStep
from gradserve_layers._reversible.naming import unscriptable
from gradserve_layers._reversible.steps import Call, Join, Split, Step, run, starting_state


class Coupling(nn.Module):
    """Splits its input in two along `dim`; of an odd size, the first half is the larger.

    Of several tensors it changes the first, and the others pass by.
    """

    def __init__(self, f: nn.Module, g: nn.Module, dim: int = 1) -> None:
        super().__init__()
        for name, function in (("f", f), ("g", g)):
            if not isinstance(function, nn.Module):
                raise InputError(
                    f"`{name}` of {type(self).__name__} is a {type(function).__name__}, not a module.",
                    "Wrap it in an nn.Module, so that its parameters and buffers are known.",
                )
        self.f, self.g, self.dim = f, g, dim

    def forward(self, x: Any, /, *args: Any, logdet: bool = False, **kwargs: Any) -> Any:
        """y, or with `logdet=True` also log|det ∂y/∂x| for each sample. Extra arguments reach `f` and `g`."""
        return self._run(x, args, kwargs, inverse=False, logdet=logdet)

    def inverse(self, y: Any, /, *args: Any, logdet: bool = False, **kwargs: Any) -> Any:
        """x, or with `logdet=True` also log|det ∂x/∂y| for each sample."""
        return self._run(y, args, kwargs, inverse=True, logdet=logdet)

    def __prepare_scriptable__(self) -> NoReturn:
        raise unscriptable(self)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

    def _run(self, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, inverse: bool, logdet: bool) -> Any:
        start = starting_state(self, x)
        call = Call(self, start, args, kwargs, inverse=inverse, logdet=logdet)
        steps = [Split(call, "", None, self.dim), *half_steps(self, call, ""), Join(call, "", None, self.dim)]
        end, volume = run(steps, start, call)
        return (end.nested(), volume) if logdet else end.nested()


class AdditiveCoupling(Coupling):
    """y1 = x1 + f(x2), y2 = x2 + g(y1), where x1 and x2 are the halves of x along `dim`.

    Args:
        f: From the second half to the shape of the first.
        g: From the first half to the shape of the second.
        dim: The axis to halve. Of an odd size, the first half is the larger.

    Examples:
        >>> block = AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2))
        >>> x = torch.randn(5, 4)
        >>> torch.allclose(block.inverse(block(x)), x, atol=1e-5)
        True
    """


class AffineCoupling(Coupling):
    """y1 = x1·exp(s) + t with (s, t) = f(x2), then y2 = x2·exp(s) + t with (s, t) = g(y1).

    Args:
        f: From the second half to `(log_scale, shift)` for the first.
        g: From the first half to `(log_scale, shift)` for the second.
        dim: The axis to halve. Of an odd size, the first half is the larger.

    Examples:
        >>> class ScaleAndShift(nn.Linear):
        ...     def forward(self, x):
        ...         return super().forward(x).chunk(2, 1)
        >>> block = AffineCoupling(ScaleAndShift(2, 4), ScaleAndShift(2, 4))
        >>> y, logdet = block(torch.randn(5, 4), logdet=True)
        >>> logdet.shape
        torch.Size([5])
    """


def half_steps(coupling: Coupling, call: Call, name: str, grid: Grid | None = None) -> list[Step]:
    order = [(coupling.g, 1), (coupling.f, 0)] if call.inverse else [(coupling.f, 0), (coupling.g, 1)]
    if isinstance(coupling, AffineCoupling):
        return [AffineStep(call, name, module, target, coupling.dim) for module, target in order]
    if grid is not None:
        return [ExactStep(call, name, module, target, grid) for module, target in order]
    return [AdditiveStep(call, name, module, target) for module, target in order]
