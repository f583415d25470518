"""The sums of a pass over the data, and the derivative that they come to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from gradserve_curvature._data.inputs import JoinedInputs
from gradserve_curvature._errors import DataError, listed, warn
from gradserve_curvature._loss.data_loss import DataLoss, Derivative
from gradserve_curvature._loss.metrics import require_same_metrics
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.state import State
from gradserve_curvature._tensors.sums import WeightedSums
from gradserve_curvature._tensors.trees import labelled, shaped_like


@dataclass(eq=False)
class Totals(State):
    """Over the batches so far. Nothing is divided until `result`, so the totals of shares of the data add up."""

    params: WeightedSums = field(default_factory=WeightedSums)
    inputs: JoinedInputs = field(default_factory=JoinedInputs)
    loss: float = 0.0
    weight: float = 0.0
    batches: int = 0
    is_mean: bool = False
    stack: int | None = None  # how many vectors each term is for
    metrics: dict[str, float] = field(default_factory=dict)

    def add(
        self, terms: list[Tensor | None], scale: float, loss: float, weight: float, metrics: Mapping[str, float] = {}
    ) -> None:
        """A batch's, or a piece's, terms for the parameters. Those for the input go to `inputs`."""
        self.params.add(terms, scale)
        self.loss += loss
        self.weight += weight
        self._add_metrics(metrics, scale)

    def _add_metrics(self, metrics: Mapping[str, float], scale: float) -> None:
        if self.metrics and metrics:
            require_same_metrics(self.metrics, metrics)
        for name, value in metrics.items():
            self.metrics[name] = self.metrics.get(name, 0.0) + scale * value

    def merge(self, later: "Totals") -> None:
        """Take in the totals of the batches that follow these."""
        if not later.batches:
            return
        if self.batches and (self.is_mean, self.stack) != (later.is_mean, later.stack):
            raise ValueError("These totals are of different losses, or of different numbers of vectors.")
        self.inputs.merge(later.inputs)
        self.params.merge(later.params)
        self.loss += later.loss
        self.weight += later.weight
        self._add_metrics(later.metrics, 1.0)
        self.batches += later.batches
        self.is_mean, self.stack = later.is_mean, later.stack

    def result(self, of: DataLoss, title: str, buffers: dict[str, Tensor] | None = None) -> Derivative:
        if not self.batches:
            raise DataError(
                "The data has no batches.", "Give a list or a DataLoader: a generator is spent after one pass."
            )
        weight = self.weight if self.is_mean else None
        if weight == 0 and not of.is_share:
            raise mean_over_nothing()
        divisor, axes = weight or 1.0, () if self.stack is None else (self.stack,)
        params, unreached = {}, []
        sums = self.params.divided_by(divisor, len(of.parameters))
        for (name, parameter), total in zip(of.parameters.items(), sums, strict=True):
            if total is None and name in of.optional:
                continue
            if total is None:
                unreached.append(name)
                total = parameter.new_zeros((*axes, *parameter.shape))
            params[name] = total.to(parameter.dtype).contiguous()
        inputs = self.inputs.divided_by(divisor, self.stack)
        if self.batches > 1 or of.pieces.count > 1:  # a sum of finite terms may overflow
            check_finite(title, [*params, *labelled("input", inputs)], [*params.values(), *inputs.values()])
        unreached += labelled("input", {path: rows for path, rows in inputs.items() if path not in self.inputs.reached})
        if not of.is_share:  # another share may reach them
            warn_of_unreached(unreached)
        nested = shaped_like(self.inputs.nesting, inputs)
        metrics = {name: total / divisor for name, total in self.metrics.items()}
        return Derivative(self.loss / divisor, weight, params, nested, buffers, self.stack, unreached, metrics)


def mean_over_nothing() -> DataError:
    return DataError(
        "The loss is a mean over nothing: every batch is empty, has only ignored labels, or weighs 0.",
        "Check the targets against ignore_index, the class weights and batch_weight.",
        loss_weight=0,
    )


def warn_of_unreached(names: list[str]) -> None:
    if names:
        warn("unreached", f"The loss does not reach {listed(names, 20)}: the result holds zeros there.")
