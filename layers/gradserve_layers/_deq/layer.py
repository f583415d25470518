"""The layer: its options, and the way of one call."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from gradserve_layers._deq.adjoint import solve_adjoint
from gradserve_layers._deq.cell import SteadyCell
from gradserve_layers._deq.implicit import System, fixed_point
from gradserve_layers._deq.layout import Layout
from gradserve_layers._deq.precision import autocast_eps, is_half, widened, without_autocast
from gradserve_layers._deq.recording import Reads, record
from gradserve_layers._deq.report import DEQReport
from gradserve_layers._deq.solvers import SOLVERS
from gradserve_layers._deq.solving import Options, solve
from gradserve_layers._deq.verdict import judge
from gradserve_layers._errors import InputError
from gradserve_layers._torch_internals import pytree

SolverName = Literal["auto", "fixed_point", "anderson", "broyden"]


class DEQ(nn.Module):
    """The fixed point z = cell(z, x), with implicit derivatives of every order.

    `tol` bounds the worst sample's ‖cell(z, x) - z‖ / ‖cell(z, x)‖, and `max_iter` the solver's evaluations of the
    cell. A solve that misses `tol` raises `ConvergenceError`, or with `on_unconverged="warn"` returns its best
    iterate. A backward option that is None follows the forward one.
    """

    report: DEQReport = DEQReport()
    _latest: tuple[System, list[Tensor]] | None = None  # what `jacobian_penalty` differentiates

    def __init__(
        self,
        cell: Callable[[Any, Any], Any],
        tol: float = 1e-5,
        max_iter: int = 200,
        solver: SolverName = "auto",
        on_unconverged: Literal["raise", "warn"] = "raise",
        backward_tol: float | None = None,
        backward_max_iter: int | None = None,
        backward_solver: SolverName | None = None,
    ) -> None:
        super().__init__()
        self.cell = cell
        self.tol, self.max_iter, self.solver = tol, max_iter, solver
        self.backward_tol, self.backward_max_iter = backward_tol, backward_max_iter
        self.backward_solver = backward_solver
        self.on_unconverged = on_unconverged
        self._options()

    def forward(self, x: Any, z0: Any = None) -> Any:
        """The fixed point, shaped like `z0`: a tensor, a tuple or a list. `z0` defaults to zeros like `x`."""
        self.report, self._latest = DEQReport(), None
        z, structure = self._start(x, z0)
        device = z[0].device
        tol = min(options.tol for options in self._options())
        if 0 < tol < autocast_eps(device) and not any(map(is_half, self.parameters())):
            # Autocast's rounding alone would keep the residual above the tolerance.
            with without_autocast(device):
                return self._call(pytree.tree_map_only(Tensor, widened, x), list(map(widened, z)), structure)
        return self._call(x, z, structure)

    def jacobian_penalty(self, probes: int = 2) -> Tensor:
        """Hutchinson's estimate of ‖∂cell/∂z‖²_F / z.numel() at the latest fixed point (Bai et al., 2021).

        Add it to the loss to keep the solves short. Its gradient includes the movement of the fixed point.
        """
        if not isinstance(probes, int) or probes < 1:
            raise InputError(f"`probes` is {probes!r}.", "Give a whole number of at least 1.", layer=self)
        if self._latest is None:
            raise InputError(
                "The DEQ has no recorded call to take a Jacobian penalty of.",
                "Call the layer with gradients on, then `jacobian_penalty()`, then `backward()`. If the layer runs on "
                "a worker, take the penalty in the forward of a module around it.",
                layer=self,
            )
        system, arguments = self._latest
        system.require_complete()
        z = arguments[system.z]
        products = (system.graph.vjp_at(arguments, list(map(torch.randn_like, z)), system.z) for _ in range(probes))
        total = torch.stack([system.layout.join(product).square().sum() for product in products]).mean()
        return total / max(sum(part.numel() for part in z), 1)

    def extra_repr(self) -> str:
        return f"tol={self.tol:g}, max_iter={self.max_iter}, solver={self.solver!r}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in ("report", "_latest")}

    def _call(self, x: Any, z: list[Tensor], structure: pytree.TreeSpec) -> Any:
        device = z[0].device
        cell, reads = SteadyCell(self.cell, structure, device, self), Reads()
        warn, eps = self.on_unconverged == "warn", autocast_eps(device)

        with cell.held():
            with torch.no_grad(), without_autocast(device):
                with reads, cell.finding_modules():
                    first = cell.rehearse(z, x)
                self._refuse_tangents(first)
                forward, backward = (replace(each, mixes_samples=cell.mixes_samples) for each in self._options())
                dtypes = [torch.promote_types(a.dtype, b.dtype) for a, b in zip(z, first, strict=True)]
                eps = max(eps, *(torch.finfo(dtype).eps for dtype in dtypes))
                layout = Layout([part.to(dtype) for part, dtype in zip(z, dtypes, strict=True)])
                solution = solve(
                    lambda z: layout.join(cell.rehearse(layout.split(z), x)),
                    layout.join(z),
                    layout.join(first),
                    forward,
                )
                self.report = DEQReport(forward=solution.report)
                judge(solution, forward, "forward", warn=warn, eps=eps, layer=self)
                point: Sequence[Tensor] = [part.detach() for part in layout.split(solution.z)]

            if torch.is_grad_enabled():
                recording = record(cell, point, x, reads)
                adjoint = partial(_solve_backward, weakref.ref(self), backward, warn, eps)
                system = System(recording.graph, layout, adjoint, recording.complete)
                if recording.dependencies or not recording.complete:
                    point = fixed_point(system, point, recording.dependencies, recording.outputs)
                self._latest = system, [*point, *recording.dependencies]
            elif cell.would_update_buffers():
                cell.evaluate(point, x)
        # Copies, which the caller may change in place: the recording reads the originals, and so may `z0`.
        return pytree.tree_unflatten([part.clone() for part in point], structure)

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

    def _refuse_tangents(self, outputs: Sequence[Tensor]) -> None:
        """Forward mode would differentiate the solver's steps, and nothing checks that those tangents converge."""
        if any(forward_ad.unpack_dual(output).tangent is not None for output in outputs):
            raise NotImplementedError(
                "A DEQ has no forward-mode derivative. Use `torch.autograd.functional.jvp`, which gets the same "
                "product from two backward passes."
            )

    def _options(self) -> tuple[Options, Options]:
        """For both directions. They are checked at each call, since a schedule may set them."""
        forward = Options(self.solver, self.tol, self.max_iter)
        backward = Options(
            self.solver if self.backward_solver is None else self.backward_solver,
            self.tol if self.backward_tol is None else self.backward_tol,
            self.max_iter if self.backward_max_iter is None else self.backward_max_iter,
        )
        self._require("cell", callable(self.cell), "a module that is called as `cell(z, x)`")
        self._require("on_unconverged", self.on_unconverged in ("raise", "warn"), '"raise" or "warn"')
        for prefix, options in (("", forward), ("backward_", backward)):
            tol, max_iter = options.tol, options.max_iter
            self._require(f"{prefix}solver", options.solver in SOLVERS, f"one of {', '.join(SOLVERS)}")
            self._require(f"{prefix}tol", isinstance(tol, int | float) and tol >= 0, "a number of at least 0")
            self._require(f"{prefix}max_iter", isinstance(max_iter, int) and max_iter > 0, "a whole number above 0")
        return forward, backward

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"The DEQ's `{name}` is {getattr(self, name)!r}, and must be {expected}.", layer=self)


def _solve_backward(
    owner: "weakref.ref[DEQ]", options: Options, warn: bool, eps: float, product: Callable[[Tensor], Tensor], g: Tensor
) -> Tensor:
    """The layer holds its latest graph, so the graph holds the layer weakly: Python cannot collect such a cycle."""
    with without_autocast(g.device):
        solution = solve_adjoint(product, g, options)
    if (layer := owner()) is not None:
        layer.report = replace(layer.report, backward=solution.report)
    judge(solution, options, "backward", warn=warn, eps=eps, layer=layer)
    return solution.z
