"""Finds what makes the whole gradient wrong, by bisection: among the suspects, or failing that, among the layers."""

from bisect import bisect_left
from collections.abc import Callable, Set
from itertools import combinations

from torch import Tensor

from gradserve_worker.sandbox.checking.comparison import Comparison
from gradserve_worker.sandbox.checking.cuts import report_cut
from gradserve_worker.sandbox.checking.differences import Verdict
from gradserve_worker.sandbox.checking.findings import Findings, Site
from gradserve_worker.sandbox.checking.hooks import report_hook
from gradserve_worker.sandbox.checking.tracing import Trace
from gradserve_worker.sandbox.diagnosis.retracing import definition_of

MAX_ROUNDS, MAX_PAIRED = 8, 5


def search(comparison: Comparison, trace: Trace, known: Set[object], reached: Set[str], findings: Findings) -> None:
    """The `known` suspects are guilty already. Each round takes out those that it finds, and looks behind them."""
    guilty = list(known)

    def exposed(trace: Trace) -> list[Tensor]:
        return [source for key in guilty if key in trace.cuts.keys() - estimators for source in trace.cuts[key].sources]

    def compare(out: Set[object]) -> Verdict:
        return comparison.compare({*guilty, *out}, exposed)

    estimators = trace.straight_through.cuts  # the gradient goes on past these
    for _ in range(MAX_ROUNDS):
        verdict = compare(set())
        if verdict.outcome == "unclear" and (tried := trace.calls.keys() - trace.hidden - set(guilty)):
            guilty += tried  # each has been judged alone, so its rounding need not blur the rest
            verdict = compare(set())
        if verdict.outcome == "unclear":
            findings.add_unchecked(
                f"Finite differences are too noisy to judge batch {comparison.subject.index}: {verdict}.",
                "The usual causes are code outside torch that rounds to float32 or less, a solver with a loose "
                "tolerance, a loss with jumps, and one that is huge beside its gradient. Check the layers one by one.",
                Site(),
                **verdict.figures,
            )
        if verdict.outcome != "wrong":
            return
        suspects = [suspect for suspect in (*trace.cuts, *trace.hooks.sites) if suspect not in guilty]
        if not suspects or compare(set(suspects)).outcome == "wrong":
            if not comparison.has_dropped_nans and not known & trace.hidden:  # else they account for it
                _blame_a_layer(comparison, {*guilty, *suspects}, verdict, findings)
            return
        found = needed(suspects, lambda out: compare(out).outcome != "wrong")
        for key in found:
            own = compare(set(found) - {key}) if len(found) > 1 else verdict
            if key in trace.cuts:
                behind = comparison.subject.variables_behind(trace.cuts[key].sources)
                report_cut(trace.cuts[key], key in estimators, behind, reached, own, findings)
            else:
                report_hook(trace.hooks.sites[key], own, findings)
        guilty += found


def needed(suspects: list[object], is_right: Callable[[Set[object]], bool]) -> list[object]:
    """Those that must stay out. The gradient is right with all of them out, and wrong with none."""
    out = set(suspects)

    def acquit(group: list[object]) -> None:
        if (rest := out.difference(group)) and is_right(rest):
            out.difference_update(group)
        elif len(group) > 1:
            acquit(group[: len(group) // 2])
            acquit(group[len(group) // 2 :])

    acquit(suspects)
    if len(out) <= MAX_PAIRED:  # two cuts may cancel, as a maximum that is taken away and added again
        for pair in combinations([suspect for suspect in suspects if suspect in out], 2):
            if out > set(pair) and is_right(out - set(pair)):
                out -= set(pair)
    return [suspect for suspect in suspects if suspect in out]


def _blame_a_layer(comparison: Comparison, out: Set[object], verdict: Verdict, findings: Findings) -> None:
    """The fault lies just before the first border at which a derivative is wrong."""
    trace, _, gradients = comparison.trace()
    count = trace.forward_borders

    def is_wrong_up_to(last: int) -> bool:
        def crossing(trace: Trace) -> list[Tensor]:
            return [tensor for border in trace.borders[: last + 1] for tensor in border.tensors]

        return comparison.compare(out, crossing, at_borders=True).outcome == "wrong"

    at = bisect_left(range(count), True, key=is_wrong_up_to)
    findings.explained.update(name for name, gradient in gradients.items() if gradient is None)
    if at in trace.writes:
        findings.add(
            "gradient_cut",
            f"A tensor is changed in place{{at}}, where autograd does not see it: {verdict}.",
            "Compute a new tensor, without .data or no_grad. It may be meant, as a straight-through estimator.",
            trace.writes[at],
            "",
            **verdict.figures,
        )
        return
    site, part = Site(), " in the loss"
    if at < count:
        border, part = trace.borders[at], ""
        own = definition_of(type(border.module).forward, findings.code) if border.module is not None else []
        site = border.site._replace(frames=[*own, *border.site.frames])
    findings.add(
        "wrong_gradient",
        f"The gradient first goes wrong{part}{{at}}: {verdict}.",
        "Look there for a step that autograd does not follow: a cut or a hook in scripted code or inside a DEQ or "
        "Reversible, an extension's operator, or one with a surrogate gradient, such as fake quantisation.",
        site,
        "",
        **verdict.figures,
    )
