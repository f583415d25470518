"""Fits EKFAC in two passes: the first finds each block's basis, and the second Λ = Σₙ (Vᵀ·G̃ₙ·U)² in that basis.

G̃ₙ is sample n's gradient for a random probe. Λ is scaled as the loss is, so it is the GGN's diagonal in the basis.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from gradserve_curvature._data.batches import in_data_set_order
from gradserve_curvature._data.cuts import count_samples
from gradserve_curvature._data.subset import Subset
from gradserve_curvature._errors import ModelError, listed
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._kronecker.basis import Basis
from gradserve_curvature._kronecker.blocks import Block, find_blocks
from gradserve_curvature._kronecker.factors import BlockFactors, Factors
from gradserve_curvature._kronecker.origin import Origin
from gradserve_curvature._kronecker.probes import Probes
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._kronecker.sums import GroupCovariances, GroupSquares, like
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._samples.gradients import SampleGradients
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
        return _Fit(of, of, resources, None).run()
    check_count("max_samples", max_samples)
    subset = Subset.of(of.batches, max_samples, of.seed, of.first_batch, resources.division)
    return _Fit(of, of.variant(batches=subset, first_batch=subset.first_batch), resources, subset.of_samples).run()


def for_samples(of: DataLoss) -> DataLoss:
    """The loss in its data set's order. Refuses one whose samples are known to have no gradients of their own."""
    if of.wrt != "params":
        raise ModelError(f"Attribution acts through the parameters, but wrt is {of.wrt!r}.", "Use wrt='params'.")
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


class _Fit:
    def __init__(self, whole: DataLoss, fitted_on: DataLoss, resources: Resources, all_samples: int | None) -> None:
        self._whole, self._of = whole.variant(forks_output=True), fitted_on.variant(forks_output=True)
        self._resources, self._all_samples = resources, all_samples
        self._gradients = ProvenGradients(whole.model, whole.parameters)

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
        if not sum(traces.values()):
            raise ModelError(
                "The GGN is zero: the loss is linear in the model's output, or does not reach the chosen parameters.",
                "Use a loss with curvature, such as 'mse' or 'cross_entropy', or method='dot'.",
            )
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
        batches = chain([whole.arguments["share_of"]] if whole.is_share else [], whole.batches)
        first = list(islice(filter(count_samples, batches), 1))
        require_samples(len(first))

        def find(gradients: SampleGradients) -> None:
            blocks.extend([] if blocks else find_blocks(gradients, whole.parameters))

        self._pass(whole.variant(batches=first), find, 0)
        return blocks

    def _bases(self, blocks: list[Block], number: int) -> list[Basis]:
        covariances, resources = GroupCovariances(blocks, self._of.parameters), self._resources
        add = partial(self._pass, self._of, covariances.add, 0, "batches for the bases")
        finish = partial(covariances.bases, resources.shelf.keep, partial(resources.report, "bases"))
        return [Basis(*sides) for sides in resources.total(f"bases {number}", covariances, add, finish)]

    def _eigenvalues(self, blocks: list[Block], bases: list[Basis], number: int) -> dict[str, Any]:
        squares = GroupSquares(blocks, self._of.parameters)

        def add(bookmark: Bookmark) -> None:
            at_hand = {block: basis.to(squares.sums[block]) for block, basis in zip(blocks, bases, strict=True)}
            stage = "batches for the eigenvalues"
            squares.add_totals(self._pass(self._of, partial(squares.add, at_hand), 1, stage, bookmark))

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
                "loss": squares.loss / (squares.weight if squares.is_mean else 1),
            }

        found = self._resources.total(f"eigenvalues {number}", squares, add, finish)
        for side in (side for basis in bases for side in (basis.left, basis.right) if side is not None):
            self._resources.shelf.release(side)
        return found

    def _pass(
        self,
        of: DataLoss,
        add: Callable[[SampleGradients], None],
        number: int,
        stage: str = "",
        bookmark: Bookmark | None = None,
    ) -> Totals:
        probes = Probes(of, number)

        def visit(step: Step) -> None:
            gradients = self._gradients(probes(step), step.index)
            with torch.no_grad():
                add(gradients)

        return visit_batches(of, visit, stage, self._resources.progress if stage else None, bookmark=bookmark)
