"""What the kinds that have no loss share: one pass over the data, with each batch's results joined."""

import re
from collections.abc import Callable

from torch import Tensor

from gradserve_common.protocol.fields import ModelRequest
from gradserve_curvature import BatchOutput, DataOutput
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.loading.losses import pass_options
from gradserve_worker.sandbox.loading.model import load_model
from gradserve_worker.sandbox.passes.joining import JoinedTree
from gradserve_worker.sandbox.passes.over_data import Progress, changed_buffers, over_data
from gradserve_worker.sandbox.passes.pieces import refuse_pieces

Compute = Callable[[DataOutput, Callable[[BatchOutput], None]], dict[str, Tensor] | None]

_WANTS_TRACKED_INPUT = re.compile(r"does not require grad|appears to not have been used in the graph")


def over_outputs(job: Job[ModelRequest], compute: Compute, derivative: str | None = None) -> Outcome:
    """The outcome has the output and the buffers if `compute` gives them, and its derivative under that name."""
    refuse_pieces(job)
    model = load_model(job).module
    options = pass_options(job, model)

    def one_pass(batches: Batches, after_batch: Progress, track_input: bool) -> Outcome:
        of, outcome = DataOutput(data=batches, track_input=track_input, **options), Outcome()
        outputs, derivatives = JoinedTree("the output"), JoinedTree(f"the {derivative}")

        def on_batch(result: BatchOutput) -> None:
            outputs.add(result.output)
            derivatives.add(result.derivative, axis=0 if result.vectors is None else 1)
            if result.vectors is not None:
                outcome.values["vectors"] = result.vectors
            after_batch(outputs.count)
            job.host.progress(outputs.count, len(batches), "batches")

        buffers = compute(of, on_batch)
        outcome.values["parameters"] = list(of.parameters)
        if buffers:
            outcome.values["changed_buffers"] = changed_buffers(model, buffers)
        tensors = {"output": outputs.tree(), derivative: derivatives.tree(), "buffers": buffers}
        outcome.tensors.update({name: it for name, it in tensors.items() if name and it is not None})
        return outcome

    def with_input_as_needed(batches: Batches, after_batch: Progress) -> Outcome:
        """A model that differentiates by its own input may count on its caller for `requires_grad`."""
        try:
            return one_pass(batches, after_batch, track_input=False)
        except RuntimeError as error:
            if not _WANTS_TRACKED_INPUT.search(str(error)):
                raise
        return one_pass(batches, after_batch, track_input=True)

    outcome, reports = over_data(job, options, with_input_as_needed)
    return Outcome(outcome.values | {"reports": reports}, outcome.tensors)
