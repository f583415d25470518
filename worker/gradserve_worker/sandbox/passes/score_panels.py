"""The panels of scores: the samples at either end, and their tokens."""

import torch
from torch import Tensor

from gradserve_common.protocol.kinds.attribution import AttributionRequest
from gradserve_common.protocol.plots import MAX_PANELS, MAX_TEXTS, MAX_TOKENS, Panel, Series, Text, thinned
from gradserve_curvature import AttributionResult

MOST_SAMPLES = 16


def attribution_panels(found: AttributionResult, request: AttributionRequest) -> list[Panel]:
    """One for each of the first queries."""
    return [_query_panel(found, request, query) for query in range(min(len(found.scores), MAX_PANELS))]


def self_influence_panels(scores: Tensor) -> list[Panel]:
    ordered, samples = scores.sort(descending=True, stable=True)
    highest = Panel(
        title="The samples of highest self-influence",
        x_label="sample",
        y_label="score",
        y_scale="linear",
        names=[str(sample) for sample in samples[:MOST_SAMPLES].tolist()],
        series=[Series(style="stems", y=ordered[:MOST_SAMPLES].tolist())],
    )
    ranks = list(thinned(range(len(ordered))))
    curve = Series(x=[rank + 1 for rank in ranks], y=ordered[ranks].tolist())
    return [highest, Panel(title=f"All {len(scores):,} samples", x_label="rank", y_label="score", series=[curve])]


def _query_panel(found: AttributionResult, request: AttributionRequest, query: int) -> Panel:
    scores = found.scores[query]
    totals = scores if scores.ndim == 1 else scores.sum(1)
    most = MOST_SAMPLES if found.labels is None else MAX_TEXTS
    if found.indices is None:
        order = totals.argsort(descending=True, stable=True)
        shown = samples = order if len(order) <= most else torch.cat([order[: most // 2], order[-most // 2 :]])
        which = "best and worst"
    else:
        shown, samples = torch.arange(min(most, len(totals))), found.indices[query, :most]
        which = "worst" if request.top_k is None else "best"
    texts = None
    if found.labels is not None:
        labels = found.labels if found.indices is None else found.labels[query]
        texts = [_text(labels[at], scores[at]) for at in shown]
    return Panel(
        title=f"Query {query} of {len(found.scores):,}: the {which} of {found.samples:,} samples",
        x_label="sample",
        y_label="score (positive helps)",
        y_scale="linear",
        names=[str(sample) for sample in samples.tolist()],
        series=[Series(style="stems", y=totals[shown].tolist())],
        texts=texts,
    )


def _text(labels: Tensor, scores: Tensor) -> Text:
    """Its scored tokens. Of a long text, those around the one that matters most."""
    labels, scores = labels[labels >= 0], scores[labels >= 0]
    middle = int(scores.abs().argmax()) if len(scores) else 0
    first = max(0, min(middle - MAX_TOKENS // 2, len(scores) - MAX_TOKENS))
    shown = slice(first, first + MAX_TOKENS)
    return Text(tokens=labels[shown].tolist(), scores=scores[shown].tolist())
