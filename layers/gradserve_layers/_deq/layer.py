"""The layer as its users see it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from gradserve_layers._deq.call import Call, Recorded
from gradserve_layers._deq.cell import SteadyCell
from gradserve_layers._deq.options import CallOptions, SolverName, default_budget, is_count, options_of
from gradserve_layers._deq.precision import autocast_eps, is_half, widened, without_autocast
from gradserve_layers._deq.refusals import refuse_transforms
from gradserve_layers._deq.report import DEQReport
from gradserve_layers._deq.saved import unpacked_together
from gradserve_layers._deq.spectrum import spectral_radii
from gradserve_layers._errors import InputError
from gradserve_layers._rehearsal import rehearsal
from gradserve_layers._torch_internals import pytree


class DEQ(nn.Module):
    """The fixed point z = cell(z, x), with implicit derivatives of every order.

    Args:
        cell: A module or a function `cell(z, x)`.
        tol: Bounds ‖cell(z, x) - z‖ / ‖cell(z, x)‖ for each sample and scale.
        max_iter: Bounds the solver's evaluations of the cell. By default 200, or 1,000 where "auto" would otherwise
            raise.
        solver: "auto", "fixed_point", "anderson" or "broyden".
        on_unconverged: If a solve misses `tol`, "raise" a `ConvergenceError`, or "warn" and return its best iterate.
        backward_tol: For the adjoint solve. None follows `tol`.
        backward_max_iter: For the adjoint solve. None follows `max_iter`.
        backward_solver: For the adjoint solve. None follows `solver`.
        phantom_steps: Gives approximate gradients: those of so many evaluations at the fixed point.

    Examples:
        >>> deq = DEQ(lambda z, x: 0.5 * z + x)
        >>> z = deq(torch.ones(1, 2))
        >>> z.round(decimals=3)
        tensor([[2., 2.]])
    """

    report: DEQReport = DEQReport()
    phantom_steps: int | None = None
    _latest: Recorded | None = None

    def __init__(
        self,
        cell: Callable[[Any, Any], Any],
        tol: float = 1e-5,
        max_iter: int | None = None,
        solver: SolverName = "auto",
        on_unconverged: Literal["raise", "warn"] = "raise",
        backward_tol: float | None = None,
        backward_max_iter: int | None = None,
        backward_solver: SolverName | None = None,
        phantom_steps: int | None = None,
    ) -> None:
        super().__init__()
        if not callable(cell):
            raise InputError(f"The DEQ's `cell` is {cell!r}, and must be a module that is called as `cell(z, x)`.")
        self.cell = cell
        self.tol, self.solver, self.on_unconverged = tol, solver, on_unconverged
        self.max_iter = default_budget(solver, on_unconverged) if max_iter is None else max_iter
        self.backward_tol, self.backward_max_iter = backward_tol, backward_max_iter
        self.backward_solver, self.phantom_steps = backward_solver, phantom_steps
        options_of(self, {})

    def forward(
        self, x: Any, z0: Any = None, *, states_at: Sequence[int] | None = None, **options: Unpack[CallOptions]
    ) -> Any:
        """The fixed point, shaped like `z0`: a tensor, a tuple or a list. `z0` defaults to zeros like `x`.

        `options` take the place of the layer's own, for this call. With `states_at=[2, 5]` the result is a list: the
        states after 2 and 5 plain evaluations from `z0`, and then the fixed point.
        """
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(self._run)(x, z0, states_at, options)
        return self._run(x, z0, states_at, options)

    def jacobian_penalty(self, probes: int = 2) -> Tensor:
        """Hutchinson's estimate of ‖∂cell/∂z‖²_F / z.numel() at the latest fixed point (Bai et al., 2021).

        Add it to the loss to keep the solves short. Its gradient includes the movement of the fixed point.
        """
        with self._recorded_for("jacobian_penalty", probes=probes) as latest, unpacked_together():
            system, arguments = latest.system, latest.arguments
            system.require_complete()
            z = arguments[system.z]
            products = (system.graph.vjp_at(arguments, list(map(torch.randn_like, z)), system.z) for _ in range(probes))
            total = torch.stack([system.layout.join(product).square().sum() for product in products]).mean()
        return total / max(sum(part.numel() for part in z), 1)

    def spectral_radius(self, steps: int = 40) -> Tensor:
        """For each sample, the largest |eigenvalue| of ∂cell/∂z at the latest fixed point, which is stable below 1.

        It is an estimate from `steps` products, exact if a sample's state has no more entries. It has no gradient.
        """
        with self._recorded_for("spectral_radius", steps=steps) as latest, torch.no_grad(), rehearsal():
            system = latest.system
            with without_autocast(system.layout.device):
                z = system.layout.join(latest.arguments[system.z])
                return spectral_radii(system.transposed, z, steps, latest.ranks)

    def extra_repr(self) -> str:
        phantom = "" if self.phantom_steps is None else f", phantom_steps={self.phantom_steps}"
        return f"tol={self.tol:g}, max_iter={self.max_iter}, solver={self.solver!r}{phantom}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in ("report", "_latest")}

    def _run(self, x: Any, z0: Any, states_at: Sequence[int] | None, given: CallOptions) -> Any:
        refuse_transforms(pytree.tree_leaves((x, z0)), self)
        self.report, self._latest = DEQReport(), None
        options, counts = options_of(self, given), self._counts(states_at)
        z, structure = self._start(x, z0)
        device = z[0].device
        # Autocast's rounding alone would keep the residual above such a tolerance.
        tol = min(options.tol, options.backward_tol)
        widens = 0 < tol < autocast_eps(device) and not any(map(is_half, self.parameters()))
        with without_autocast(device) if widens else nullcontext():
            if widens:
                x, z = pytree.tree_map_only(Tensor, widened, x), list(map(widened, z))
            call = Call(self, SteadyCell(self.cell, structure, device, self), x, options)
            states = call.run(z, counts)
        self._latest = call.recorded
        # Copies, which the caller may change in place: the recording reads the originals, and so may `z0`.
        trees = [pytree.tree_unflatten([part.clone() for part in state], structure) for state in states]
        return trees[-1] if states_at is None else trees

    def _start(self, x: Any, z0: Any) -> tuple[list[Tensor], pytree.TreeSpec]:
        parts, structure = pytree.tree_flatten(x if z0 is None else z0)
        if not parts or not all(isinstance(part, Tensor) and part.is_floating_point() for part in parts):
            found = [str(part.dtype) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
            raise InputError(
                f"The DEQ's state must be floating-point tensors, and `{'x' if z0 is None else 'z0'}` holds {found}.",
                "Pass a `z0` of the state's shape and dtype. Without one, the state starts as zeros like `x`.",
                layer=self,
            )
        return [torch.zeros_like(part) if z0 is None else part.detach().clone() for part in parts], structure

    def _counts(self, states_at: Sequence[int] | None) -> Sequence[int]:
        counts = () if states_at is None else states_at
        if not (isinstance(counts, Sequence) and all(map(is_count, counts)) and list(counts) == sorted(set(counts))):
            message = f"The DEQ's `states_at` is {states_at!r}, and must be rising whole numbers above 0."
            raise InputError(message, "Write, say, states_at=[2, 5].", layer=self)
        return counts

    @contextmanager
    def _recorded_for(self, method: str, **counts: int) -> Iterator[Recorded]:
        for name, count in counts.items():
            if not is_count(count):
                message = f"The DEQ's {method} got {name}={count!r}."
                raise InputError(message, "Give a whole number of at least 1.", layer=self)
        hint = (
            f"Call the layer with gradients on, then `{method}()`, then `backward()`. If the layer runs on a worker, "
            "do so in the forward of a module around it."
        )
        if (latest := self._latest) is None:
            raise InputError(f"The DEQ has no recorded call for {method}() to use.", hint, layer=self)
        report = self.report
        try:
            yield latest
        except RuntimeError as error:
            if report.backward is None:
                raise
            message = f"The DEQ's {method}() needs the graph of the latest call, which a backward pass has freed."
            raise InputError(message, hint, layer=self) from error
        finally:
            self.report, self._latest = report, latest  # a checkpoint may have run the layer again meanwhile
