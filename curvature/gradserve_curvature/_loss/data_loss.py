"""A model's loss over a whole data set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import length_hint
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradserve_common.batches.reading import Use
from gradserve_common.wire.loss_parameters import parameters_of
from gradserve_curvature._autograd.kernels import use_exact_kernels
from gradserve_curvature._data.batches import BatchReader, batches_in, in_data_set_order
from gradserve_curvature._data.setting import Setting, placement
from gradserve_curvature._errors import ModelError
from gradserve_curvature._loss.choice import choose_loss
from gradserve_curvature._loss.named import BatchLoss
from gradserve_curvature._loss.own import FunctionLoss, LossFunction, OwnLoss
from gradserve_curvature._loss.weights import Weighing
from gradserve_curvature._tensors.forks import forked
from gradserve_curvature._tensors.parameters import select
from gradserve_curvature._tensors.trees import Tree, map_leaves

Progress = Callable[[int], None]  # told after each batch how many are done


@dataclass(frozen=True)
class Derivative:
    """What one pass over the data gives.

    Examples:
        >>> model, batch = nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2))
        >>> result = gradient(DataLoss(model, batch, "mse", wrt="both"))
        >>> list(result.params), result.input.shape, result.loss_weight == 16
        (['weight', 'bias'], torch.Size([8, 3]), True)
    """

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
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Those of an objective, combined over the batches as the loss is."""
    losses: Tensor | None = None
    """With per-sample gradients, each sample's own loss."""


@dataclass(frozen=True)
class Pieces:
    """How many pieces each batch is cut into, and who is told of them. Neither is called for a trial, or with 1.

    Args:
        count: How many pieces.
        after_each: Is called after each piece.
        on_output: Is given the model's output for each piece. These must then join on axis 0, which the trial checks.

    Examples:
        >>> model, batch = nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2))
        >>> outputs = []
        >>> result = gradient(DataLoss(model, batch, "mse", pieces=Pieces(2, on_output=outputs.append)))
        >>> [len(output) for output in outputs]
        [4, 4]
    """

    count: int
    after_each: Callable[[], None] | None = None
    on_output: Callable[[Tree], None] | None = None


_WHOLE = Pieces(1)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class DataLoss(Setting):
    """The loss of `model` over `data`, as a function of its parameters, its input or both.

    It is frozen: `replace` and `with_data` give another.

    Args:
        model: It runs in the mode that it is in, and is left as it was.
        data: One batch, or an iterable of batches. A batch is a tensor, a mapping or `(input, target)`.
        loss: A name such as "cross_entropy" or "causal_lm", one of torch's losses, or your own `loss(output, target)`.
        objective: In place of `loss`, your own `objective(model, batch)`. It gives the loss, or `(loss, metrics)`.
        loss_args: Keyword arguments for one of torch's losses. "cross_entropy" also takes `class_axis`.
        reduction: With "sum", a named loss adds up over the data. A loss of your own combines over batches by it:
            "mean" weighs them by their length, and "sum" adds them up. By default, as one batch of them all would.
        output_key: The part of a structured output that the loss reads.
        params: `fnmatch` patterns. By default, every parameter that requires a gradient.
        loss_params: Whether that default includes those that the loss holds itself, named as in `loss.temperature`.
        wrt: Differentiate with respect to the "params", the "input" or "both".
        seed: Batch i draws its random numbers from `seed` and `first_batch + i`.
        first_batch: The number of the first batch, if `data` continues other data.
        pieces: Cut each batch into so many, to save memory. Raises `UnsplittableError` if the answer could change.
        keep_generators: Put the global random generators back as they were. False saves 0.1 ms a pass.
        through: A module that wraps `model` and is called in its place. Names stay those of `model`.
        device: Where batches go. By default, where the model's weights are.
        dtype: What the batches' floats become. By default, that of the model's weights.
        autocast: Run the model and the loss under `torch.autocast` with this dtype.
        share_of: If `data` is a share of a larger data set, the first batch of that. The shares' results then merge
            by their `loss_weight` for a loss of your own too.
        on_first_draw: Called if the model draws random numbers in its first batch, as dropout does.

    Examples:
        >>> model, batch = nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2))
        >>> loss = DataLoss(model, batch, "mse")
        >>> list(loss.parameters), list(loss.replace(params="bias").parameters)
        (['weight', 'bias'], ['bias'])
    """

    loss: str | LossFunction | None
    objective: LossFunction | None
    loss_args: Mapping[str, Any]
    reduction: Literal["mean", "sum"] | None
    output_key: str | None
    wrt: Literal["params", "input", "both"]
    pieces: Pieces
    optional: frozenset[str]
    """Of the parameters, those that a result leaves out if the loss does not reach them, as a teacher's are not."""
    weighing: Weighing
    arguments: Mapping[str, Any]
    """As the constructor was given them."""
    forks_output: bool = False  # see `BatchLoss`
    loss_reads_copies: bool = False  # so that a step holds the output and the target as they were before the loss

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
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        if wrt not in ("params", "input", "both"):
            raise ModelError(f"wrt is {wrt!r}.", "Use 'params', 'input' or 'both'.")
        if wrt == "input" and params is not None:
            raise ModelError("params does not apply with wrt='input'.", "Leave it out, or use wrt='both'.")
        pieces = pieces if isinstance(pieces, Pieces) else Pieces(pieces)
        if not isinstance(pieces.count, int) or pieces.count < 1:
            raise ModelError(f"pieces is {pieces.count!r}.", "Give a whole number, 1 or more.")
        batches = batches_in(data, Use.of(loss, objective))
        if wrt != "params":  # the result has a row for each sample
            batches = in_data_set_order(batches)
        held: dict[str, Tensor] = {}
        if params is not None or loss_params:
            held |= parameters_of(loss, "loss", model) | parameters_of(objective, "objective", model)
        parameters = {} if wrt == "input" else select(model, params, held)
        called = model if through is None else through
        device, dtype = placement(model, device, dtype)
        reader = BatchReader(called, device, dtype, autocast, objective is not None, on_first_draw)
        super().__init__(
            model, batches, parameters, reader, seed, first_batch, keep_generators, device, dtype, autocast
        )
        self._initialise(loss=loss, objective=objective, loss_args=loss_args or {}, reduction=reduction)
        self._initialise(output_key=output_key, wrt=wrt, pieces=pieces, arguments=arguments)
        self._initialise(optional=frozenset(held if params is None else ()), weighing=Weighing(share_of))
        self.batch_loss()  # so that a wrong option is refused now

    def replace(self, **changes: Any) -> "DataLoss":
        """The loss that the constructor gives with these of its arguments changed."""
        return DataLoss(**{**self.arguments, **changes})

    def with_data(self, data: Tree) -> "DataLoss":
        """The same loss over other data."""
        return self.replace(data=data)

    def variant(self, **fields: Any) -> "DataLoss":
        """For this library's own passes. Unlike `replace` it sets fields, and neither chooses nor checks anew."""
        other = object.__new__(DataLoss)
        other._initialise(**{**vars(self), **fields})
        return other

    def _initialise(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @property
    def modules(self) -> list[nn.Module]:
        """The model, what wraps it, and the loss if that is a module."""
        found = (self.model, self.reader.model, self.loss, self.objective)
        return list(dict.fromkeys(candidate for candidate in found if isinstance(candidate, nn.Module)))

    @property
    def is_share(self) -> bool:
        """Of a larger data set. It may then weigh 0."""
        return self.arguments["share_of"] is not None

    @contextmanager
    def exact_kernels(self) -> Iterator[None]:
        """Torch's settings as `gradient` has them, for a caller who differentiates `batch_loss` itself."""
        with ExitStack() as undo:
            use_exact_kernels(undo, self.model.modules(), self.device, order=1)
            yield

    def batch_loss(self) -> BatchLoss:
        """The loss of one batch at a time, for one pass over the data."""
        chosen = choose_loss(self.reader, self.loss, self.objective, self.loss_args, self.reduction, self.output_key)
        chosen.forks_output = self.forks_output
        if isinstance(chosen, OwnLoss):
            chosen.weighing, chosen.is_alone = self.weighing, self._is_one_batch
        if self.loss_reads_copies and isinstance(chosen, FunctionLoss):
            chosen.loss = partial(_on_copies, chosen.loss)
        return chosen

    def _is_one_batch(self) -> bool:
        # Not `len`, which a DataLoader over a stream refuses.
        return not self.is_share and length_hint(self.batches, 2) <= 1 and not isinstance(self.batches, Iterator)


def _on_copies(loss: LossFunction, output: Tree, target: Tree) -> Tensor:
    return loss(forked(output)[0], map_leaves(lambda _, tensor: tensor.clone(), target))
