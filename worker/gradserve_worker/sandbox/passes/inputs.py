"""What is settled about a job's input before it runs, by watching one call of the model."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.text import listed
from gradserve_common.wire.modules.origins import is_library
from gradserve_common.wire.trees import Tree
from gradserve_curvature import DataError, DataLoss
from gradserve_worker.sandbox.faults.dispatch import tensors_in
from gradserve_worker.sandbox.loading.batches import Batches, with_float_inputs
from gradserve_worker.sandbox.loading.held_state import hold_state
from gradserve_worker.sandbox.loading.losses import batches_of, first_of_all
from gradserve_worker.sandbox.loading.model import LAYER_LIBRARIES
from gradserve_worker.sandbox.loading.tables.batches import TargetForm

# If one of these fails, it is not for being given integers.
TAKE_INDICES = frozenset(
    {"embedding", "embedding_bag", "one_hot", "__getitem__", "index_select", "gather", "scatter", "scatter_"}
    | {"cross_entropy", "nll_loss"}
)


def settled(loss: DataLoss, *, by_input: bool) -> DataLoss:
    """With its batches read as its model needs them, where their files leave that open."""
    return _settle_whole_numbers(_settle_table_targets(loss), by_input=by_input)


def _settle_table_targets(loss: DataLoss) -> DataLoss:
    """A column is shaped as the output if that has one number for each sample. Otherwise it holds labels."""
    batches = batches_of(loss)
    if loss.loss in (None, "model") or not any(file.is_table for _, file in batches.of_every_field()):
        return loss
    files = batches.of_every_field()
    if batches.job.request.result_as_data:  # an index, which is no batch
        files = (pair for pair in files if pair[0].field != "data")
    of_field, first = next(files)
    shapes: list[torch.Size] = []
    summed = loss.replace(loss="sum", loss_args=None, reduction=None, on_first_draw=None).batch_loss()
    restore = hold_state(loss.modules)
    try:
        batch = of_field.first(first)
        try:
            with warnings.catch_warnings(action="ignore"):
                shapes = [part.shape[1:] for part in summed(summed.read(batch)).output.values()]
        except Exception as error:  # the pass will say what is wrong, but knows nothing of columns
            if isinstance(error, DataError) and "layer" in error.details and first.is_table:
                error.advise(
                    f"The input has the columns {listed(batches.tables.names or [], 30)}. Choose with `columns`."
                )
                raise
    finally:
        restore()
    forms = {(): TargetForm.FLAT, (1,): TargetForm.COLUMN}
    if len(shapes) != 1 or shapes[0] not in forms:
        return loss
    batches = replace(batches, target_form=forms[shapes[0]])
    return loss.replace(data=batches, share_of=first_of_all(batches))


def _settle_whole_numbers(loss: DataLoss, *, by_input: bool) -> DataLoss:
    """JSON does not tell 1 from 1.0. They stay integers, unless the derivative or an operation needs floats."""
    batches = batches_of(loss)
    batch = _first_with_whole_numbers(batches)
    if batch is not None and (
        (by_input and not input_has_floats(loss, batch)) or _fails_in(loss, batch, _needs_floats)
    ):
        batches = replace(batches, inline_inputs_are_floats=True)
        return loss.replace(data=batches, share_of=first_of_all(batches))
    return loss


def differentiates_its_input(loss: DataLoss, batches: Batches) -> bool:
    """Such a model may count on its caller for `requires_grad`, which would stop others, as at `x.numpy()`."""
    homes = {getattr(module.forward, "__module__", None) or "" for module in loss.modules}
    has_unknown_layers = any(is_library(home) and not f"{home}.".startswith(LAYER_LIBRARIES) for home in homes)
    if not (has_unknown_layers or any("grad(" in file.text for file in batches.job.host.code.values())):
        return False
    batch = next(iter(batches))
    return input_has_floats(loss, batch) and _fails_in(loss, batch, lambda func, _: func is torch.autograd.grad)


def input_has_floats(loss: DataLoss, batch: Tree) -> bool:
    try:
        given = loss.batch_loss().read(batch).input
    except DataError:  # the pass will say what is wrong, and in which batch
        return False
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_in(given))


def _first_with_whole_numbers(batches: Batches) -> Tree:
    for of_field, file in batches.of_every_field():
        if file.inline is not None:
            with suppress(JobFailure):  # as above
                batch = of_field.first(file)
                pairs = zip(tensors_in(batch), tensors_in(with_float_inputs(batch)), strict=True)
                if any(sent is not converted for sent, converted in pairs):
                    return batch
    return None


def _needs_floats(func: Callable[..., Any], arguments: Tree) -> bool:
    return func.__name__ not in TAKE_INDICES and any(tensor.dtype is torch.int64 for tensor in tensors_in(arguments))


def _fails_in(loss: DataLoss, batch: Tree, is_sought: Callable[[Callable[..., Any], Tree], bool]) -> bool:
    """Whether a call of the model, which leaves no trace, ends at such an operation."""
    batch_loss = loss.replace(on_first_draw=None).batch_loss()
    restore, watch = hold_state(loss.modules), _FailureWatch()
    try:
        with warnings.catch_warnings(action="ignore"), watch:
            batch_loss(batch_loss.read(batch))
    except Exception:
        return watch.failed is not None and is_sought(*watch.failed)
    finally:
        restore()
    return False


class _FailureWatch(TorchFunctionMode):
    failed: tuple[Callable[..., Any], Tree] | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, ValueError):
            self.failed = func, (args, kwargs)
            raise
