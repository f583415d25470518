"""An estimate for the whole matrix, and then for each group's block of it."""

import glob
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gradserve_common.protocol.fields import SpectrumRequest
from gradserve_common.protocol.plots import Panel
from gradserve_common.wire.trees import Tree
from gradserve_curvature import Curvature, parameter_groups
from gradserve_curvature.hosting import lead
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes.matrices import matrix_of, on_every_rank

Answer = tuple[dict[str, Any], dict[str, Tree]]  # values and tensors, as a journal can hold them
Groups = dict[str, list[str]]  # the names of each one's parameters


@dataclass(frozen=True)
class Block:
    """A group's own matrix, or the whole. A group's products skip the layers that come before its parameters."""

    matrix: Curvature
    whole: Curvature
    number: int = 0

    @property
    def is_whole(self) -> bool:
        return self.matrix is self.whole

    def cut(self, vector: Tree) -> Tree:
        """Its part of a vector for the whole matrix."""
        if vector is None or self.is_whole:
            return vector
        parts = self.whole.unflatten(self.whole.flatten(vector))
        return {name: parts[name] for name in self.matrix.parameters}


Compute = Callable[[Block], Outcome]


def estimate_with_groups(
    job: Job[SpectrumRequest], compute: Compute, plot: Callable[[Outcome, Curvature], list[Panel]]
) -> Outcome:
    def on_rank(whole: Curvature) -> Outcome | None:
        groups = groups_of(job, whole)
        answer, blocks = of_whole(job, whole, compute), of_each_group(job, whole, groups, compute)
        if answer is None:
            return None
        outcome = with_groups(answer, groups, blocks)
        outcome.values["products"] += sum(values["products"] for values, _ in blocks.values())
        return replace(outcome, panels=plot(outcome, whole))

    return on_every_rank(job, on_rank)


def groups_of(job: Job[SpectrumRequest], matrix: Curvature) -> Groups:
    asked = job.request.groups
    return {} if asked is None else parameter_groups(matrix.of.model, matrix.parameters, asked)


def of_whole(job: Job[SpectrumRequest], whole: Curvature, compute: Compute) -> Answer | None:
    """Every rank calls it, and the first gets the answer."""
    answer = partial(_answer, job, Block(whole, whole), compute)
    return answer() if job.request.groups is None else job.journal.once("the whole", answer)


def of_each_group(job: Job[SpectrumRequest], whole: Curvature, groups: Groups, compute: Compute) -> dict[str, Answer]:
    """Likewise."""

    def of_group(number: int, names: list[str]) -> Answer | None:
        matrix = matrix_of(job, whole.of.replace(params=[glob.escape(name) for name in names]))
        matrix.on_batch = whole.on_batch
        return _answer(job, Block(matrix, whole, number), compute)

    whole.release()
    answers = {
        group: job.journal.once(f"the group {group}", partial(of_group, number, names))
        for number, (group, names) in enumerate(groups.items(), 1)
    }
    return {group: answer for group, answer in answers.items() if answer is not None}


def with_groups(answer: Answer, groups: Groups, blocks: dict[str, Answer]) -> Outcome:
    """The record has each group's values, and the result file its tensors beside them."""
    outcome = Outcome(dict(answer[0]), dict(answer[1]))
    if groups:
        outcome.values["groups"] = {group: values for group, (values, _) in blocks.items()}
        outcome.tensors["groups"] = {
            group: {**values, **tensors, "parameters": groups[group]} for group, (values, tensors) in blocks.items()
        }
    return outcome


def _answer(job: Job[SpectrumRequest], block: Block, compute: Compute) -> Answer | None:
    outcome = lead(block.matrix, job.division.group, partial(compute, block))
    return None if outcome is None else (outcome.values, outcome.tensors)
