"""An estimate for the whole matrix, and then for each group's block of it."""

import glob
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gradserve_common.protocol.fields import SpectrumRequest
from gradserve_common.protocol.plots import Panel
from gradserve_common.wire.trees import Tree
from gradserve_curvature import Curvature, parameter_groups
from gradserve_curvature.hosting import lead
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes.matrices import matrix_of, on_every_rank


@dataclass(frozen=True)
class Block:
    """A group's own matrix, or the whole."""

    matrix: Curvature
    whole: Curvature

    @property
    def is_whole(self) -> bool:
        return self.matrix is self.whole

    def cut(self, vector: Tree) -> Tree:
        """Its part of a vector for the whole matrix."""
        if vector is None or self.is_whole:
            return vector
        parts = self.whole.unflatten(self.whole.flatten(vector))
        return {name: parts[name] for name in self.matrix.parameters}


def estimate_with_groups(
    job: Job[SpectrumRequest], compute: Callable[[Block], Outcome], plot: Callable[[Outcome, Curvature], list[Panel]]
) -> Outcome:
    """A block is a matrix of its own, whose products skip the layers that come before its parameters."""

    def answer(matrix: Curvature, whole: Curvature) -> tuple[dict[str, Any], dict[str, Tree]] | None:
        outcome = lead(matrix, job.division.group, lambda: compute(Block(matrix, whole)))
        return None if outcome is None else (outcome.values, outcome.tensors)

    def of_block(whole: Curvature, names: list[str]) -> tuple[dict[str, Any], dict[str, Tree]] | None:
        block = matrix_of(job, whole.of.replace(params=[glob.escape(name) for name in names]))
        block.on_batch = whole.on_batch
        return answer(block, whole)

    def on_rank(whole: Curvature) -> Outcome | None:
        groups = groups_of(job, whole)
        of_whole = job.journal.once("the whole", partial(answer, whole, whole)) if groups else answer(whole, whole)
        whole.release()
        blocks = {
            name: job.journal.once(f"the group {name}", partial(of_block, whole, names))
            for name, names in groups.items()
        }
        if of_whole is None:
            return None
        outcome = Outcome(dict(of_whole[0]), dict(of_whole[1]))
        if groups:
            found = {name: block for name, block in blocks.items() if block is not None}
            outcome.values["groups"] = {name: values for name, (values, _) in found.items()}
            outcome.values["products"] += sum(values["products"] for values, _ in found.values())
            outcome.tensors["groups"] = {
                name: {**values, **tensors, "parameters": groups[name]} for name, (values, tensors) in found.items()
            }
        outcome.panels.extend(plot(outcome, whole))
        return outcome

    return on_every_rank(job, on_rank)


def groups_of(job: Job[SpectrumRequest], matrix: Curvature) -> dict[str, list[str]]:
    asked = job.request.groups
    return {} if asked is None else parameter_groups(matrix.of.model, matrix.parameters, asked)
