"""A model's loss over a whole data set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from operator import length_hint
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradserve_common.batches.reading import Use
from gradserve_common.wire.loss_parameters import parameters_of
from gradserve_curvature._autograd.kernels import use_exact_kernels
from gradserve_curvature._data.batches import BatchReader, batches_in, in_data_set_order
from gradserve_curvature._data.cuts import Cut
from gradserve_curvature._errors import ModelError
from gradserve_curvature._loss.choice import choose_loss
from gradserve_curvature._loss.named import BatchLoss
from gradserve_curvature._loss.own import LossFunction, OwnLoss
from gradserve_curvature._loss.weights import Weighing
from gradserve_curvature._tensors.parameters import select
from gradserve_curvature._tensors.trees import Tree

Progress = Callable[[int], None]  # told after each batch how many are done


@dataclass(frozen=True)
class Derivative:
    """What one pass over the data gives."""

    loss: float
    loss_weight: float | None
    """What the mean divides by, so that results merge as Σ weight·result / Σ weight. None if they simply add up."""
    params: dict[str, Tensor]
    """By the names in `named_parameters()`. Empty with `wrt="input"`."""
    input: Tree = None
    """Nested like the input, with the batches joined on axis 0, on the CPU. None with `wrt="params"`."""
    buffers: dict[str, Tensor] | None = None
    """After a gradient in train mode, the buffers as a training loop over these batches would leave them."""
    vectors: int | None = None
    """With an `input`, how many products are stacked on the first axis, if any are."""
    unreached: Sequence[str] = ()
    """The parameters and inputs that the loss does not depend on, which have zeros."""


@dataclass(frozen=True)
class Pieces:
    """How many pieces each batch is cut into, and who is told of them. Neither is called for a trial, or with 1."""

    count: int
    after_each: Callable[[], None] | None = None
    on_output: Callable[[Tree], None] | None = None
    """Is given the model's output for each piece. These must then join on axis 0, which the trial checks too."""


_WHOLE = Pieces(1)


class DataLoss:
    """The loss of `model` over `data`, as a function of its parameters, its input or both.

    Args:
        data: One batch, or an iterable of batches. A batch is a tensor, a mapping or `(input, target)`.
        loss: A name such as "cross_entropy", one of torch's losses, or your own `loss(output, target)`.
        objective: In place of `loss`, your own `objective(model, batch)`.
        loss_args: Keyword arguments for one of torch's losses.
        reduction: How a loss of your own combines over batches: "mean" weighs them by their length, and "sum" adds
            them up. By default, as one batch of all the samples would.
        output_key: The part of a structured output that the loss reads.
        params: `fnmatch` patterns. By default, every parameter that requires a gradient.
        loss_params: Whether that default includes those that the loss holds itself, named as in `loss.temperature`.
        seed, first_batch: Batch i draws its random numbers from `seed` and `first_batch + i`.
        pieces: Cut each batch into so many, to save memory. Raises `UnsplittableError` if the answer could change.
        keep_generators: Put the global random generators back as they were. False saves 0.1 ms a pass.
        through: A module that wraps `model` and is called in its place. Names stay those of `model`.
        device, dtype: Where batches go, and what their floats become. By default, those of the model's weights.
        autocast: Run the model and the loss under `torch.autocast` with this dtype.
        share_of: If `data` is a share of a larger data set, the first batch of that. The shares' results then merge
            by their `loss_weight` for a loss of your own too.
        on_first_draw: Called if the model draws random numbers in its first batch, as dropout does.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Tree,
        loss: str | LossFunction | None = None,
        *,
        objective: LossFunction | None = None,
        loss_args: Mapping[str, Any] | None = None,
        reduction: Literal["mean", "sum"] | None = None,
        output_key: str | None = None,
        params: str | Sequence[str] | None = None,
        loss_params: bool = True,
        wrt: Literal["params", "input", "both"] = "params",
        seed: int = 0,
        first_batch: int = 0,
        pieces: int | Pieces = _WHOLE,
        keep_generators: bool = True,
        through: nn.Module | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        autocast: torch.dtype | None = None,
        share_of: Tree = None,
        on_first_draw: Callable[[], None] | None = None,
    ) -> None:
        if wrt not in ("params", "input", "both"):
            raise ModelError(f"wrt is {wrt!r}.", "Use 'params', 'input' or 'both'.")
        if wrt == "input" and params is not None:
            raise ModelError("params does not apply with wrt='input'.", "Leave it out, or use wrt='both'.")
        self.pieces = pieces if isinstance(pieces, Pieces) else Pieces(pieces)
        if not isinstance(self.pieces.count, int) or self.pieces.count < 1:
            raise ModelError(f"pieces is {self.pieces.count!r}.", "Give a whole number, 1 or more.")
        # By the derivative's order and the batch's number, so that only the first pass pays for the trials.
        self.proven_cuts: dict[tuple[int, int], tuple[list[tuple[str, torch.Size]], Cut | None]] = {}
        self.use = Use.of(loss, objective)
        self.model, self.batches = model, batches_in(data, self.use)
        if wrt != "params":  # the result has a row for each sample
            self.batches = in_data_set_order(self.batches)
        self.wrt, self.seed, self.first_batch, self.keep_generators = wrt, seed, first_batch, keep_generators
        held = (
            {}
            if params is None and not loss_params
            else parameters_of(loss, "loss", model) | parameters_of(objective, "objective", model)
        )
        self.parameters = {} if wrt == "input" else select(model, params, held)
        self.optional = frozenset(held if params is None else ())
        """Of the parameters, those that a result leaves out if the loss does not reach them, as a teacher's are not."""
        weights = chain(model.parameters(), model.buffers())
        weight = next((it for it in weights if it.is_floating_point()), None)
        self.device = torch.device(device) if device is not None else None if weight is None else weight.device
        self.dtype = dtype or (None if weight is None else weight.dtype)
        called = model if through is None else through
        self._reader = BatchReader(called, self.device, self.dtype, free_form=objective is not None)
        self._reader.autocast = self.autocast = autocast
        self._reader.on_first_draw = on_first_draw
        self._weighing, self._is_share = Weighing(share_of), share_of is not None
        self._choice = (loss, objective, loss_args or {}, reduction, output_key)
        self.forks_output = False
        self.batch_loss()  # so that a wrong option is refused now

    @property
    def modules(self) -> list[nn.Module]:
        """The model, what wraps it, and the loss if that is a module."""
        found = (self.model, self._reader.model, *self._choice[:2])
        return list(dict.fromkeys(it for it in found if isinstance(it, nn.Module)))

    @contextmanager
    def exact_kernels(self) -> Iterator[None]:
        """Torch's settings as `gradient` has them, for a caller who differentiates `batch_loss` itself."""
        with ExitStack() as undo:
            use_exact_kernels(undo, self.model.modules(), self.device, order=1)
            yield

    def batch_loss(self) -> BatchLoss:
        """The loss of one batch at a time, for one pass over the data."""
        chosen = choose_loss(self._reader, *self._choice)
        chosen.forks_output = self.forks_output
        if isinstance(chosen, OwnLoss):
            chosen.weighing, chosen.is_alone = self._weighing, self._is_one_batch
        return chosen

    def _is_one_batch(self) -> bool:
        # Not `len`, which a DataLoader over a stream refuses.
        return not self._is_share and length_hint(self.batches, 2) <= 1 and not isinstance(self.batches, Iterator)
