"""The gradient at the outputs of chosen modules, and at whatever the model's own `Taps` watch."""

from gradserve_common.protocol.kinds.probe import ProbeRequest
from gradserve_common.wire.gradient_flow import gradient_flow
from gradserve_common.wire.trees import flatten
from gradserve_curvature import DataLoss, Derivative, gradient
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.loading.files.reading import read_tensors
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes.over_data import Progress, differentiate
from gradserve_worker.sandbox.passes.pieces import refuse_pieces
from gradserve_worker.sandbox.taps.probe import Probe


def run(job: Job[ProbeRequest]) -> Outcome:
    refuse_pieces(job)  # a tap need not have the samples on axis 0
    request, loss = job.request, load_loss(job)
    given = {} if request.replace is None else read_tensors(job, request.replace, what="replace", code="invalid_data")
    probe = Probe(loss["model"], request.taps, replacements=flatten(given)[0])
    if request.params is None and not any(it.requires_grad for it in loss["model"].parameters()):
        loss["wrt"] = "input"  # a frozen model still has gradients at its taps

    def compute(batches: Batches, progress: Progress) -> Derivative:
        def after_batch(done: int) -> None:
            probe.collect()
            progress(done)

        with probe.watching():
            return gradient(DataLoss(data=batches, **loss), after_batch, attach=probe.attach)

    outcome = differentiate(job, loss, "grad", compute)
    outcome.tensors["taps"], outcome.values["unreached"] = probe.results()
    outcome.panels.extend(gradient_flow(outcome.tensors))
    return outcome
