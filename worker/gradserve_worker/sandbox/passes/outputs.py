"""What the kinds that have no loss share: one pass over the data, with each batch's results joined."""

from collections.abc import Callable

from torch import Tensor

from gradserve_common.protocol.fields import ModelRequest
from gradserve_common.wire.joining import JoinedTree
from gradserve_curvature import BatchOutput, DataLoss, DataOutput
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.loading.losses import batches_of, pass_options
from gradserve_worker.sandbox.loading.model import load_model
from gradserve_worker.sandbox.passes.inputs import differentiates_its_input, settled
from gradserve_worker.sandbox.passes.layer_reports import LayerReports
from gradserve_worker.sandbox.passes.over_data import changed_buffers

Compute = Callable[[DataOutput, Callable[[BatchOutput], None]], dict[str, Tensor] | None]


def over_outputs(
    job: Job[ModelRequest], compute: Compute, derivative: str | None = None, *, by_input: bool = False
) -> Outcome:
    """The outcome has the output and the buffers if `compute` gives them, and its derivative under that name."""
    model, options = load_model(job).module, pass_options(job)
    summed = DataLoss(model, Batches(job), "sum", wrt="input", **options)  # it reads a batch as the pass will
    batches = batches_of(settled(summed, by_input=by_input))
    track_input = differentiates_its_input(summed, batches)
    data_output = DataOutput(model, batches, params=job.request.params, track_input=track_input, **options)
    outputs, derivatives = JoinedTree("the output"), JoinedTree(f"the {derivative}")
    reports, outcome = LayerReports(model), Outcome()

    def on_batch(result: BatchOutput) -> None:
        outputs.add(result.output)
        derivatives.add(result.derivative, axis=0 if result.vectors is None else 1)
        if result.vectors is not None:
            outcome.values["vectors"] = result.vectors
        reports.after_batch(outputs.count)
        job.host.progress(outputs.count, len(batches), "batches")

    with reports.naming_errors():
        buffers = compute(data_output, on_batch)
    outcome.values.update(parameters=list(data_output.parameters), reports=reports.worst)
    if buffers:
        outcome.values["changed_buffers"] = changed_buffers(model, buffers)
    tensors = {"output": outputs.tree(), derivative: derivatives.tree(), "buffers": buffers}
    outcome.tensors.update({name: tree for name, tree in tensors.items() if name and tree is not None})
    return outcome
