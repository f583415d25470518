"""A model's output over a whole data set, batch by batch, with no loss."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, fields, is_dataclass

import torch
from torch import Tensor, nn

from gradserve_common.batches.reading import Use
from gradserve_curvature._data.batches import Batch, BatchReader, batches_in, in_data_set_order
from gradserve_curvature._data.calling import call
from gradserve_curvature._data.inputs import track_input
from gradserve_curvature._data.setting import Setting, placement
from gradserve_curvature._errors import DataError, ModelError, NotDifferentiableError, listed, warn
from gradserve_curvature._exact import take_inner_derivatives
from gradserve_curvature._model_state.buffers import ScratchBuffers
from gradserve_curvature._model_state.footprint import footprint
from gradserve_curvature._rules import RunAgain
from gradserve_curvature._sweep.step import Around, Step
from gradserve_curvature._sweep.sweep import batches_of, prepare_pass
from gradserve_curvature._tensors.finite import explain, is_finite_or_masked
from gradserve_curvature._tensors.parameters import select
from gradserve_curvature._tensors.trees import Tree, describe, labelled, leaves, map_leaves

Buffers = dict[str, Tensor] | None  # in train mode, as a training loop over the batches would leave them


@dataclass(frozen=True)
class BatchOutput:
    """What one batch gives.

    Args:
        output: The model's. None from `jacobian`.
        derivative: From `jvp` or `jacobian`.
        vectors: How many derivatives are stacked on the first axis, if any are.

    Examples:
        >>> of, results = DataOutput(nn.Linear(3, 2), torch.randn(8, 3)), []
        >>> buffers = forward(of, results.append)
        >>> results[0].output.shape
        torch.Size([8, 2])
    """

    output: Tree
    derivative: Tree = None
    vectors: int | None = None


OnBatch = Callable[[BatchOutput], None]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class DataOutput(Setting):
    """The output of `model` over `data`, for `forward`, `jvp` and `jacobian`.

    Each batch draws the random numbers, and meets the buffers, that it does in a `gradient` with the same options.

    Args:
        model: It runs in the mode that it is in, and is left as it was.
        data: One batch, or an iterable of batches. A batch's target is ignored.
        params: `fnmatch` patterns for what `jvp` moves. By default, every parameter that requires a gradient.
        track_input: Let the input require a gradient, for a model that differentiates with respect to it.
        seed: Batch i draws its random numbers from `seed` and `first_batch + i`.
        first_batch: The number of the first batch, if `data` continues other data.
        keep_generators: Put the global random generators back as they were.
        through: A module that wraps `model` and is called in its place. Names stay those of `model`.
        device: Where batches go. By default, where the model's weights are.
        dtype: What the batches' floats become. By default, that of the model's weights.
        autocast: Run the model under `torch.autocast` with this dtype.

    Examples:
        >>> of, results = DataOutput(nn.Linear(3, 2), torch.randn(8, 3)), []
        >>> buffers = forward(of, results.append)
        >>> results[0].output.shape
        torch.Size([8, 2])
    """

    track_input: bool

    def __init__(
        self,
        model: nn.Module,
        data: Tree,
        *,
        params: str | Sequence[str] | None = None,
        track_input: bool = False,
        seed: int = 0,
        first_batch: int = 0,
        keep_generators: bool = True,
        through: nn.Module | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        batches = in_data_set_order(batches_in(data, Use.INPUT))
        has_parameters = params is not None or any(parameter.requires_grad for parameter in model.parameters())
        parameters = select(model, params, {}) if has_parameters else {}
        device, dtype = placement(model, device, dtype)
        reader = BatchReader(model if through is None else through, device, dtype, autocast)
        super().__init__(
            model, batches, parameters, reader, seed, first_batch, keep_generators, device, dtype, autocast
        )
        object.__setattr__(self, "track_input", track_input)


def forward(of: DataOutput, on_batch: OnBatch) -> Buffers:
    """One pass over the data, which gives `on_batch` each batch's output. The model is left as it was.

    Args:
        of: The model and the data.
        on_batch: Is given a `BatchOutput` for each batch.

    Examples:
        >>> of, results = DataOutput(nn.Linear(3, 2), torch.randn(8, 3)), []
        >>> buffers = forward(of, results.append)
        >>> results[0].output.shape
        torch.Size([8, 2])
    """
    return OutputSweep(of, order=1).run(lambda step: BatchOutput(step.output), on_batch)


def can_outlast_the_pass(outputs: Sequence[Tensor]) -> bool:
    """Whether a later pass may differentiate these as its own. Ask during the pass, after their batch."""
    inner = take_inner_derivatives()  # which only this pass could audit
    return not inner.functions and not inner.unfollowed and footprint(outputs, ()).is_self_contained


class OutputSweep:
    """Autograd is on throughout: a model may use it in its own forward, and some layers compute otherwise without."""

    def __init__(
        self, of: DataOutput, *, order: int, by_input: bool = False, around_forward: Around = nullcontext
    ) -> None:
        self._of, self._order, self._by_input, self._around_forward = of, order, by_input, around_forward
        self._tracks_input = by_input or of.track_input
        self._reader, self._modules = of.reader, list(of.model.modules())
        self._scratch_buffers = ScratchBuffers(self._modules)

    def run(self, rule: Callable[[Step], BatchOutput], on_batch: OnBatch) -> Buffers:
        """`rule` is given each batch's step, whose `loss` only leads to the graphs of all outputs."""
        with ExitStack() as undo:
            prepare_pass(undo, self._of, self._scratch_buffers, self._modules, self._order)
            index = None
            for index, sent in enumerate(batches_of(self._of)):
                try:
                    on_batch(_detached(rule(self._step(sent, index))))
                except DataError as error:
                    error.in_batch(index)
                    raise
            if index is None:
                raise DataError("The data has no batches.", "Give a list or a DataLoader: a generator is spent.")
            trains = any(module.training for module in self._modules)
            return {name: buffer.detach() for name, buffer in self._of.model.named_buffers()} if trains else None

    def _step(self, sent: Tree, index: int) -> Step:
        def rerun() -> object:
            with ScratchBuffers(self._modules):
                return call(self._reader, *self._start(sent, index)[0].arguments())

        batch, inputs = self._start(sent, index)
        try:
            with self._around_forward():
                returned = call(self._reader, *batch.arguments())
        except RunAgain:
            self._scratch_buffers.reset()
            return self._step(sent, index)
        output = _plain(returned, "output")
        parts = dict(leaves(output))
        if not parts:
            raise ModelError(
                f"The model's output is {describe(returned)}, with no tensor.",
                "Return tensors from forward, alone or in tuples and mappings.",
            )
        if faulty := [name for name, part in labelled("output", parts).items() if not is_finite_or_masked(part)]:
            given = self._reader.read(sent, None).input
            raise explain(f"Batch {index} gives NaN or +inf in {listed(faulty)}", index, given, self._of.model, rerun)
        tracked = [part for part in parts.values() if part.requires_grad]
        root = sum((part.flatten()[:0].sum().real.cpu() for part in tracked), torch.zeros((), device="cpu"))
        return Step(index, root, [*self._of.parameters.values(), *inputs.values()], inputs, rerun, 1.0, batch, output)

    def _start(self, sent: Tree, index: int) -> tuple[Batch, dict[str, Tensor]]:
        batch = self._reader.read(sent, None)
        self._of.reseed(index)
        inputs = track_input(batch) if self._tracks_input else {}
        return batch, inputs if self._by_input else {}


class Reach:
    """The variables that the output depends on, in any batch."""

    def __init__(self) -> None:
        self._reached: dict[str, bool] = {}

    def note(self, names: Iterable[str], gradients: Sequence[Tensor | None]) -> None:
        for name, gradient in zip(names, gradients, strict=True):
            self._reached[name] = self._reached.get(name, False) or gradient is not None

    def warn(self) -> None:
        if names := [name for name, reached in self._reached.items() if not reached]:
            warn("unreached", f"The output does not reach {listed(names, 20)}: its derivative there is zero.")


def float_outputs(output: Tree) -> dict[str, Tensor]:
    """By path. Each is a view of its own, since a model may return one tensor twice."""
    parts = {path: y.view_as(y) for path, y in leaves(output) if y.is_floating_point() or y.is_complex()}
    if not parts:
        raise NotDifferentiableError(
            f"The model's output is {describe(output)}, with no floats: integers have no derivative.",
            "Return floating-point tensors from forward, such as the scores in place of their argmax.",
        )
    return parts


def _detached(result: BatchOutput) -> BatchOutput:
    output, derivative = map_leaves(lambda _, tensor: tensor.detach(), (result.output, result.derivative))
    return BatchOutput(output, derivative, result.vectors)


def _plain(node: Tree, path: str) -> Tree:
    """In tuples, lists and dicts. Any other object is left out of a mapping, and is None in a tuple."""
    if isinstance(node, Tensor):
        return node.to_dense()
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, Mapping):
        entries = ((key, item, _plain(item, f"{path}/{key}")) for key, item in node.items())
        return {key: plain for key, item, plain in entries if plain is not None or item is None}
    if isinstance(node, tuple | list):
        items = [_plain(item, f"{path}/{at}") for at, item in enumerate(node)]
        return items if isinstance(node, list) else tuple(items)
    if is_dataclass(node):
        return _plain({field.name: getattr(node, field.name) for field in fields(node)}, path)
    if getattr(getattr(node, "dtype", None), "kind", "O") in "biufc":  # NumPy's
        return torch.tensor(node)
    if not type(node).__name__.endswith("Cache"):  # which transformers return unasked
        warn("left_out", f"Left out {path}: it is {describe(node)}, not a tensor.")
    return None
