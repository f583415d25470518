"""Finds which rows of each layer are which sample's, and proves the gradients that follow against autograd.

Two backward passes do both: one of Σ ℓₙ, and one of Σ cₙ·ℓₙ for random c. A row is sample n's if the second pass scales
its cotangent by cₙ. And the gradients Gₙ are right if Σ cₙ·Gₙ is autograd's gradient (Freivalds, 1977). A later batch
with the same graph, and the same shapes in it, needs only the first pass.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_curvature._data.cut_trial import Tolerance
from gradserve_curvature._errors import ModelError, listed, warn
from gradserve_curvature._samples.formulas import in_rows
from gradserve_curvature._samples.gradients import Layout, SampleGradients, Seed
from gradserve_curvature._samples.uses import Graph, Place, Use
from gradserve_curvature._sweep.widening import narrowest_behind
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.out_of_memory import is_machines_fault
from gradserve_curvature._tensors.sums import read_together, widened

# Each round passes one more operation that all samples share, such as the embedding of positions.
MOST_ROUNDS = 8
Plan = dict[Place, Sequence[Layout]]  # the layouts that fit each use. With one row for each sample, both do.


@dataclass(frozen=True)
class Guess:
    """The gradients that the formulas give, and what to hold them against."""

    gradients: SampleGradients
    c: Tensor
    truth: dict[Tensor, Tensor]
    """Autograd's gradient of Σ cₙ·ℓₙ, for each variable that it reaches."""
    is_telling: bool
    """False if this batch says too little about the next, as where a cotangent is all zeros."""


class UnprovenError(ModelError):
    """The formulas do not give some parameters' gradients."""


class ProvenGradients:
    """Gives each batch's `SampleGradients`, or refuses the parameters whose gradients it cannot prove."""

    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        self._model, self._parameters = model, parameters
        self._plans: dict[Any, Mapping[Place, Layout]] = {}
        self._reached: set[Tensor] = set()
        self._has_run = False

    def __call__(self, seed: Seed, batch: int) -> SampleGradients:
        graph = Graph(seed.outputs)
        key = seed.count, graph.outline()
        gradients = self._as_planned(seed, graph, self._plans[key]) if key in self._plans else None
        if gradients is None:
            guess = find_gradients(seed, graph, self._model, list(self._parameters.values()))
            truth = [guess.truth.get(parameter) for parameter in self._parameters.values()]
            check_finite("The gradient", self._parameters, truth, batch)
            sums = {parameter: _weighted_sum(guess, parameter) for parameter in guess.truth}
            if unproven := set(sums) - matching(sums, guess, _tolerance(seed)):
                raise self._refusal(unproven, graph)
            if guess.is_telling and not graph.routes_rows:
                self._plans[key] = guess.gradients.layouts
            gradients = guess.gradients
        self._has_run = True
        self._reached.update(parameter for parameter, uses in gradients.uses.items() if uses)
        return gradients

    def warn_of_unreached(self) -> None:
        names = [name for name, parameter in self._parameters.items() if parameter not in self._reached]
        if names and self._has_run:
            warn("unreached", f"The loss does not reach {listed(names, 20)}: they add nothing to a score.")

    def _as_planned(self, seed: Seed, graph: Graph, layouts: Mapping[Place, Layout]) -> SampleGradients | None:
        uses = {}
        for parameter in self._parameters.values():
            found = graph.uses(parameter, lambda use: use.place in layouts)
            if found is None:
                return None
            uses[parameter] = found
        every_use = [use for found in uses.values() for use in found]
        deltas = seed.pull_back(every_use, (), self._model if graph.is_reentrant else None)
        return SampleGradients(seed.count, graph, uses, layouts, deltas)

    def _refusal(self, unproven: set[Tensor], graph: Graph) -> UnprovenError:
        names = [name for name, parameter in self._parameters.items() if parameter in unproven]
        readers = sorted({reader for parameter in unproven for reader in graph.first_readers(parameter)})
        return UnprovenError(
            f"Each sample's own gradient cannot be had for {listed(names, 20)}. Either samples mix after the layer, "
            f"or no formula covers how it is used{f' (by {listed(readers)})' if readers else ''}.",
            "Leave them out of params, or use influence, which takes any layer. Fused RNNs, experts, custom Functions "
            "and reentrant checkpoints are not covered.",
            names=names[:100],
        )


def factors_for(count: int) -> Tensor:
    """c: of both signs, no two of the same size, and none near 0."""
    generator = torch.Generator().manual_seed(0)
    sizes = 0.5 + 1.5 * (torch.randperm(count, generator=generator, device="cpu").double() + 0.5) / count
    return sizes.where(torch.rand(count, generator=generator, device="cpu") < 0.5, -sizes)


def find_gradients(
    seed: Seed,
    graph: Graph,
    model: nn.Module,
    parameters: Sequence[Tensor],
    inputs: Sequence[Tensor] = (),
    rounds: int = MOST_ROUNDS,
) -> Guess:
    """The gradients of Σ ℓₙ for the `inputs` are among the result's `deltas`."""
    c = factors_for(seed.count)
    scaled_seed, tolerance = seed.scaled(c), _tolerance(seed)
    shared: set[Place] = set()
    truth, whole_model = None, model if graph.has_custom_nodes else None

    def may_have_samples(use: Use) -> bool:
        return use.place not in shared and use.rows > 0 and use.rows % seed.count == 0

    for _ in range(rounds):
        uses = {parameter: graph.uses(parameter, may_have_samples) or [] for parameter in parameters}
        every_use = [use for found in uses.values() for use in found]
        scaled = scaled_seed.pull_back(every_use, [*parameters, *inputs] if truth is None else (), whole_model)
        if truth is None:
            truth = {variable: scaled[variable] for variable in (*parameters, *inputs) if variable in scaled}
        after = _row_sizes(every_use, scaled)
        del scaled
        deltas = seed.pull_back(every_use, inputs, whole_model)
        before = _row_sizes([use for use in every_use if use.place in after], deltas)
        plan = _fitting_layouts(before, after, c, tolerance)
        if all(plan.values()):
            break
        shared |= {place for place, layouts in plan.items() if not layouts}
    assert truth is not None
    uses = {parameter: [use for use in found if plan.get(use.place)] for parameter, found in uses.items()}
    layouts = {place: fits[0] for place, fits in plan.items() if fits}
    gradients = SampleGradients(seed.count, graph, uses, layouts, deltas)
    tell = [_tells_owners(layout.rows(before[place], seed.count), tolerance) for place, layout in layouts.items()]
    is_telling = all(read_together(tell)) and len(layouts) == len(every_use)
    return Guess(gradients, c, truth, is_telling)


def _tells_owners(row_sizes: Tensor, tolerance: float) -> Tensor:
    """Where one sample has nearly all the cotangent, rows that the samples share would pass for its own."""
    sizes = row_sizes.sum(1)
    return sizes.any() if len(sizes) == 1 else sizes.sum() - sizes.max() > 4 * max(tolerance, 0.01) * sizes.sum()


def matching(sums: Mapping[Tensor, Tensor | None], guess: Guess, tolerance: float) -> set[Tensor]:
    """The variables whose Σ cₙ·Gₙ is autograd's."""
    truth = guess.truth
    tried = {variable: total for variable, total in sums.items() if total is not None and variable in truth}
    misses = [_norm(total.reshape(-1) - truth[variable].reshape(-1)) for variable, total in tried.items()]
    norms = read_together([*map(_norm, truth.values()), *misses])
    sizes = dict(zip(truth, norms, strict=False))
    most_rounding = tolerance * 0.02 * max(sizes.values(), default=0.0)
    pairs = zip(tried, norms[len(truth) :], strict=True)
    return {
        variable
        for variable, miss in pairs
        if (excess := miss - tolerance * sizes[variable]) <= 0
        or (excess <= most_rounding and excess <= _rounding(guess, variable, tolerance))
    }


def _rounding(guess: Guess, variable: Tensor, tolerance: float) -> float:
    """A gradient that is 0 in theory, as that of the bias of attention's keys, is the rounding of terms that cancel.
    One that is merely small, as behind a gate, has small terms too."""
    gradients = guess.gradients
    uses = gradients.live_uses(variable) if variable in gradients.uses else []
    sizes = {use.site.node: gradients.deltas[use.site.node].abs() for use in uses}
    uncancelled = replace(guess, gradients=replace(gradients, deltas=sizes), c=guess.c.abs())
    if not uses or (total := _weighted_sum(uncancelled, variable)) is None:
        return 0.0
    # Each cotangent rounds at random. Their sum, in float32 at least, may round all of them one way.
    return tolerance * sum(float(_norm(size)) for size in sizes.values()) + min(tolerance, 1e-4) * float(_norm(total))


def _tolerance(seed: Seed) -> float:
    """Llama's norms, for one, compute in float32 whatever the model's dtype."""
    return Tolerance.of(map(narrowest_behind, seed.outputs)).derivative


def _row_sizes(uses: Sequence[Use], deltas: Mapping[Any, Tensor]) -> dict[Place, Tensor]:
    @cache  # a layer's weight and bias have the same rows
    def sizes(node: Any, axes: tuple[int, ...]) -> Tensor:
        rows = in_rows(widened(deltas[node]).abs(), axes)  # several times as fast as torch's 1-norm
        return rows.reshape(len(rows), -1).sum(1)

    reached = (use for use in uses if use.site.node in deltas)
    return {use.place: sizes(use.site.node, tuple(use.formula.row_axes(use.site))) for use in reached}


def _fitting_layouts(before: dict[Place, Tensor], after: dict[Place, Tensor], c: Tensor, tolerance: float) -> Plan:
    def fits(place: Place, layout: Layout) -> Tensor:
        expected = c.abs().to(before[place])[:, None] * layout.rows(before[place], len(c))
        return (layout.rows(after[place], len(c)) - expected).abs().sum() <= max(tolerance, 0.01) * expected.sum()

    found = iter(read_together([fits(place, layout) for place in before for layout in Layout]))
    return {place: [layout for layout in Layout if next(found)] for place in before}


@contextmanager
def unless_formula_fails() -> Iterator[None]:
    """A formula may not suit some call of its operation, or this torch's node may keep other things."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        if is_machines_fault(error):
            raise


def _weighted_sum(guess: Guess, parameter: Tensor) -> Tensor | None:
    with unless_formula_fails():
        total = None
        for samples, dense in guess.gradients.dense(parameter):
            part = guess.c[samples].to(dense) @ dense
            total = part if total is None else total.add_(part)
        return total if total is not None and total.numel() == parameter.numel() else None
    return None


def _norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(widened(tensor))
    return norm
