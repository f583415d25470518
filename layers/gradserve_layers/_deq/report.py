"""How a layer's solves went, in plain values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SolveReport:
    """`residual` is the worst sample's, at the iterate that was returned. `solver` found that iterate."""

    solver: str
    evaluations: int
    residual: float
    converged: bool


@dataclass(frozen=True)
class DEQReport:
    """The latest call's solve, and the latest adjoint solve since."""

    forward: SolveReport | None = None
    backward: SolveReport | None = None
