"""How a layer's solves went, in plain values."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SolveReport:
    """How one solve went.

    Args:
        solver: The one that found the iterate that was returned.
        evaluations: Of the cell.
        residual: The worst sample's, at that iterate.
        converged: Whether that met the tolerance.
        residuals: The worst sample's after each evaluation.

    Examples:
        >>> deq = DEQ(lambda z, x: 0.5 * z + x)
        >>> z = deq(torch.ones(1, 2))
        >>> deq.report.forward.converged
        True
    """

    solver: str
    evaluations: int
    residual: float
    converged: bool
    residuals: tuple[float, ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class DEQReport:
    """The latest call's solve, and the latest adjoint solve since.

    Args:
        forward: None before the first call.
        backward: None until a backward pass follows that call.

    Examples:
        >>> deq = DEQ(lambda z, x: 0.5 * z + x)
        >>> z = deq(torch.ones(1, 2))
        >>> deq.report.forward.residual <= 1e-5, deq.report.backward
        (True, None)
    """

    forward: SolveReport | None = None
    backward: SolveReport | None = None
