"""The model's output."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from gradserve_common.protocol.kinds.forward import ForwardRequest
from gradserve_common.wire.calls.call import KeptPass, ModelCall
from gradserve_curvature import BatchOutput, DataOutput, forward
from gradserve_curvature.hosting import can_outlast_the_pass
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes.merging import in_shares
from gradserve_worker.sandbox.passes.outputs import over_outputs


@in_shares
def run(job: Job[ForwardRequest]) -> Outcome:
    if not job.may_keep_call:
        return over_outputs(job, forward)
    keeping = _KeepingForward()
    outcome = over_outputs(job, keeping)
    return replace(outcome, kept_call=keeping.call)


class _KeepingForward:
    """The forward pass of a remote module leaves its graph in `call`, if the backward job can use it."""

    def __init__(self) -> None:
        self.call: ModelCall | None = None

    def __call__(self, of: DataOutput, on_batch: Callable[[BatchOutput], None]) -> dict[str, Tensor] | None:
        call = of.model
        if not isinstance(call, ModelCall):
            return forward(of, on_batch)
        kept = call.kept = KeptPass()

        def note_graph(result: BatchOutput) -> None:
            outputs = kept.outputs or []
            if any(output.requires_grad for output in outputs) and can_outlast_the_pass(outputs):
                self.call = call
            on_batch(result)

        return forward(of, note_graph)
