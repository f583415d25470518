"""Prints each wrong or refused operator and the counts, and exits with 1 if any is wrong."""

import argparse
import multiprocessing
import random
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from tests.sweep.judging import Trial, Verdict
from tests.sweep.samples import chosen, subjects

SUBJECTS = subjects()
WORST_FIRST = "wrong", "raises", "refused", "right", "undecided"
FAULTS = WORST_FIRST[:2]


def judge(name: str, most: int, seed: int) -> list[tuple[str, Verdict]]:
    torch.manual_seed(seed)
    verdicts = []
    for sample in chosen(name, SUBJECTS[name](), most, seed):
        try:
            trial = Trial(sample, seed)
        except (RuntimeError, ValueError, IndexError):  # moved out of the operator's domain
            continue
        if trial.has_derivative and (trial.is_finite or not sample.is_moved):
            verdicts += [(sample.label, verdict) for verdict in trial.verdicts()]
    return verdicts


def report(name: str, verdicts: list[tuple[str, Verdict]]) -> None:
    faults = [(label, verdict) for label, verdict in verdicts if verdict.outcome in FAULTS]
    for check in dict.fromkeys(verdict.check for _, verdict in faults):
        (label, first), *others = [(label, verdict) for label, verdict in faults if verdict.check == check]
        print(f"{first.outcome.upper()} {name}, {check}, {label} and {len(others)} more: {first.detail}")
    refusals = [verdict for _, verdict in verdicts if verdict.outcome == "refused"]
    for reason in dict.fromkeys(verdict.detail for verdict in refusals):
        checks = dict.fromkeys(verdict.check for verdict in refusals if verdict.detail == reason)
        print(f"refused {name} ({reason}): {', '.join(checks)}")
    sys.stdout.flush()


def outcome_of(verdicts: list[Verdict]) -> str:
    """A NaN at a point where the operator has no derivative is no gap in what it supports."""
    outcomes = {verdict.outcome for verdict in verdicts if verdict.detail != "non-finite"}
    return next((outcome for outcome in WORST_FIRST if outcome in outcomes), "undecided")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="operators and modules, such as sinc or nn.LayerNorm; by default all")
    parser.add_argument("--slice", type=int, default=0, help="take these names and so many others, at random")
    parser.add_argument("--samples", type=int, default=8, help="of each at most, before the degenerate ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.names) - set(SUBJECTS):
        parser.error(f"torch has no samples of {', '.join(sorted(unknown))}")
    drawn = random.Random(options.seed).sample(sorted(SUBJECTS), options.slice)
    names = list(dict.fromkeys([*options.names, *drawn])) or list(SUBJECTS)

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    by_check: dict[str, Counter[str]] = {}
    totals: Counter[str] = Counter()
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("fork")) as pool:
        results = pool.map(partial(judge, most=options.samples, seed=options.seed), names)
        for name, labelled in zip(names, results, strict=True):
            report(name, labelled)
            verdicts = [verdict for _, verdict in labelled]
            totals.update("non-finite" if it.detail == "non-finite" else it.outcome for it in verdicts)
            for check in dict.fromkeys(verdict.check for verdict in verdicts):
                outcome = outcome_of([verdict for verdict in verdicts if verdict.check == check])
                by_check.setdefault(check, Counter())[outcome] += 1

    print(f"\ntorch {torch.__version__}: {len(names)} operators and modules, {totals.total()} checks: {dict(totals)}")
    print(f"{'':14}" + "".join(f"{outcome:>11}" for outcome in WORST_FIRST))
    for check, counts in by_check.items():
        print(f"{check:14}" + "".join(f"{counts[outcome]:11}" for outcome in WORST_FIRST))
    return int(any(totals[outcome] for outcome in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
