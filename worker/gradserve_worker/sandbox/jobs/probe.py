"""The gradient at the outputs of chosen modules, and at whatever the model's own `Taps` watch."""

from gradserve_common.protocol.kinds.probe import ProbeRequest
from gradserve_common.wire.gradient_flow import gradient_flow
from gradserve_common.wire.trees import flatten
from gradserve_curvature import DataLoss, Derivative, gradient
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.files.reading import read_tensors
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes.over_data import Progress, differentiate
from gradserve_worker.sandbox.taps.probe import Probe


def run(job: Job[ProbeRequest]) -> Outcome:
    request, loss = job.request, load_loss(job, wrt=None)  # a frozen model still has gradients at its taps
    given = {} if request.replace is None else read_tensors(job, request.replace, what="replace", code="invalid_data")
    probe = Probe(loss.model, request.taps, replacements=flatten(given)[0])

    def compute(loss: DataLoss, progress: Progress) -> Derivative:
        def after_batch(done: int) -> None:
            probe.collect()
            progress(done)

        with probe.watching():
            return gradient(loss, after_batch, attach=probe.attach)

    outcome = differentiate(job, loss, "grad", compute)
    outcome.tensors["taps"], outcome.values["unreached"] = probe.results()
    outcome.panels.extend(gradient_flow(outcome.tensors))
    return outcome
