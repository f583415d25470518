"""How much each training sample helps each query, from a pass over the data or from an index."""

from gradserve_common.protocol.kinds.attribution import AttributionRequest
from gradserve_common.protocol.models import Function
from gradserve_curvature import AttributionResult, DataLoss, Index, Resources, attribution
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import batches_of, load_loss
from gradserve_worker.sandbox.loading.model import load_model
from gradserve_worker.sandbox.loading.results import read_result
from gradserve_worker.sandbox.passes.attribution import over_samples, stored_factors
from gradserve_worker.sandbox.passes.score_panels import attribution_panels


def run(job: Job[AttributionRequest]) -> Outcome:
    request, factors, index = job.request, stored_factors(job), _index(job)
    model = load_model(job)
    measure = model.function(request.measure) if isinstance(request.measure, Function) else request.measure
    kept = request.model_dump(include={"top_k", "bottom_k"})

    def compute(loss: DataLoss, resources: Resources) -> Outcome:
        queries = batches_of(loss).of_field("queries")
        if index is not None:
            found = index.attribution(loss.with_data(queries), measure=measure, resources=resources, **kept)
        else:
            how = request.model_dump(include={"method", "refine", "damping", "per"})
            found = attribution(loss, queries, factors=factors, measure=measure, resources=resources, **kept, **how)
        return _outcome(found, request)

    return over_samples(job, load_loss(job, model=model), compute)


def _index(job: Job[AttributionRequest]) -> Index | None:
    if (stored := job.request.result_as_data) is None:
        return None
    return Index.from_state_dict(read_result(job, stored, "data", ["index"]).tensors["index"])


def _outcome(found: AttributionResult, request: AttributionRequest) -> Outcome:
    values = {"samples": found.samples, "damping": found.damping, "approximation": found.approximation}
    if request.refine:
        values["ranking_change"] = found.ranking_change
    tensors = {"scores": found.scores, "indices": found.indices, "labels": found.labels}
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return Outcome(values, given, attribution_panels(found, request))
