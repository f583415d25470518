"""The gradient of the loss over a whole data set."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import replace

from torch import Tensor

from gradserve_curvature._autograd.graphs import differentiate, through_grad_fields
from gradserve_curvature._errors import DataError, UnsplittableError
from gradserve_curvature._exact import mend
from gradserve_curvature._loss.data_loss import DataLoss, Derivative, Progress
from gradserve_curvature._sweep.pieces import sweep
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.sweep import Sweep
from gradserve_curvature._tensors.journal import Journal

Attach = Callable[[Tensor], Tensor]


def gradient(
    of: DataLoss, progress: Progress | None = None, *, attach: Attach | None = None, journal: Journal | None = None
) -> Derivative:
    """The gradient, from one pass over the data. The model's parameters, buffers and `.grad` are left as they were.

    Args:
        of: The loss, and what to differentiate with respect to.
        progress: Is told after each batch how many are done.
        attach: Is given each batch's share of the loss, and returns what to differentiate. Hooks then see, and replace,
            the gradient of the whole loss. A mean's shares are known only after a forward pass, which this adds.
        journal: Where a job saves the work, and finds it again.

    Examples:
        >>> model, batch = nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2))
        >>> gradient(DataLoss(model, batch, "mse")).params["weight"].shape
        torch.Size([2, 3])
    """
    if attach is not None and of.pieces.count > 1:
        raise UnsplittableError("what is attached to the loss expects whole batches")
    passing = sweep(of, _Gradient(of) if attach is None else _AttachedGradient(of, attach))
    if journal is not None and of.wrt == "params":
        passing.bookmark = Bookmark(journal, "gradient")
    return passing.run(progress)


class _Gradient:
    title, order, stack, reads_output = "The gradient", 1, None, False

    def __init__(self, of: DataLoss) -> None:
        self._model = of.model

    def __call__(self, step: Step) -> list[Tensor | None]:
        if mend([step.loss], order=1):
            return through_grad_fields(step.loss, step.variables, self._model.parameters(), retain_graph=False)
        return differentiate([step.loss], step.variables)


class _AttachedGradient(_Gradient):
    def __init__(self, of: DataLoss, attach: Attach) -> None:
        super().__init__(of)
        self._attach = attach
        self._divisor: float | None = None
        if of.batch_loss().is_mean and not (isinstance(of.batches, Sized) and len(of.batches) == 1):
            if isinstance(of.batches, Iterator):
                raise DataError("With attach, the data is read twice.", "Give a list or a DataLoader.")
            self._divisor = Sweep(of, _Weighing(attach)).run(None).loss_weight

    def __call__(self, step: Step) -> list[Tensor | None]:
        share = 1.0 if self._divisor is None else step.scale / self._divisor
        gradients = super().__call__(replace(step, loss=self._attach(step.loss * share)))
        return [None if term is None else term / share for term in gradients]


class _Weighing:
    title, order, stack, reads_output = "The loss", 1, None, False

    def __init__(self, attach: Attach) -> None:
        self._attach = attach

    def __call__(self, step: Step) -> list[Tensor | None]:
        self._attach(step.loss)  # every forward pass has its call, which ends that step for the caller
        return [variable.new_zeros(()).expand_as(variable) for variable in step.variables]
