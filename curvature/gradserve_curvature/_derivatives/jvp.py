"""The derivative of a model's output along a vector.

It is the transpose of the backward pass, and so agrees with every gradient. Torch's forward mode would not: it passes
through `no_grad`, skips hooks, and needs a rule that few custom Functions have.
"""

from dataclasses import replace

from gradserve_curvature._errors import DataError, ModelError
from gradserve_curvature._linear.product import Vectors
from gradserve_curvature._linear.transpose import Transpose
from gradserve_curvature._rules import Tuning
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.outputs import (
    BatchOutput,
    Buffers,
    DataOutput,
    OnBatch,
    OutputSweep,
    Reach,
    float_outputs,
)
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.trees import Tree, labelled, shaped_like

TITLE = "The Jacobian-vector product"


def jvp(
    of: DataOutput, on_batch: OnBatch, vector: Tree = None, input_vector: Tree = None, *, tol: float = 1e-3
) -> Buffers:
    """One pass over the data, which gives `on_batch` each batch's output and its derivative, nested alike.

    Args:
        of: The model and the data.
        on_batch: Is given a `BatchOutput` for each batch.
        vector: The direction of the parameters: a mapping by name, a list in order or a flat tensor.
        input_vector: The direction of the input, shaped like the batches' inputs joined on axis 0.
        tol: A product that disagrees with the backward pass by more than this, relatively, is refused.

    Examples:
        >>> of, results = DataOutput(nn.Linear(3, 2), torch.randn(8, 3)), []
        >>> buffers = jvp(of, results.append, input_vector=torch.ones(8, 3))
        >>> results[0].derivative.shape
        torch.Size([8, 2])
    """
    if vector is None and input_vector is None:
        raise DataError("No vector is given.", "Give vector for the parameters, input_vector for the input, or both.")
    if vector is not None and not of.parameters:
        raise ModelError("No parameter requires a gradient.", "Name some with params, or give only input_vector.")
    vectors, audit, reach = Vectors(of, vector, input_vector), FunctionAudit(), Reach()
    first = len(of.parameters) if vector is None else 0  # of the variables that move

    def rule(step: Step) -> BatchOutput:
        outputs, by_inputs = float_outputs(step.output), vectors.input_directions(step)
        ys, moving = list(outputs.values()), replace(step, variables=step.variables[first:])
        times = Transpose(ys, moving, of.model, audit, tol)
        tangents = vectors.multiply(lambda v: times(v[first:]), ys, by_inputs)
        check_finite(TITLE, labelled("output", outputs), tangents, step.index)
        reach.note([*of.parameters, *labelled("input", step.inputs)][first:], times.pulled)
        stack = () if vectors.stack is None else (vectors.stack,)
        by_path = {
            path: y.new_zeros((*stack, *y.shape)) if tangent is None else tangent
            for (path, y), tangent in zip(outputs.items(), tangents, strict=True)
        }
        return BatchOutput(step.output, shaped_like(step.output, by_path), vectors.stack)

    sweep = OutputSweep(of, order=2, by_input=input_vector is not None, around_forward=Tuning())
    buffers = sweep.run(rule, on_batch)
    if vectors.input_vector is not None:
        vectors.input_vector.check_used_up()
    reach.warn()
    return buffers
