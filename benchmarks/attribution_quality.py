"""Whether the scores foretell what retraining does, and find wrong labels. The tiny models train on the CPU."""

from collections.abc import Iterator
from statistics import mean

import torch.nn.functional as F
from torch import Tensor

from benchmarks import by_kronfluence
from benchmarks.measuring import Figure
from benchmarks.retraining import Digits, Words
from gradserve_curvature import DataLoss, attribution, factors, index, self_influence

SEEDS = range(5)
OTHER_DAMPINGS = (0.01, 0.03, 0.1, 0.3, 3, 10, 30, 100)  # times the default


def figures(device: str) -> Iterator[Figure]:
    yield from on_digits(device)
    yield from on_words(device)
    yield flipped_labels(device)


def scores_of_digits(digits: Digits, seed: int, device: str) -> dict[str, Tensor]:
    model = digits.model(seed).to(device)
    data, queries = ((x.to(device), y.to(device)) for x, y in (digits.data, digits.queries))
    of, asked = (DataLoss(model, batch, "cross_entropy") for batch in (data, queries))
    return {
        "ekfac": attribution(of, queries, measure="margin").scores,
        "refined": attribution(of, queries, measure="margin", refine=10).scores,
        "index": index(of, dimensions=1024).attribution(asked, measure="margin").scores,
        "dot": attribution(of, queries, measure="margin", method="dot").scores,
        "peer": by_kronfluence.scores(model, data, queries, 250, by_margin=True, damping=1e-8),
        "tuned peer": by_kronfluence.scores(model, data, queries, 250, by_margin=True),
    }


def on_digits(device: str) -> Iterator[Figure]:
    digits = Digits()
    truth, by_seed = digits.truth(), [scores_of_digits(digits, seed, device) for seed in SEEDS]
    found = {name: mean(truth.datamodeling_score(scores[name]) for scores in by_seed) for name in by_seed[0]}
    detail = f"kronfluence {found['peer']:.3f}, and tuned {found['tuned peer']:.3f}; dot {found['dot']:.3f}"
    yield Figure("Datamodeling score on digits", found["ekfac"], detail, at_least=0.49)
    yield Figure("The same with refine=10", found["refined"], "", at_least=0.56)
    yield Figure("The same from an index of 1,024", found["index"], "", at_least=0.40)


def on_words(device: str) -> Iterator[Figure]:
    words = Words()
    truth, of = words.truth(), DataLoss(words.model(0).to(device), words.data.split(250), "causal_lm")
    fitted = factors(of)
    for refine in (0, 10):
        default = attribution(of, words.queries, factors=fitted, refine=refine)
        found = {1: truth.datamodeling_score(default.scores)}
        for times in OTHER_DAMPINGS:
            result = attribution(of, words.queries, factors=fitted, refine=refine, damping=times * default.damping)
            found[times] = truth.datamodeling_score(result.scores)
        best = max(found, key=found.__getitem__)
        detail = f"{found[1]:.3f}, and {found[best]:.3f} at {best:g} times the default"
        name = f"A small language model, refine={refine}: below the best damping"
        yield Figure(name, found[best] - found[1], detail, at_most=0.03)


def flipped_labels(device: str) -> Figure:
    digits = Digits(share_flipped=0.1)
    (x, y), models = digits.data, [digits.model(seed) for seed in SEEDS]

    def found(suspicion: Tensor) -> float:
        return float(digits.flipped[suspicion.topk(int(digits.flipped.sum())).indices].float().mean())

    by_loss = mean(found(F.cross_entropy(model(x), y, reduction="none")) for model in models)
    ours = mean(found(self_influence(DataLoss(model.to(device), (x, y), "cross_entropy")).scores) for model in models)
    return Figure("Flipped labels among the top by self-influence", ours, f"by the loss {by_loss:.3f}", at_least=0.9)
