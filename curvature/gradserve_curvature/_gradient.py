"""The gradient of the loss over a whole data set."""

from torch import Tensor

from gradserve_curvature._data_loss import DataLoss, Derivative, Progress
from gradserve_curvature._graphs import custom_nodes, dense, differentiate, nodes_behind, refuse_if_underivable
from gradserve_curvature._sweep import Step, Sweep


def gradient(of: DataLoss, progress: Progress | None = None) -> Derivative:
    """One pass over the data. The model's parameters, buffers and `.grad` are left as they were."""
    return Sweep(of, _Gradient(of)).run(progress)


class _Gradient:
    title, order, stack = "The gradient", 1, None

    def __init__(self, of: DataLoss) -> None:
        self._model = of.model

    def __call__(self, step: Step) -> list[Tensor | None]:
        return (
            self._through_grad_fields(step) if custom_nodes(step.loss) else differentiate([step.loss], step.variables)
        )

    def _through_grad_fields(self, step: Step) -> list[Tensor | None]:
        """A custom backward may write `.grad` itself, as reentrant checkpoints do. `autograd.grad` would miss that."""
        in_graph = (node.variable for node in nodes_behind([step.loss]) if hasattr(node, "variable"))
        before = {tensor: tensor.grad for tensor in (*step.variables, *self._model.parameters(), *in_graph)}
        try:
            for tensor in before:
                tensor.grad = None
            step.loss.backward()
            return dense(variable.grad for variable in step.variables)
        except RuntimeError as error:
            refuse_if_underivable(error)
            raise
        finally:
            for tensor, grad in before.items():
                tensor.grad = grad
