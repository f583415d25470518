"""The Laplace approximation: its evidence, and its predictions."""

import math

from torch import Tensor

from gradserve_common.protocol.kinds.laplace import LaplaceRequest
from gradserve_common.protocol.plots import Panel
from gradserve_curvature import DataLoss, LaplaceResult, Resources, laplace
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import batches_of, load_loss_in_full_precision
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.attribution import over_samples

_VALUES = (
    *("log_marginal_likelihood", "prior_precision", "log_likelihood", "noise", "effective_parameters", "samples"),
    *("loss", "approximation"),
)
_DECADES = [step / 4 for step in range(-6, 7)]  # around the prior


def run(job: Job[LaplaceRequest]) -> Outcome:
    request, group = job.request, job.division.group
    predicts = request.inputs is not None and (group is None or group.is_leader)

    def compute(loss: DataLoss, resources: Resources) -> Outcome:
        found = laplace(
            loss,
            structure=request.structure,
            prior_precision=request.prior_precision,
            noise=request.noise,
            inputs=batches_of(loss).of_field("inputs") if predicts else None,
            resources=resources,
        )
        tensors = {"mean": found.mean, "variance": found.variance, "probabilities": found.probabilities}
        return Outcome(
            {name: getattr(found, name) for name in _VALUES},
            {name: tensor for name, tensor in tensors.items() if tensor is not None},
            [*_predictions(found.mean, found.variance), *_evidence(found)],
        )

    return over_samples(job, load_loss_in_full_precision(job), compute)


def _evidence(found: LaplaceResult) -> list[Panel]:
    centre = math.log10(found.prior_precision)
    series = panels.series_of((centre + decade, found.with_prior(10 ** (centre + decade))) for decade in _DECADES)
    series += panels.series_of([(centre, found.log_marginal_likelihood)], label=f"prior {found.prior_precision:.4g}")
    labels = {"x_label": "log₁₀ of the prior's precision", "y_label": "log marginal likelihood"}
    return panels.panel_of(series, title="The evidence for each prior", y_scale="linear", **labels)


def _predictions(mean: Tensor | None, variance: Tensor | None) -> list[Panel]:
    if mean is None or variance is None or not mean.numel():
        return []
    deviations = variance.reshape(len(variance), -1).mean(1).sqrt()
    if mean.numel() > len(mean):
        series = panels.series_of(enumerate(deviations.tolist()), style="stems")
        return panels.panel_of(
            series, title="Uncertainty of the outputs", x_label="input", y_label="standard deviation"
        )
    lines = {"mean": 0, "2 standard deviations above": 2, "2 standard deviations below": -2}
    series = [
        line
        for name, count in lines.items()
        for line in panels.series_of(enumerate((mean.flatten() + count * deviations).tolist()), label=name)
    ]
    return panels.panel_of(
        series, title="Predictions, without the noise", x_label="input", y_label="output", y_scale="linear"
    )
