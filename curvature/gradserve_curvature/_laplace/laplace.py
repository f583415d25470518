"""N(θ, P⁻¹) around the model's weights θ, where P is the GGN of the summed negative log-likelihood plus the prior."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import get_args

import torch
from torch import Tensor

from gradserve_curvature._errors import ModelError, listed
from gradserve_curvature._kronecker.fitting import for_samples
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._laplace.evidence import Evidence
from gradserve_curvature._laplace.likelihood import Likelihood
from gradserve_curvature._laplace.predictions import check_inputs, outputs_on, predicted
from gradserve_curvature._laplace.structures import Structure, fitted
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._samples.proof import UnprovenError
from gradserve_curvature._tensors.trees import Tree


@dataclass(frozen=True)
class LaplaceResult:
    """What `laplace` gives.

    Examples:
        >>> loss = DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randint(2, (8,))), "cross_entropy")
        >>> laplace(loss, inputs=torch.randn(5, 3)).probabilities.shape
        torch.Size([5, 2])
    """

    log_marginal_likelihood: float
    log_likelihood: float
    prior_precision: float
    noise: float | None
    effective_parameters: float
    """How many directions the data decide more than the prior does."""
    samples: int
    loss: float
    """The mean over the data."""
    approximation: str | None
    mean: Tensor | None
    """The model's output for the inputs, on the CPU."""
    variance: Tensor | None
    """Of each output, shaped as `mean`, without the noise."""
    probabilities: Tensor | None
    evidence: Evidence = field(repr=False)

    def with_prior(self, prior_precision: float) -> float:
        """The log marginal likelihood that another prior would give."""
        return self.evidence.log_marginal_likelihood(prior_precision)


def laplace(
    of: DataLoss,
    *,
    structure: Structure = "ekfac",
    prior_precision: float | None = None,
    noise: float | None = None,
    inputs: Tree = None,
    resources: Resources | None = None,
) -> LaplaceResult:
    """The Laplace approximation at the model's weights, with a prior of mean zero. The likelihood sums over the data.

    Args:
        of: The loss over the training data: "cross_entropy", "causal_lm", "nll", "bce_with_logits" or "mse".
        structure: The form of the GGN: "ekfac", its "diagonal", or the "full" matrix.
        prior_precision: By default the one that maximises the marginal likelihood.
        noise: With "mse", the standard deviation of the targets. By default 1.
        inputs: One batch, or an iterable of batches, to predict for.
        resources: The memory to plan for, and who is told of progress.

    Examples:
        >>> loss = DataLoss(nn.Linear(3, 1), (torch.randn(8, 3), torch.randn(8, 1)), "mse")
        >>> result = laplace(loss, noise=0.5, inputs=torch.randn(5, 3))
        >>> result.variance.shape, result.prior_precision > 0
        (torch.Size([5, 1]), True)
    """
    if structure not in get_args(Structure):
        raise ModelError(f"structure is {structure!r}.", f"Give one of {listed(get_args(Structure))}.")
    for name, value in (("prior_precision", prior_precision), ("noise", noise)):
        if value is not None and not (isinstance(value, int | float) and 1e-30 <= value <= 1e30):
            raise ModelError(
                f"{name} is {value!r}.", "Give a number between 1e-30 and 1e30, or leave it out.", option=name
            )
    likelihood, resources = Likelihood.of(of, noise), resources or Resources()
    # The mean comes with its count, which a Gaussian's normaliser needs.
    of = for_samples(of.replace(reduction=None, loss_args={**of.loss_args, "reduction": "mean"}))
    asked = None if inputs is None else outputs_on(of, inputs)
    if asked is not None:
        check_inputs(of, asked)
    with _advising("Leave them out of params, or use structure='full', which takes any layer, a fused RNN too."):
        fit = fitted(of, structure, resources)

    norms = (torch.linalg.vector_norm(weight.detach(), dtype=torch.float64) for weight in of.parameters.values())
    log_likelihood, scale = likelihood.logarithm(fit.loss, fit.loss_weight), likelihood.scale(fit.loss_weight)
    evidence = Evidence(log_likelihood, math.fsum(float(norm) ** 2 for norm in norms), fit.eigenvalues, scale)
    prior = evidence.best_prior() if prior_precision is None else float(prior_precision)
    mean = variance = probabilities = None
    if asked is not None:
        with _advising("Put the samples of inputs on axis 0, as in the data, or use structure='full'."):
            mean, variance = predicted(of, asked, fit, scale, prior, resources.report)
        probabilities = likelihood.probabilities(mean, variance)
    return LaplaceResult(
        log_marginal_likelihood=evidence.log_marginal_likelihood(prior),
        log_likelihood=log_likelihood,
        prior_precision=prior,
        noise=likelihood.noise,
        effective_parameters=evidence.effective_parameters(prior),
        samples=fit.samples,
        loss=fit.loss,
        approximation=fit.approximation,
        mean=mean,
        variance=variance,
        probabilities=probabilities,
        evidence=evidence,
    )


@contextmanager
def _advising(hint: str) -> Iterator[None]:
    try:
        yield
    except UnprovenError as error:
        raise ModelError(error.message, hint, **error.details) from None
