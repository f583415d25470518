"""A pass over the data that holds the graph of only a piece of a batch at a time, and gives the same answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradserve_curvature._autograd.reductions import reductions_in, selects_entries
from gradserve_curvature._data.batches import Batch
from gradserve_curvature._data.cut_trial import Share, Tolerance, find_cut, may_come_from_cutting
from gradserve_curvature._data.cuts import Cut, count_samples
from gradserve_curvature._errors import UnsplittableError
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.model_loss import ModelLoss
from gradserve_curvature._loss.own import FunctionLoss, ObjectiveLoss
from gradserve_curvature._loss.trial import Basis, Trial
from gradserve_curvature._loss.weights import length_of
from gradserve_curvature._model_state.side_effects import no_draws, no_traces, refuse_known_layers
from gradserve_curvature._sweep.full_size import refuse_if_size_matters
from gradserve_curvature._sweep.step import Around, Rule, Step
from gradserve_curvature._sweep.sweep import Sweep
from gradserve_curvature._sweep.widening import narrowest_behind
from gradserve_curvature._tensors.forks import with_tensors
from gradserve_curvature._tensors.trees import Tree, leaves

# By the batch's number: its shapes, and the cut that its trials allowed.
ProvenCuts = dict[int, tuple[list[tuple[str, torch.Size]], Cut | None]]


def sweep(of: DataLoss, rule: Rule, around_forward: Around | None = None, proven: ProvenCuts | None = None) -> Sweep:
    """Passes that share `proven` pay only once for the trials of their cuts."""
    if of.pieces.count == 1:
        return Sweep(of, rule, around_forward)
    return PiecewiseSweep(of, rule, around_forward, {} if proven is None else proven)


class PiecewiseSweep(Sweep):
    def __init__(self, of: DataLoss, rule: Rule, around_forward: Around | None, proven: ProvenCuts) -> None:
        super().__init__(of, rule, around_forward)
        self._proven = proven
        self._computed_in: set[torch.dtype] = set()  # the narrowest of each trial, which a cast may have chosen

    def _add(self, sent: Tree, index: int) -> None:
        if not self.moves_buffers and index:
            self._scratch_buffers.reset()
        if count_samples(sent) < 2:
            self._add_pieces(sent, index, None)
            return
        refuse_known_layers(self._of.model)
        with no_traces(self._of.model):
            shapes = [(path, tensor.shape) for path, tensor in leaves(sent)]
            known_shapes, cut = self._proven.get(index, (None, None))
            if known_shapes == shapes:
                self._add_pieces(sent, index, cut)
            else:
                self._proven[index] = shapes, self._prove_and_add(sent, index)

    def _prove_and_add(self, sent: Tree, index: int) -> Cut | None:
        of, count = self._of, self._of.pieces.count
        self._refuse_own_loss(sent)
        tolerance = partial(self._tolerance, sent)
        with no_traces(of.model):
            cut = find_cut(sent, count, partial(self._try, sent, index), tolerance)
        if cut is None:
            self._add_pieces(sent, index, None)
            return None
        piece = cut.pieces(count)[-1]
        run_piece, run_whole = (partial(self._run_model, samples) for samples in (cut.take(sent, piece), sent))
        refuse_if_size_matters(of.model, run_piece, run_whole, cut.samples / len(piece))
        if isinstance(self._batch_loss, FunctionLoss):
            self._prove_on_joined_outputs(self._batch_loss, sent, index, cut, tolerance())
        # The trial saw only a few samples. A second cut tries them all, at about the real size, for a forward pass.
        dealt = [self._loss_of(cut.take(sent, chosen), index) for chosen in cut.dealt(count + 1)]
        if not tolerance().same_loss(self._add_pieces(sent, index, cut), dealt):
            raise UnsplittableError(f"the loss of batch {index} depends on which samples share a piece")
        return cut

    def _tolerance(self, sent: Tree) -> Tolerance:
        of = self._of
        dtypes = [parameter.dtype for parameter in of.model.parameters()]
        given = [of.dtype, of.autocast, *dtypes] if of.dtype else [x.dtype for _, x in leaves(sent)]
        return Tolerance.of([*given, *self._computed_in])

    def _refuse_own_loss(self, sent: Tree) -> None:
        loss = self._batch_loss
        if isinstance(loss, ObjectiveLoss):
            raise UnsplittableError("an objective may compare any of a batch's samples, and cannot be given them apart")
        if isinstance(loss, FunctionLoss) and loss.reduction != "sum":
            raise UnsplittableError("the loss is a mean of your own, so what a piece weighs in it is unknown")
        if isinstance(loss, ModelLoss):
            batch = loss.read(sent)
            if loss.labels_scored(batch) is None or batch.weight is not None:
                raise UnsplittableError("the model computes its own loss, and what a piece weighs in that is unknown")

    def _run_model(self, sent: Tree) -> None:
        loss = self._batch_loss
        batch = loss.read(sent)
        args, kwargs = loss.arguments(batch) if isinstance(loss, ModelLoss) else batch.arguments()
        with loss.reader.running():
            loss.reader.model(*args, **kwargs)

    def _prove_on_joined_outputs(
        self, loss: FunctionLoss, sent: Tree, index: int, cut: Cut, tolerance: Tolerance
    ) -> None:
        """A loss may mix samples only in a large batch, as one of the 2,048 hardest does. So it gets the whole."""
        pieces = cut.pieces(self._of.pieces.count)
        apart = []
        for chosen in pieces:
            with self._drawing_nothing(index):
                batch = self._start(cut.take(sent, chosen), index)[0]
                output = with_tensors(lambda y: y.detach().requires_grad_(y.requires_grad), loss.output_of(batch))
            apart.append(loss.on_rows(output, batch.target, len(chosen)))
        joined = apart[0]
        try:
            joined.rows = [torch.cat(column) for column in zip(*(piece.rows for piece in apart), strict=True)]
            del apart
            with loss.leaving_no_trace():
                adds_up = Trial(joined, None, tolerance, [len(chosen) for chosen in pieces]).fits(Basis.SUM)
        except Exception as error:
            if not may_come_from_cutting(error):
                raise
            adds_up = False
        if not adds_up:
            raise UnsplittableError("the loss of a batch's outputs together is not the sum of its pieces' losses")

    def _step(self, sent: Tree, index: int, batch: Batch, inputs: dict[str, Tensor]) -> tuple[Step, float, float]:
        step, loss, weight = super()._step(sent, index, batch, inputs)
        if isinstance(self._batch_loss, ModelLoss):
            terms = reductions_in(step.loss, length_of(batch))
            is_plain = all(term.count == weight or (term.is_sum and term.is_certain) for term in terms)
            if not is_plain or selects_entries(step.loss):
                raise UnsplittableError("the model's own loss is not just that of each of its labels")
        return step, loss, weight

    def _add_pieces(self, sent: Tree, index: int, cut: Cut | None) -> list[tuple[float, float]]:
        if cut is None:
            return [self._add_piece(sent, index, None, is_first=True, is_last=True)]
        losses = []
        for chosen in cut.pieces(self._of.pieces.count):
            with self._drawing_nothing(index):
                piece = cut.take(sent, chosen)
                losses.append(
                    self._add_piece(piece, index, cut, is_first=not chosen.start, is_last=chosen.stop == cut.samples)
                )
        return losses

    def _add_piece(
        self, piece: Tree, index: int, cut: Cut | None, *, is_first: bool, is_last: bool
    ) -> tuple[float, float]:
        pieces = self._of.pieces
        batch, inputs = self._start(piece, index)
        whole = frozenset[str]() if cut is None else cut.whole_inputs(batch)
        if inputs:
            self.totals.inputs.expect(batch, inputs)
        with self._first_output() as outputs:
            step, loss, weight = self._step(piece, index, batch, inputs)
        terms = self._derivatives(step if is_last else replace(step, recurring=whole))
        self._accumulate(step, terms, loss, weight, frozenset() if is_first else whole)
        if pieces.on_output is not None and outputs:
            pieces.on_output(outputs[0])
        if pieces.after_each is not None:
            pieces.after_each()
        return loss, weight

    def _try(self, sent: Tree, index: int, cut: Cut, chosen: range) -> Share:
        piece = cut.take(sent, chosen)
        with self._drawing_nothing(index):
            batch, inputs = self._start(piece, index)
            whole = cut.whole_inputs(batch)
            with self._first_output() as outputs:
                step, loss, weight = self._step(piece, index, batch, inputs)
            self._computed_in.add(narrowest_behind(step.loss))
            terms = self._derivatives(replace(step, is_trial=True))
        count = len(self._of.parameters)
        by_input = dict(zip(inputs, terms[count:], strict=True))
        return Share(
            loss,
            weight,
            step.scale,
            summed=[*terms[:count], *(term for path, term in by_input.items() if path in whole)],
            joined=[term for path, term in by_input.items() if path not in whole],
            outputs=[output.detach() for _, output in leaves(outputs)],
            axis=0 if self._rule.stack is None else 1,
        )

    def _loss_of(self, piece: Tree, index: int) -> tuple[float, float]:
        # With a graph, since without one torch's transformers take a path that gives other values at padding.
        with self._drawing_nothing(index):
            term = self._batch_loss(self._start(piece, index)[0])
        return term.scale * term.value.item(), term.weight

    @contextmanager
    def _drawing_nothing(self, index: int) -> Iterator[None]:
        self._of.reseed(index)  # as `_start` will
        with no_draws(self._of.device):
            yield

    @contextmanager
    def _first_output(self) -> Iterator[list[Tree]]:
        outputs: list[Tree] = []
        if self._of.pieces.on_output is None:
            yield outputs
            return
        with self._batch_loss.reader.model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            yield outputs
        del outputs[1:]
