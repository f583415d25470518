"""Fits EKFAC in two passes: the first finds each block's basis, and the second Λ = Σₙ (Vᵀ·G̃ₙ·U)² in that basis.

G̃ₙ is sample n's gradient for a random probe. Λ is scaled as the loss is, so it is the GGN's diagonal in the basis.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from gradserve_curvature._data.batches import in_data_set_order
from gradserve_curvature._data.cuts import count_samples
from gradserve_curvature._data.sample_rows import sample_count
from gradserve_curvature._data.subset import Subset
from gradserve_curvature._errors import ModelError, listed
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._kronecker.basis import Basis
from gradserve_curvature._kronecker.blocks import Block, find_blocks
from gradserve_curvature._kronecker.columns import Columns, column_count
from gradserve_curvature._kronecker.factors import BlockFactors, Factors
from gradserve_curvature._kronecker.origin import Origin
from gradserve_curvature._kronecker.probes import Probes
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._kronecker.sums import GroupCovariances, GroupSquares, like
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._samples.gradients import SampleGradients, Seed
from gradserve_curvature._samples.proof import ProvenGradients
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.totals import Totals, mean_over_nothing
from gradserve_curvature._sweep.visiting import require_samples, visit_batches
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._torch_internals import AnyBatchNorm


def factors(of: DataLoss, *, max_samples: int | None = None, resources: Resources | None = None) -> Factors:
    """Fit EKFAC to the GGN of a loss. A parameter whose samples' gradients cannot be proven is refused by name.

    Args:
        of: The loss over the training data, which is read at least twice.
        max_samples: Fit on only so many, drawn from all over the data by its `seed`.
        resources: The memory to plan for, and who is told of progress.

    Examples:
        >>> factors(DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse"), max_samples=4)
        <Factors of 1 blocks, fitted on 4 samples>
    """
    of = for_samples(of)
    if of.loss is None or of.loss == "model":
        raise ModelError(
            "EKFAC needs the model's output apart from its loss, which an objective or loss='model' hides.",
            "Name a loss, such as 'causal_lm' for a language model; give your own loss(output, target); "
            "or use method='dot'.",
        )
    resources = resources or Resources()
    if max_samples is None:
        return _with_curvature(Fit(of, of, resources).run())
    check_count("max_samples", max_samples)
    subset = Subset.of(of.batches, max_samples, of.seed, of.first_batch, resources.division)
    fitted_on = of.variant(batches=subset, first_batch=subset.first_batch)
    return _with_curvature(Fit(of, fitted_on, resources, all_samples=subset.of_samples).run())


def _with_curvature(fitted: Factors) -> Factors:
    if not sum(fitted.traces.values()):
        raise ModelError(
            "The GGN is zero: the loss is linear in the model's output, or does not reach the chosen parameters.",
            "Use a loss with curvature, such as 'mse' or 'cross_entropy', or method='dot'.",
        )
    return fitted


def for_samples(of: DataLoss) -> DataLoss:
    """The loss in its data set's order. Refuses one whose samples are known to have no gradients of their own."""
    if of.wrt != "params":
        raise ModelError(f"This acts through the parameters, but wrt is {of.wrt!r}.", "Use wrt='params'.")
    of = of.replace(loss_params=False)
    if names := [name for name, parameter in of.parameters.items() if parameter.is_complex()]:
        raise ModelError(f"Complex parameters are not covered: {listed(names)}.", "Leave them out of params.")
    for name, module in of.model.named_modules():
        if isinstance(module, AnyBatchNorm) and module.training:
            raise ModelError(
                f"The layer {name} ({type(module).__name__}) mixes samples in train mode, so none has a gradient.",
                'Call model.eval() first, or pass mode="eval".',
                layer=name,
            )
    return of.variant(batches=in_data_set_order(of.batches))


@dataclass(frozen=True)
class Effort:
    rotates: bool = True
    """Without bases, Λ is the GGN's own diagonal."""
    most_columns: int = 0
    """Λ is exact for a batch whose samples have no more outputs than this, by a backward pass for each."""
    probes: int = 1
    """The backward passes for any other batch."""


_LEAST_EFFORT = Effort()


class Fit:
    def __init__(
        self,
        whole: DataLoss,
        fitted_on: DataLoss,
        resources: Resources,
        effort: Effort = _LEAST_EFFORT,
        all_samples: int | None = None,
    ) -> None:
        self._whole, self._of = whole.variant(forks_output=True), fitted_on.variant(forks_output=True)
        self._resources, self._effort, self._all_samples = resources, effort, all_samples
        self._gradients = ProvenGradients(whole.model, whole.parameters)
        self.columns = 0
        """After `run`: the most outputs that a sample had."""
        self.loss_weight: float | None = None

    def run(self) -> Factors:
        origin, fitted, traces = Origin.of(self._of), list[BlockFactors](), dict[str, float]()
        for number, described in enumerate(self._resources.division.journal.once("groups of blocks", self._groups)):
            blocks = [Block.from_described(*block) for block in described]
            bases = self._bases(blocks, number)
            found = self._eigenvalues(blocks, bases, number)
            fitted += map(BlockFactors, blocks, bases, found["eigenvalues"])
            traces |= found["traces"]
        if not self._of.is_share:
            self._gradients.warn_of_unreached()
        self.columns, self.loss_weight = found["columns"], found["weight"]
        return Factors(fitted, origin, found["samples"], found["loss"], traces)

    def _groups(self) -> list[list[tuple[Any, ...]]]:
        """Each group takes two passes of its own. They have the same probes, so the grouping changes no result."""
        budget, used = self._resources.budget(self._of), 0
        found: list[list[tuple[Any, ...]]] = [[]]
        for block in self._blocks():
            groups, *lengths = block.shape
            sides = sum(length**2 for length, rotates in zip(lengths, block.rotates, strict=True) if rotates)
            size = (groups * sides + math.prod(block.shape)) * like(block, self._of.parameters).itemsize
            if found[-1] and used + size > budget:
                found.append([])
                used = 0
            found[-1].append(block.described())
            used += size
        return found

    def _blocks(self) -> list[Block]:
        """As the data set's first batch uses the parameters, so that every share of it has the same."""
        whole, blocks = self._whole, list[Block]()

        def find(gradients: SampleGradients) -> None:
            blocks.extend([] if blocks else find_blocks(gradients, whole.parameters))

        self._pass(on_first_batch(whole), partial(self._probe, Probes(whole, 0), find))
        return blocks if self._effort.rotates else [replace(block, rotates=(False, False)) for block in blocks]

    def _bases(self, blocks: list[Block], number: int) -> list[Basis]:
        if not self._effort.rotates:
            return [Basis(None, None)] * len(blocks)
        covariances, resources = GroupCovariances(blocks, self._of.parameters), self._resources

        def add(bookmark: Bookmark) -> None:
            visit = partial(self._probe, Probes(self._of, 0), covariances.add)
            self._pass(self._of, visit, "batches for the bases", bookmark)

        finish = partial(covariances.bases, resources.shelf.keep, partial(resources.report, "bases"))
        return [Basis(*sides) for sides in resources.total(f"bases {number}", covariances, add, finish)]

    def _eigenvalues(self, blocks: list[Block], bases: list[Basis], number: int) -> dict[str, Any]:
        squares = GroupSquares(blocks, self._of.parameters)

        def add(bookmark: Bookmark) -> None:
            at_hand = {block: basis.to(squares.sums[block]) for block, basis in zip(blocks, bases, strict=True)}
            stage = "batches for the eigenvalues" if self._effort.rotates else "batches"
            squares.add_totals(self._pass(self._of, self._squaring(squares, at_hand), stage, bookmark))

        def finish() -> dict[str, Any]:
            require_samples(squares.samples)
            if squares.is_mean and not squares.weight:
                raise mean_over_nothing()
            factor = 1 / squares.weight if squares.is_mean else (self._all_samples or squares.samples) / squares.samples
            check_finite("The curvature", [block.weight for block in blocks], squares.value()[0])
            return {
                "traces": {block.weight: float(total.mul_(factor).sum()) for block, total in squares.sums.items()},
                "eigenvalues": [self._resources.shelf.keep(total) for total in squares.sums.values()],
                "samples": squares.samples,
                "columns": squares.columns,
                "weight": squares.weight if squares.is_mean else None,
                "loss": squares.loss / (squares.weight if squares.is_mean else 1),
            }

        found = self._resources.total(f"eigenvalues {number}", squares, add, finish)
        for side in (side for basis in bases for side in (basis.left, basis.right) if side is not None):
            self._resources.shelf.release(side)
        return found

    def _squaring(self, squares: GroupSquares, bases: Mapping[Block, Basis]) -> Callable[[Step], None]:
        columns, effort = Columns(self._of), self._effort
        probes = [Probes(self._of, 1 + number) for number in range(effort.probes)]

        def visit(step: Step) -> None:
            squares.count(sample_count(step.batch), column_count(step))
            if column_count(step) > effort.most_columns:
                seeds: Iterator[tuple[Seed, float]] = ((probe(step), 1 / effort.probes) for probe in probes)
            else:
                seeds = columns(step)
                self._gradients(probes[0](step), step.index)  # a single column proves too little
            for seed, weight in seeds:
                gradients = self._gradients(seed, step.index)
                with torch.no_grad():
                    squares.add(bases, gradients, weight)
                del seed, gradients

        return visit

    def _probe(self, probes: Probes, add: Callable[[SampleGradients], None], step: Step) -> None:
        gradients = self._gradients(probes(step), step.index)
        with torch.no_grad():
            add(gradients)

    def _pass(
        self, of: DataLoss, visit: Callable[[Step], None], stage: str = "", bookmark: Bookmark | None = None
    ) -> Totals:
        def naming_batch(step: Step) -> None:
            try:
                visit(step)
            except ModelError as error:
                if of.batches is self._whole.batches:  # a part of them has numbers of its own
                    error.in_batch(step.index)
                raise

        return visit_batches(of, naming_batch, stage, self._resources.progress if stage else None, bookmark=bookmark)


def on_first_batch(of: DataLoss) -> DataLoss:
    """On the data set's first batch with samples, which is the same for every share of it."""
    batches = chain([of.arguments["share_of"]] if of.is_share else [], of.batches)
    first = list(islice(filter(count_samples, batches), 1))
    require_samples(len(first))
    return of.variant(batches=first)
