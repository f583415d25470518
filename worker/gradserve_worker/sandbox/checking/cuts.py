"""A line at which a value that the loss depends on leaves autograd's graph."""

from collections.abc import Set

from gradserve_common.protocol.text import listed
from gradserve_worker.sandbox.checking.differences import Verdict
from gradserve_worker.sandbox.checking.findings import Findings
from gradserve_worker.sandbox.checking.tracing import Cut

KEEP_THE_TENSOR = "Keep the value a tensor, and compute with torch's operations"
MEANS = {
    "no_grad": (
        "Code run with gradients off",
        "Move that step out of no_grad, or give a checkpoint that is the cause use_reentrant=False",
    ),
    "detach": ("detach()", "Remove it; if the value goes to NumPy, use torch's operations instead"),
    "data": (".data", "Use the tensor itself"),
    "tensor": ("torch.tensor()", "Use the tensor itself, its clone() or torch.stack"),
    "grad": ("torch.autograd.grad", "Give it create_graph=True"),
    "__float__": ("The conversion to a Python float", KEEP_THE_TENSOR),
    "__deepcopy__": ("deepcopy", "Use clone()"),
}


def report_cut(
    cut: Cut, is_straight_through: bool, behind: list[str], reached: Set[str], verdict: Verdict, findings: Findings
) -> None:
    """`behind` are the variables whose gradient would pass through it."""
    findings.explained.update(behind)
    subject, cure = MEANS.get(cut.means, (f"{cut.means}()", KEEP_THE_TENSOR))
    lost, partial = [name for name in behind if name not in reached], [name for name in behind if name in reached]
    effects = [f"none reaches {listed(lost)}"] if lost else []
    effects += [f"only a part reaches {listed(partial)}"] if partial else []
    if is_straight_through:
        code, message = "straight_through", f"{subject}{{at}} makes a straight-through estimator: {verdict}."
        hint = (
            "This may be meant. If so, gradients and Hessians through it are those of the surrogate. If not, remove it."
        )
    else:
        code, message = "gradient_cut", f"{subject}{{at}} cuts the gradient: {', and '.join(effects) or verdict}."
        hint = f"{cure}. It may be meant, as a stop-gradient: then the gradient takes that value for a constant."
    details = {"operation": cut.means, "parameters": behind, "unreached": lost, **verdict.figures}
    findings.add(code, message, hint, cut.site, "", **details)
