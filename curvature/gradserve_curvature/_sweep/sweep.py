"""One pass over the data, which every derivative shares. It holds one batch and one graph at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from gradserve_curvature._autograd.graphs import refuse_if_underivable
from gradserve_curvature._autograd.kernels import use_exact_kernels
from gradserve_curvature._data.batches import Batch
from gradserve_curvature._data.inputs import track_input
from gradserve_curvature._data.setting import Setting
from gradserve_curvature._errors import DataError
from gradserve_curvature._exact import take_inner_derivatives
from gradserve_curvature._loss.data_loss import DataLoss, Derivative, Progress
from gradserve_curvature._model_state.buffers import ScratchBuffers
from gradserve_curvature._rules import RunAgain
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._sweep.step import Around, Rule, Step
from gradserve_curvature._sweep.totals import Totals
from gradserve_curvature._tensors.finite import check_finite, explain_loss
from gradserve_curvature._tensors.randomness import generators_kept, keep_loader_generators, reseed
from gradserve_curvature._tensors.trees import Tree, labelled, map_leaves


class Sweep:
    """A gradient lets the buffers move from batch to batch, as training does. Curvature starts each batch from the
    caller's buffers, so that it is one fixed matrix."""

    def __init__(self, of: DataLoss, rule: Rule, around_forward: Around | None = None) -> None:
        self._around_forward = around_forward
        self._of, self._rule, self._batch_loss = of, rule, of.batch_loss()
        self._modules = list(of.model.modules())
        self._scratch_buffers = ScratchBuffers(self._modules)
        self._audit = FunctionAudit()
        self.totals = Totals()
        self.bookmark: Bookmark | None = None
        self.moves_buffers = rule.order == 1

    def run(self, progress: Progress | None) -> Derivative:
        buffers = self.add_batches(progress)
        return self.totals.result(self._of, self._rule.title, buffers)

    def add_batches(self, progress: Progress | None) -> dict[str, Tensor] | None:
        """Add each batch to `totals`. Gives the buffers, if the pass moved them as training would."""
        with ExitStack() as undo:
            prepare_pass(undo, self._of, self._scratch_buffers, self._modules, self._rule.order)
            done_before = 0
            if self.bookmark is not None:
                self.totals = self.bookmark.open(self._of, self.totals, moves_buffers=self.moves_buffers)
                done_before = self.totals.batches
            totals = self.totals
            for index, sent in enumerate(self._batches()):
                if index < done_before:
                    self._pass_over(sent, index, is_last=index + 1 == done_before)
                    continue
                try:
                    self._add(sent, index)
                except DataError as error:
                    error.in_batch(index)
                    raise
                totals.batches += 1
                totals.is_mean, totals.stack = self._batch_loss.is_mean, self._rule.stack
                if progress is not None:
                    progress(index + 1)
                if self.bookmark is not None:
                    self.bookmark.after_batch(totals)
            trains = self.moves_buffers and any(module.training for module in self._modules)
            return {name: buffer.detach() for name, buffer in self._of.model.named_buffers()} if trains else None

    def _batches(self) -> Iterator[Tree]:
        return batches_of(self._of)

    def _pass_over(self, sent: Tree, index: int, *, is_last: bool) -> None:
        """A batch that an earlier run has added."""
        assert self.bookmark is not None
        if self._of.pieces.count > 1:  # the whole may not fit, and a model that runs in pieces keeps no marks
            if not index and not self._of.is_share:
                self._of.weighing.first_batch = sent
        elif index < self.bookmark.unwatched:
            self._step(sent, index, *self._start(sent, index))
        if is_last:
            self.bookmark.restore_buffers()

    def _add(self, sent: Tree, index: int) -> None:
        if not self.moves_buffers and index:
            self._scratch_buffers.reset()
        batch, inputs = self._start(sent, index)
        if inputs:
            self.totals.inputs.expect(batch, inputs)
        step, loss, weight = self._step(sent, index, batch, inputs)
        self._accumulate(step, self._derivatives(step), loss, weight)

    def _start(self, sent: Tree, index: int) -> tuple[Batch, dict[str, Tensor]]:
        batch = self._batch_loss.read(sent)
        self._of.reseed(index)
        return batch, {} if self._of.wrt == "params" else track_input(batch)

    def _step(self, sent: Tree, index: int, batch: Batch, inputs: dict[str, Tensor]) -> tuple[Step, float, float]:
        """The forward pass, and what it adds to the sum of the losses and to that of their weights."""
        of = self._of

        def rerun() -> object:
            with ScratchBuffers(self._modules):
                return of.batch_loss()(self._start(sent, index)[0])

        take_inner_derivatives()  # those of the last batch's backward pass
        try:
            with nullcontext() if self._around_forward is None else self._around_forward():
                term = self._batch_loss(batch)
        except RunAgain:
            self._scratch_buffers.reset()
            return self._step(sent, index, *self._start(sent, index))
        value = term.value.item()
        if not math.isfinite(value):
            raise explain_loss(value, index, sent, of.model, rerun)
        variables, moved = [*of.parameters.values(), *inputs.values()], partial(self._moved, sent, index)
        output = term.output if self._rule.reads_output else None
        step = Step(
            index, term.value, variables, inputs, rerun, term.scale, batch, output, moved=moved, metrics=term.metrics
        )
        if self._rule.order == 1:  # a product has an audit of its own, which lasts as long as its matrix
            self._audit.check_inner(step)
        return step, term.scale * value, term.weight

    @contextmanager
    def _moved(self, sent: Tree, index: int, shifts: Sequence[Tensor]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        of = self._of
        with ScratchBuffers(self._modules), ExitStack() as back:
            batch, inputs = self._start(sent, index)
            _move_input(batch, inputs, shifts[len(of.parameters) :])
            for parameter, shift in zip(of.parameters.values(), shifts, strict=False):
                back.callback(setattr, parameter, "data", parameter.data)
                parameter.data = parameter.data + shift
            yield of.batch_loss()(batch).value, [*of.parameters.values(), *inputs.values()]

    def _derivatives(self, step: Step) -> list[Tensor | None]:
        terms = self._rule(step)
        check_finite(self._rule.title, [*self._of.parameters, *labelled("input", step.inputs)], terms, step.index)
        return terms

    def _accumulate(
        self, step: Step, terms: list[Tensor | None], loss: float, weight: float, repeated: frozenset[str] = frozenset()
    ) -> None:
        count = len(self._of.parameters)
        self.totals.add(terms[:count], step.scale, loss, weight, step.metrics)
        if step.inputs:
            self.totals.inputs.add(step.inputs, terms[count:], step.scale, self._rule.stack, repeated)


def prepare_pass(undo: ExitStack, of: Setting, buffers: ScratchBuffers, modules: list[nn.Module], order: int) -> None:
    """Until `undo` closes, the model is ready for derivatives of that order."""
    undo.push(_refuse_if_underivable)
    track_parameters(undo, of)
    undo.enter_context(torch.enable_grad())
    if of.keep_generators:
        undo.enter_context(generators_kept(of.device))
    undo.enter_context(buffers)
    use_exact_kernels(undo, modules, of.device, order)
    if order > 1:
        keep_loader_generators(undo, of.batches)


def batches_of(of: Setting) -> Iterator[Tree]:
    # A loader then shuffles and augments alike in every pass.
    if not isinstance(of.batches, Sequence | Iterator):
        reseed(of.device, of.seed, -1)
    return iter(of.batches)


def track_parameters(undo: ExitStack, of: Setting) -> None:
    """Until `undo` closes, autograd can differentiate by the chosen parameters, frozen or not."""
    if torch.is_inference_mode_enabled():
        undo.enter_context(torch.inference_mode(False))
    for parameter in of.parameters.values():
        if not parameter.requires_grad:
            undo.callback(parameter.requires_grad_().requires_grad_, False)


def _move_input(batch: Batch, tracked: dict[str, Tensor], shifts: Sequence[Tensor]) -> None:
    if by_path := dict(zip(tracked, shifts, strict=True)):
        batch.input = map_leaves(lambda path, part: part + by_path[path] if path in by_path else part, batch.input)


def _refuse_if_underivable(_: object, error: BaseException | None, __: object) -> None:
    """The user's own code may be the one that asks torch for a derivative that it lacks."""
    if isinstance(error, RuntimeError):
        refuse_if_underivable(error)
