"""Whether the model's derivatives are right, and if not, where."""

import warnings

from torch.nn.attention import SDPBackend, sdpa_kernel

from gradserve_common.protocol.errors import warn
from gradserve_common.protocol.kinds.check import CheckRequest
from gradserve_curvature import DataLoss
from gradserve_worker.sandbox.checking.close_look import look_closely
from gradserve_worker.sandbox.checking.findings import Findings
from gradserve_worker.sandbox.checking.subject import Subject, random_projection
from gradserve_worker.sandbox.checking.survey import survey
from gradserve_worker.sandbox.checking.unreached import report_unreached
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import batches_of, load_loss
from gradserve_worker.sandbox.passes.inputs import settled


def run(job: Job[CheckRequest]) -> Outcome:
    findings, done = Findings(job.host.code), 0

    def step() -> None:
        """A search adds steps as it goes."""
        nonlocal done
        done += 1
        job.host.progress(done, max(done, len(job.request.data) + 1) + 1, "steps")

    loss = _load(job)
    batches = batches_of(settled(loss, by_input=loss.wrt == "input"))
    loss = loss.with_data(())
    with loss.exact_kernels():
        found = survey(loss, batches, findings, step)
    if found.chosen:
        del loss
        loss = _load(job.in_dtype("float64")).with_data(())
    # The survey has passed on the model's own warnings. Attention runs on the kernel that Hessians here use.
    with warnings.catch_warnings(action="ignore"), loss.exact_kernels(), sdpa_kernel(SDPBackend.MATH):
        for index, batch in found.chosen.items():
            look_closely(Subject(loss, batch, index), found.reached, findings, step)
    report_unreached(loss.model, found.unreached, findings)
    for finding in findings.as_list():
        if finding["code"] == "unchecked":
            warn("unchecked", finding["message"])
    job.host.progress(done + 1, done + 1, "steps")
    return Outcome({"ok": not findings.as_list(), "findings": findings.as_list()})


def _load(job: Job[CheckRequest]) -> DataLoss:
    return load_loss(job, wrt=None, default_loss=random_projection(job.request.seed)).replace(loss_params=False)
