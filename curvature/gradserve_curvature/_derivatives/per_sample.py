"""The gradient of each sample's own loss.

By definition it takes one backward pass through the whole batch for each sample. Two cheaper ways are right only if
the samples do not interact: a formula for each layer, and running the samples one at a time. What they give is kept
for a variable only if Σ cᵢ·gᵢ is the gradient of Σ cᵢ·ℓᵢ for random c (Freivalds, 1977), so neither is trusted.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradserve_curvature._autograd.graphs import (
    custom_nodes,
    differentiate,
    through_grad_fields,
)
from gradserve_curvature._data.batches import in_data_set_order
from gradserve_curvature._data.cut_trial import may_come_from_cutting
from gradserve_curvature._data.sample_rows import by_sample
from gradserve_curvature._errors import UnsplittableError
from gradserve_curvature._loss.data_loss import DataLoss, Derivative, Progress
from gradserve_curvature._loss.own import OwnLoss
from gradserve_curvature._samples.gradients import SampleGradients, Seed
from gradserve_curvature._samples.losses import SampleLosses, loss_by_sample, sample_losses, warn_unless_added_up
from gradserve_curvature._samples.one_by_one import alone, cuts_into_samples, tolerance_of
from gradserve_curvature._samples.proof import Guess, find_gradients, matching, unless_formula_fails
from gradserve_curvature._samples.uses import Graph
from gradserve_curvature._sweep.pieces import sweep
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._tensors.trees import map_leaves

Stacks = dict[Tensor, Tensor]  # for a variable, its gradients with the samples on axis 0
_ROUNDS = 2  # of finding the layers. Where samples mix, more would be spent in vain.


def per_sample_gradient(of: DataLoss, progress: Progress | None = None) -> Derivative:
    """∇ℓᵢ for every sample in order, on the CPU: `params` has a new first axis, and row i of `input` is of ℓᵢ.

    `losses` has each ℓᵢ: the loss of sample i's rows of its batch's output, with that batch's dropout and statistics.

    Args:
        of: The loss, and what to differentiate with respect to.
        progress: Is told after each batch how many are done.

    Examples:
        >>> model, batch = nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2))
        >>> per_sample_gradient(DataLoss(model, batch, "mse")).params["weight"].shape
        torch.Size([8, 2, 3])
    """
    if of.pieces.count > 1 and isinstance(of.batch_loss(), OwnLoss):
        raise UnsplittableError("each sample's loss is your own, and is checked against that of its whole batch")
    of = loss_by_sample(of).variant(batches=in_data_set_order(of.batches))
    rule = _PerSample(of)
    result = sweep(of, rule).run(progress)
    params = {name: _joined(stacks) for name, stacks in rule.params.items() if name in result.params}
    inputs = map_leaves(lambda path, _: _joined(rule.inputs[path]), result.input)
    return replace(result, params=params, input=inputs, losses=_joined(rule.losses))


def _joined(stacks: list[Tensor]) -> Tensor:
    joined = stacks[0].contiguous() if len(stacks) == 1 else torch.cat(stacks)
    stacks.clear()
    return joined


class _PerSample:
    """Keeps the stacks, and gives the sweep their weighted sums to check."""

    title, order, stack, reads_output = "A sample's gradient", 1, None, True

    def __init__(self, of: DataLoss) -> None:
        self._of = of
        self.params: dict[str, list[Tensor]] = {name: [] for name in of.parameters}
        self.inputs: dict[str, list[Tensor]] = {}
        self.losses: list[Tensor] = []

    def __call__(self, step: Step) -> list[Tensor | None]:
        losses = sample_losses(self._of, step)
        warn_unless_added_up(losses)
        count = len(losses.values)
        stacks = _BatchGradients(self._of, step, losses).gradients() if count else {}
        if not step.is_trial:
            self.losses.append(losses.values.detach().cpu())
            for name, parameter in self._of.parameters.items():
                self.params[name].append(
                    stacks[parameter].cpu() if parameter in stacks else _zeros(parameter, count, *parameter.shape)
                )
            for path, tensor in step.inputs.items():
                rows = stacks[tensor].flatten(0, 1).cpu() if tensor in stacks else _zeros(tensor, *tensor.shape)
                self.inputs.setdefault(path, []).append(rows)
        inputs = set(step.inputs.values())
        return [_weighted(losses.shares, stacks[x], x in inputs) if x in stacks else None for x in step.variables]


class _BatchGradients:
    def __init__(self, of: DataLoss, step: Step, losses: SampleLosses) -> None:
        self._of, self._step, self._losses, self._count = of, step, losses, len(losses.values)
        self._inputs = set(step.inputs.values())
        for tensor in self._inputs:
            by_sample(tensor, self._count, "input")

    def gradients(self) -> Stacks:
        """Variables that the losses do not reach are left out."""
        values, variables = self._losses.values, self._step.variables
        if self._losses.apart is not None or self._count == 1:
            return self._one_by_one(self._losses.apart or [values[0]], variables)
        parameters, inputs = list(self._of.parameters.values()), list(self._step.inputs.values())
        seed, graph = Seed.of_losses(values), Graph([values])
        guess = find_gradients(seed, graph, self._of.model, parameters, inputs, _ROUNDS)
        deltas, truth = guess.gradients.deltas, guess.truth
        stacks = {tensor: self._rows(deltas[tensor]) for tensor in inputs if tensor in deltas}
        stacks = self._confirmed(stacks | _by_formulas(guess.gradients), guess)
        if left := [variable for variable in truth if variable not in stacks]:
            stacks |= self._confirmed(self._run_alone(left), guess)
        if left := [variable for variable in truth if variable not in stacks]:
            stacks |= self._one_by_one(values.unbind(), left)
        return stacks

    def _run_alone(self, variables: list[Tensor]) -> Stacks:
        cut = next(cuts_into_samples(self._step, self._count), None)
        try:
            terms = () if cut is None else alone(self._of, self._step, cut)
            return self._one_by_one((term.value for term in terms), variables)
        except Exception as error:
            if isinstance(error, UnsplittableError) or may_come_from_cutting(error):
                return {}
            raise

    def _one_by_one(self, losses: Iterable[Tensor], variables: Sequence[Tensor]) -> Stacks:
        stacks: Stacks = {}
        for sample, loss in enumerate(losses):
            for variable, gradient in self._pull_back(loss, variables).items():
                own = self._rows(gradient)[sample] if variable in self._inputs else gradient
                if variable not in stacks:
                    stacks[variable] = own.new_zeros((self._count, *own.shape))
                stacks[variable][sample] = own
        return stacks

    def _confirmed(self, stacks: Stacks, guess: Guess) -> Stacks:
        sums = {variable: _weighted(guess.c, stack, variable in self._inputs) for variable, stack in stacks.items()}
        confirmed = matching(sums, guess, max(tolerance_of(self._of).loss, 1e-11))
        return {variable: stack for variable, stack in stacks.items() if variable in confirmed}

    def _rows(self, gradient: Tensor) -> Tensor:
        return by_sample(gradient, self._count, "input")

    def _pull_back(self, loss: Tensor, variables: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        if custom_nodes(loss):
            gradients = through_grad_fields(loss, variables, self._of.model.parameters(), retain_graph=True)
        else:
            gradients = differentiate([loss], variables, retain_graph=True)
        return {variable: grad for variable, grad in zip(variables, gradients, strict=True) if grad is not None}


def _by_formulas(gradients: SampleGradients) -> Stacks:
    stacks = {}
    for parameter in gradients.uses:
        with unless_formula_fails():
            if parts := [dense.to(parameter.dtype) for _, dense in gradients.dense(parameter)]:
                stacks[parameter] = _joined(parts).view(gradients.count, *parameter.shape)
    return stacks


def _weighted(weights: Tensor, stack: Tensor, is_input: bool) -> Tensor:
    """The gradient of Σ weightᵢ·ℓᵢ, if the samples do not interact."""
    wide = widened(stack)
    if is_input:
        return (wide.movedim(0, -1) * weights.to(wide)).movedim(-1, 0).flatten(0, 1)
    return (weights.to(wide) @ wide.reshape(len(wide), wide.shape[1:].numel())).reshape(wide.shape[1:])


def _zeros(like: Tensor, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=like.dtype)
