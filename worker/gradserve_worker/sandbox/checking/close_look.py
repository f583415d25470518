"""The checks that need float64, on one batch."""

from collections.abc import Callable, Set

from gradserve_common.protocol.text import listed
from gradserve_worker.sandbox.checking.comparison import Comparison
from gradserve_worker.sandbox.checking.findings import Findings, Site
from gradserve_worker.sandbox.checking.functions import check_function
from gradserve_worker.sandbox.checking.lost_curvature import check_cuts_twice
from gradserve_worker.sandbox.checking.precision import in_float64, settle
from gradserve_worker.sandbox.checking.search import search
from gradserve_worker.sandbox.checking.subject import Subject
from gradserve_worker.sandbox.checking.underivable import check_double_backward
from gradserve_worker.sandbox.diagnosis.retracing import is_faulty

REPEATABLE = 1e-11  # sums that threads share need not give the same last digits


def look_closely(subject: Subject, reached: Set[str], findings: Findings, on_step: Callable[[], None]) -> None:
    subject.model.double()  # loading leaves the weights of TorchScript as they are
    with in_float64():
        subject.evaluate()  # for layers that set themselves up at their first call
        settle(subject.model)
        subject.hold_state()
        comparison = Comparison(subject, findings.code, on_step)
        comparison.move_off_kinks()
        trace, value, _ = comparison.trace()

        for function, site in trace.untried.items():
            findings.add_unchecked(
                f"{function.__name__}{{at}} is given arguments by keyword, so its second derivative was not checked.",
                "Give apply its arguments by position.",
                site,
                function=function.__name__,
            )
        wrong, wrong_twice = set(), set()
        for function, calls in trace.calls.items():
            for call in calls.values():
                first_holds, second_holds = check_function(call, subject, findings)
                if not first_holds:
                    wrong.add(function)
                    findings.explained.update(subject.variables_behind(trace.inputs.get(function, [])))
                if not second_holds:
                    wrong_twice.add(function)
                on_step()

        if is_faulty(value):
            if not findings.has("non_finite"):
                findings.add_unchecked(
                    f"The gradient was not checked: on batch {subject.index} the loss is not finite in float64.",
                    "Look for a constant that depends on the dtype, such as an epsilon or the least number of a mask.",
                )
            findings.explained.update(
                subject.variables_behind([source for cut in trace.cuts.values() for source in cut.sources])
            )
        elif abs(comparison.evaluate().item() - value.item()) > REPEATABLE * abs(value.item()):
            findings.add(
                "not_repeatable",
                "The loss changes from one call to the next with the same seed, so its gradient cannot be checked.",
                "Draw random numbers from the global generators of torch, NumPy or Python, and keep state in buffers.",
                Site(),
            )
        else:
            if comparison.overwritten:
                findings.add_unchecked(
                    f"The gradient of {listed(comparison.overwritten)} was not checked, since forward writes to them.",
                    "Make that change outside forward, as after the optimizer's step; or leave them out of params.",
                    parameters=comparison.overwritten,
                )
            search(comparison, trace, wrong, reached, findings)
            if trace.cuts and not findings.as_list():
                check_cuts_twice(comparison, trace, findings)
            if comparison.has_dropped_nans and not findings.has("non_finite"):
                findings.add_unchecked(
                    "Part of the gradient was not checked: it is NaN in float64, or a small step from these weights.",
                    "Look for a slope that is infinite close by, as that of sqrt or of a norm is at 0.",
                )
        if not wrong_twice & trace.hidden:
            check_double_backward(subject, lambda: comparison.evaluate(wrong_twice), findings)
