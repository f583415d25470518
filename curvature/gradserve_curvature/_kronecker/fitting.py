"""Fits EKFAC in two passes: the first finds each block's basis, and the second Λ = Σₙ (Vᵀ·G̃ₙ·U)² in that basis.

G̃ₙ is sample n's gradient for a random probe. Λ is scaled as the loss is, so it is the GGN's diagonal in the basis.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from gradserve_curvature._data.batches import in_data_set_order
from gradserve_curvature._data.subset import Subset
from gradserve_curvature._errors import DataError, ModelError, listed
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._kronecker.basis import Basis, Covariances
from gradserve_curvature._kronecker.blocks import Block, find_blocks
from gradserve_curvature._kronecker.factors import BlockFactors, Factors
from gradserve_curvature._kronecker.origin import Origin
from gradserve_curvature._kronecker.probes import Probes
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._samples.gradients import SampleGradients
from gradserve_curvature._samples.proof import ProvenGradients
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.totals import Totals
from gradserve_curvature._sweep.visiting import visit_batches
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.flat import flat_dtype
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
    if max_samples is None:
        return _Fit(of, resources or Resources(), None).run()
    check_count("max_samples", max_samples)
    subset = Subset.of(of.batches, max_samples, of.seed)
    return _Fit(of.variant(batches=subset), resources or Resources(), subset.of_samples).run()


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
    def __init__(self, of: DataLoss, resources: Resources, all_samples: int | None) -> None:
        self._of, self._resources, self._all_samples = of.variant(forks_output=True), resources, all_samples
        self._gradients = ProvenGradients(of.model, of.parameters)
        self._waiting: list[list[Block]] | None = None  # groups that fit the memory, known from the first batch
        self._samples = 0

    def run(self) -> Factors:
        origin = Origin.of(self._of)
        fitted, traces = [], {}
        while self._waiting is None or self._waiting:
            bases = self._bases_of_next_group()
            sums, totals = self._squares(bases)
            factor = self._scale(totals)
            check_finite("The curvature", [block.weight for block in sums], list(sums.values()))
            for block, basis in bases.items():
                eigenvalues = sums[block].mul_(factor)
                traces[block.weight] = float(eigenvalues.sum())
                fitted.append(BlockFactors(block, basis, eigenvalues).with_tensors(self._resources.shelf.keep))
            del bases, sums
        self._gradients.warn_of_unreached()
        if not sum(traces.values()):
            raise ModelError(
                "The GGN is zero: the loss is linear in the model's output, or does not reach the chosen parameters.",
                "Use a loss with curvature, such as 'mse' or 'cross_entropy', or method='dot'.",
            )
        return Factors(fitted, origin, self._samples, totals.loss / (totals.weight if totals.is_mean else 1), traces)

    def _bases_of_next_group(self) -> dict[Block, Basis]:
        covariances: dict[Block, Covariances] = {}

        def add(gradients: SampleGradients) -> None:
            if self._waiting is None:
                self._waiting = list(self._groups(find_blocks(gradients, self._of.parameters)))
            if not covariances:
                covariances.update({block: Covariances(block, self._like(block)) for block in self._waiting.pop(0)})
            for block, covariance in covariances.items():
                if any(block.rotates):
                    for _, parts in block.parts(gradients, self._of.parameters, sides_apart=True):
                        covariance.add(parts)

        self._pass(add, 0, "batches for the bases")
        blocks, bases = list(covariances), {}
        for block in blocks:
            bases[block] = covariances.pop(block).basis()
            self._resources.report("bases", len(bases), len(blocks))
        return bases

    def _squares(self, bases: dict[Block, Basis]) -> tuple[dict[Block, Tensor], Totals]:
        sums = {block: self._like(block).new_zeros(block.shape) for block in bases}
        self._samples = 0

        def add(gradients: SampleGradients) -> None:
            self._samples += gradients.count
            for block, basis in bases.items():
                for _, parts in block.parts(gradients, self._of.parameters):
                    if sides := basis.squared_sides(parts):
                        sums[block].baddbmm_(sides[0].mT, sides[1])
                    else:
                        sums[block] += basis.gradients(parts).square_().sum(0)

        return sums, self._pass(add, 1, "batches for the eigenvalues")

    def _pass(self, add: Callable[[SampleGradients], None], number: int, stage: str) -> Totals:
        probes = Probes(self._of, number)

        def visit(step: Step) -> None:
            gradients = self._gradients(probes(step), step.index)
            with torch.no_grad():
                add(gradients)

        return visit_batches(self._of, visit, stage, self._resources.progress)

    def _scale(self, totals: Totals) -> float:
        if not totals.is_mean:
            return (self._all_samples or self._samples) / self._samples
        if not totals.weight:
            raise DataError(
                "The loss is a mean over nothing: every label is ignored, or weighs 0.",
                "Check the targets against ignore_index and the class weights.",
                loss_weight=0,
            )
        return 1 / totals.weight

    def _groups(self, blocks: Sequence[Block]) -> Iterator[list[Block]]:
        """Each group takes two passes of its own. They have the same probes, so the grouping changes no result."""
        budget, group, used = self._resources.budget(self._of), list[Block](), 0
        for block in blocks:
            groups, *lengths = block.shape
            sides = sum(length**2 for length, rotates in zip(lengths, block.rotates, strict=True) if rotates)
            size = (groups * sides + math.prod(block.shape)) * self._like(block).itemsize
            if group and used + size > budget:
                yield group
                group, used = [], 0
            group.append(block)
            used += size
        yield group

    def _like(self, block: Block) -> Tensor:
        weight = self._of.parameters[block.weight]
        return weight.new_empty(0, dtype=flat_dtype([weight]), requires_grad=False)
