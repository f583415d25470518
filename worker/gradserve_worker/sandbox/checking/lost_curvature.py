"""A cut that leaves the gradient right and its derivative wrong, as detaching the solution of an inner problem does.

A step away, the gradient with the cuts held at their first values is what autograd's Hessian predicts. The two part in
proportion to the step if a cut hides curvature. Both meet the same kinks, and no second backward pass is needed.
"""

import math
from collections.abc import Set

from torch import Tensor

from gradserve_worker.sandbox.checking.comparison import Comparison
from gradserve_worker.sandbox.checking.cuts import MEANS
from gradserve_worker.sandbox.checking.findings import Findings
from gradserve_worker.sandbox.checking.search import needed
from gradserve_worker.sandbox.checking.subject import Gradients
from gradserve_worker.sandbox.checking.tracing import Trace

STEPS = (1e-5, 1e-6)
TOLERANCE = 1e-3  # of the gradient's change
ROUNDING = 1e-12  # of the gradient


def check_cuts_twice(comparison: Comparison, trace: Trace, findings: Findings) -> None:
    """For a model whose gradient is right."""
    start = comparison.gradients_near(set(), 0.0)
    free = {step: comparison.gradients_near(set(), step) for step in STEPS}

    def share_lost(held: Set[object], step: float) -> float:
        gap = _distance(comparison.gradients_near(held, step), free[step])
        return 0.0 if gap <= ROUNDING * _distance(start, {}) else gap / max(gap, _distance(free[step], start))

    def is_right(held: Set[object]) -> bool:
        return not all(share_lost(held, step) > TOLERANCE for step in STEPS)

    cuts = [*trace.cuts]
    if is_right(set(cuts)):
        return
    for key in needed(cuts, lambda freed: is_right(set(cuts) - freed)):
        cut = trace.cuts[key]
        subject, _ = MEANS.get(cut.means, (f"{cut.means}()", ""))
        findings.add(
            "no_second_derivative",
            f"{subject}{{at}} leaves the gradient right, but hides part of its derivative, with no error.",
            "Gradients are not affected, but Hessians and gradient penalties take that value for a constant. "
            "Keep it in the graph if you need them.",
            cut.site,
            operation=cut.means,
        )


def _distance(left: Gradients, right: Gradients) -> float:
    def part(gradients: Gradients, name: str) -> Tensor | float:
        return 0.0 if (gradient := gradients.get(name)) is None else gradient

    gaps = (part(left, name) - part(right, name) for name in left)
    return math.hypot(*(float(gap.norm()) for gap in gaps if isinstance(gap, Tensor)))
