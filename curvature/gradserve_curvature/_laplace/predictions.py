"""The output of the model made linear in its weights: its mean is f(x), and its variance the diagonal of J·P⁻¹·Jᵀ."""

from collections.abc import Callable, Iterator
from itertools import islice
from operator import length_hint

import torch
from torch import Tensor

from gradserve_curvature._data.calling import read_by_loss
from gradserve_curvature._data.cuts import count_samples
from gradserve_curvature._data.sample_rows import rows_of_samples, sample_count
from gradserve_curvature._errors import DataError, ModelError
from gradserve_curvature._laplace.structures import Fitted
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._samples.unit_seeds import unit_seeds
from gradserve_curvature._sweep.outputs import BatchOutput, DataOutput, OutputSweep
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._tensors.trees import Tree

MOST_OUTPUTS = 10_000  # of one sample. Each takes a backward pass.


def outputs_on(of: DataLoss, inputs: Tree) -> DataOutput:
    options = {name: of.arguments[name] for name in ("params", "seed", "keep_generators", "through", "device", "dtype")}
    return DataOutput(of.model, inputs, autocast=of.autocast, **options)


def check_inputs(of: DataLoss, inputs: DataOutput) -> None:
    """Before the fit, which may take hours."""
    if not isinstance(inputs.batches, Iterator):
        first = outputs_on(of, islice(inputs.batches, 1))
        _over(first, lambda step: BatchOutput(_output(of, step)), lambda _: None)


def predicted(
    of: DataLoss, inputs: DataOutput, fit: Fitted, scale: float, prior: float, progress: Callable[[str, int, int], None]
) -> tuple[Tensor, Tensor]:
    """The mean and the variance, where P is `scale` times the fitted GGN, plus `prior`."""
    counts, means, variances = list[int](), list[Tensor](), list[Tensor]()

    def predict(step: Step) -> BatchOutput:
        output, count = _output(of, step), sample_count(step.batch)
        counts.append(count)
        variance = torch.zeros_like(widened(output.detach()))
        if output.requires_grad and output.numel():
            fit.prepare(output, count, step.index)
            squares = [fit.inverse_squares(seed, prior / scale) for seed in unit_seeds(output, count)]
            variance = (torch.stack(squares, 1) / scale).to(variance).view(output.shape)
        check_finite("The variance", ["the output"], [variance], step.index)
        return BatchOutput(widened(output), variance)

    def keep(found: BatchOutput) -> None:
        means.append(found.output.cpu())
        variances.append(found.derivative.cpu())
        progress("batches of inputs", len(means), max(len(means), length_hint(inputs.batches)))

    _over(inputs, predict, keep)
    axes = _axes_with_samples(of, counts, means)
    return _joined(means, counts, axes), _joined(variances, counts, axes)


def _axes_with_samples(of: DataLoss, counts: list[int], outputs: list[Tensor]) -> int:
    """Of the output for several samples. `squeeze()` leaves a lone sample's without their axis."""
    if several := [output for count, output in zip(counts, outputs, strict=True) if count > 1]:
        return several[0].ndim
    if outputs[0].shape[:1] == (1,):
        return outputs[0].ndim
    # The first axis is a sample's own, or else its rows, as in a model that flattens them. The data can tell.
    if batch := list(islice((sent for sent in of.batches if count_samples(sent) > 1), 1)):
        axes: list[int] = []
        sweep = OutputSweep(outputs_on(of, batch), order=1)
        sweep.run(lambda step: BatchOutput(_output(of, step)), lambda found: axes.append(found.output.ndim))
        return axes[0]
    return outputs[0].ndim + 1 if outputs[0].ndim < 2 else outputs[0].ndim


def _joined(parts: list[Tensor], counts: list[int], axes: int) -> Tensor:
    parts = [part[None] if count == 1 and part.ndim < axes else part for count, part in zip(counts, parts, strict=True)]
    for index, part in enumerate(parts):
        if part.shape[1:] != parts[0].shape[1:]:
            raise DataError(
                f"In the inputs: Batch {index}: The output has shape {tuple(part.shape)}, and that of the first batch "
                f"{tuple(parts[0].shape)}.",
                "Pad the inputs to one shape, so that they can be joined.",
                field="inputs",
            )
    return torch.cat(parts)


def _over(inputs: DataOutput, rule: Callable[[Step], BatchOutput], keep: Callable[[BatchOutput], None]) -> None:
    try:
        OutputSweep(inputs, order=1).run(rule, keep)
    except DataError as error:
        raise DataError(f"In the inputs: {error.message}", error.hint, field="inputs") from error


def _output(of: DataLoss, step: Step) -> Tensor:
    output: Tensor = read_by_loss(step.output, of.output_key)
    if not isinstance(output, Tensor) or not output.numel():  # the fit has words for the first
        return output
    if (entries := rows_of_samples(output, sample_count(step.batch)).shape[1]) > MOST_OUTPUTS:
        raise ModelError(
            f"Each input has {entries:,} outputs, and the limit is {MOST_OUTPUTS:,}: each takes a backward pass.",
            "Leave inputs out, or let the model return only the outputs that you need.",
            outputs=entries,
        )
    return output
