"""Running a batch's samples through the model one at a time. The caller checks that this changed nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gradserve_curvature._data.batches import Batch
from gradserve_curvature._data.cut_trial import Tolerance
from gradserve_curvature._data.cuts import Cut, possible_cuts
from gradserve_curvature._data.labels import IGNORED_LABEL
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.model_loss import ModelLoss
from gradserve_curvature._loss.named import Term
from gradserve_curvature._loss.own import OwnLoss
from gradserve_curvature._model_state.buffers import ScratchBuffers
from gradserve_curvature._model_state.side_effects import no_draws, refuse_known_layers
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.trees import Tree, map_leaves


def tolerance_of(of: DataLoss, *others: torch.dtype) -> Tolerance:
    return Tolerance.of([of.dtype, of.autocast, *others, *(parameter.dtype for parameter in of.parameters.values())])


def cuts_into_samples(step: Step, count: int) -> Iterator[Cut]:
    return (cut for cut in possible_cuts(step.batch.sent) if cut.samples == count)


def alone(of: DataLoss, step: Step, cut: Cut) -> Iterator[Term]:
    """Each sample's loss from a forward pass of its own, differentiable by the step's variables.

    Raises `UnsplittableError` if a layer is known to mix samples, or if anything draws random numbers.
    """
    refuse_known_layers(of.model)
    tracked = map_leaves(lambda path, tensor: step.inputs.get(path, tensor), step.batch.input)
    sent = replace(step.batch, input=tracked).as_sent()
    with no_draws(of.device):
        first = _loss_of(of, step, cut.take(sent, range(1)))
    yield first
    for sample in range(1, cut.samples):
        yield _loss_of(of, step, cut.take(sent, range(sample, sample + 1)))


def _loss_of(of: DataLoss, step: Step, sent: Tree) -> Term:
    loss = of.batch_loss()
    batch = loss.read(sent)
    if of.wrt != "params":  # reading has cut the input off from the batch's
        batch.input = map_leaves(lambda _, tensor: tensor.clone(), _input_in(sent, step.batch))
    batch.weight = None
    if isinstance(loss, OwnLoss):
        loss.is_alone, loss.is_one_sample = lambda: True, True
    if isinstance(loss, ModelLoss) and loss.reduction == "mean" and _labels_in(step.batch) == step.scale:
        batch.weight = _labels_in(batch)  # the whole batch is the better evidence of whether labels are shifted
    with ScratchBuffers(of.model.modules()):
        return loss(batch)


def _labels_in(batch: Batch) -> int | None:
    return int((batch.target != IGNORED_LABEL).sum()) if isinstance(batch.target, Tensor) else None


def _input_in(sent: Tree, like: Batch) -> Tree:
    if like.input_key is not None:
        return sent[like.input_key]
    return {key: sent[key] for key in like.input} if isinstance(sent, Mapping) else sent
