"""`causal_lm` and `class_axis`, against plain autograd on a loss that is written out token by token."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import (
    GGN,
    DataError,
    DataLoss,
    Fisher,
    Hessian,
    ModelError,
    attribution,
    gradient,
    per_sample_gradient,
)
from gradserve_curvature._loss import large_logits
from tests.curvature.oracle import assert_close, dense_ggn, dense_hessian, flat, plain_gradient, randn, random_vector

pytestmark = pytest.mark.filterwarnings("error")
VOCABULARY = 5
MASK = [[1, 1, 1, 1], [1, 1, 1, 0], [0, 1, 1, 1], [0, 0, 0, 1]]
SCORED = [[1, 2, 3], [1, 2], [2, 3], []]  # the tokens that follow another, and not padding


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, 2).double(), nn.Linear(2, VOCABULARY).double()

    def forward(self, input_ids, attention_mask=None, labels=None, use_cache=True):
        assert labels is None
        assert not use_cache
        return {"logits": self.logits(input_ids)}

    def logits(self, ids):
        return self.head(self.embedding(ids).cumsum(1).tanh())


class Tagger(Model):
    forward = Model.logits


def tokens():
    return torch.tensor([[0, 3, 1, 4], [2, 2, 4, 0], [0, 1, 3, 2], [0, 0, 0, 3]])


def sums_by_sample(logits, ids, scored=SCORED):
    log_p = logits.log_softmax(-1)
    return [sum((-log_p[n, t - 1, ids[n, t]] for t in places), 0 * logits.sum()) for n, places in enumerate(scored)]


def mean_loss(logits, ids, scored=SCORED):
    return sum(sums_by_sample(logits, ids, scored)) / sum(map(len, scored))


def batches(*sizes):
    pairs = zip(tokens().split(sizes), torch.tensor(MASK).split(sizes), strict=True)
    return [{"input_ids": ids, "attention_mask": mask} for ids, mask in pairs]


def take_chunks(monkeypatch):
    monkeypatch.setattr(large_logits, "LARGE", 0)
    monkeypatch.setattr(large_logits, "CHUNK_ENTRIES", {})
    monkeypatch.setattr(large_logits, "CHUNK_ENTRIES_ELSEWHERE", 3 * VOCABULARY)


@pytest.fixture(params=["whole", "in chunks"])
def either_way(request, monkeypatch):
    if request.param == "in chunks":
        take_chunks(monkeypatch)


def test_every_form_of_batch_gives_the_mean_over_the_scored_tokens():
    model, ids = Model(), tokens()
    labels = torch.tensor([[0, 3, 1, 4], [2, 2, 4, -100], [-100, -100, 3, 2], [-100] * 4])
    masked, everything = torch.tensor(MASK), [[1, 2, 3]] * 4
    for data, scored in [
        (batches(4), SCORED),
        (batches(1, 2, 1), SCORED),
        ([((ids, masked),)], SCORED),
        ((ids, labels), SCORED),
        ({"input_ids": ids, "labels": labels}, SCORED),
        ({"input": {"input_ids": ids, "labels": labels}}, SCORED),
        (ids, everything),
        ([ids[:1], ids[1:2], ids[2:]], everything),
    ]:
        result, expected = gradient(DataLoss(model, data, "causal_lm")), mean_loss(model.logits(ids), ids, scored)
        assert (result.loss, result.loss_weight) == (pytest.approx(expected.item()), sum(map(len, scored)))
        assert_close(flat(result.params), flat(torch.autograd.grad(expected, list(model.parameters()))))


@pytest.mark.parametrize("pieces", [1, 2])
def test_the_matrices_and_each_samples_gradient(either_way, pieces):
    model, ids = Model(), tokens()
    variables, v, logits = list(model.parameters()), random_vector(model), model.logits(ids)
    loss, counts = DataLoss(model, batches(4), "causal_lm", pieces=pieces), v.new_tensor([3, 2, 2, 0])
    totals = [flat(torch.autograd.grad(total, variables, retain_graph=True)) for total in sums_by_sample(logits, ids)]
    rows = torch.stack(totals) / counts.clamp(min=1)[:, None]
    assert_close(flat(gradient(loss).params), sum(totals) / 7)
    assert_close(torch.cat([part.flatten(1) for part in per_sample_gradient(loss).params.values()], 1), rows)
    assert_close(Hessian(loss) @ v, dense_hessian(mean_loss(logits, ids), variables) @ v)
    assert_close(GGN(loss) @ v, dense_ggn(logits, lambda free: mean_loss(free, ids), variables) @ v)
    assert_close(Fisher(loss, empirical=True) @ v, rows.T @ (counts / 7 * (rows @ v)))


def test_the_fisher_is_the_ggn_on_average_and_draws_the_same_in_chunks(monkeypatch):
    model, v = Model(), random_vector(Model())
    copies = {key: part.repeat(500, 1) for key, part in batches(4)[0].items()}
    expected = GGN(model, batches(4), "causal_lm") @ v
    assert (Fisher(model, copies, "causal_lm") @ v - expected).norm() < 0.15 * expected.norm()
    whole = Fisher(model, batches(3, 1), "causal_lm") @ v
    take_chunks(monkeypatch)
    assert_close(Fisher(model, batches(3, 1), "causal_lm") @ v, whole)


@pytest.mark.parametrize(
    "options", [{"ignore_index": 0}, {"weight": [0.5, 0.0, 2.0, 1.0, 3.0], "label_smoothing": 0.2, "reduction": "sum"}]
)
def test_torchs_arguments_apply(either_way, options):
    model, ids = Tagger(), tokens()
    variables, v, logits = list(model.parameters()), random_vector(model), model.logits(ids)
    torchs = {key: v.new_tensor(value) if key == "weight" else value for key, value in options.items()}

    def reference(logits):
        return F.cross_entropy(logits[:, :-1].movedim(-1, 1), ids[:, 1:], **torchs)

    hessian, ggn = dense_hessian(reference(logits), variables), dense_ggn(logits, reference, variables)
    for loss in (
        DataLoss(model, ids, "causal_lm", loss_args=options),
        DataLoss(model, (ids[:, :-1], ids[:, 1:]), "cross_entropy", loss_args={**options, "class_axis": -1}),
    ):
        assert gradient(loss).loss == pytest.approx(reference(logits).item())
        assert_close(flat(gradient(loss).params), plain_gradient(model, lambda: reference(model.logits(ids))))
        assert_close(Hessian(loss) @ v, hessian @ v)
        assert_close(GGN(loss) @ v, ggn @ v)


def test_class_axis_takes_probabilities_and_any_axis():
    model, x, target = nn.Linear(2, 4).double(), randn(2, 3, 5, 2), randn(2, 3, 5, 4).softmax(2)
    result = gradient(DataLoss(model, (x, target), "cross_entropy", loss_args={"class_axis": 2}))
    assert_close(flat(result.params), plain_gradient(model, lambda: -(target * model(x).log_softmax(2)).sum(2).mean()))


def test_what_would_score_the_wrong_tokens_is_refused():
    model, ids, text = Tagger(), tokens(), torch.arange(50)[None] % VOCABULARY
    for data, words in [
        ([ids, ids], "two batches of tokens"),
        ((text[:, :-1], text[:, 1:]), "a second time"),
        ((ids, ids[:, 1:]), r"logits of shape \(4, 3, vocabulary\)"),
        ((ids, ids[:, 0]), "integer labels"),
        (ids[0], "input's own tokens"),
        ({"ids": ids, "attention_mask": torch.ones(4, 1, 4, 4)}, "which of the"),
    ]:
        with pytest.raises(DataError, match=words):
            gradient(DataLoss(model, data, "causal_lm"))
    with pytest.raises(ModelError, match="masked model"):
        DataLoss(type("TinyForMaskedLM", (Model,), {})(), ids, "causal_lm")
    with pytest.raises(ModelError, match="class_axis is 0"):
        gradient(DataLoss(model, (ids, ids), "cross_entropy", loss_args={"class_axis": 0}))


def test_errors_name_the_loss_that_fits():
    with pytest.raises(DataError, match=r"causal_lm.*class_axis"):
        gradient(DataLoss(Tagger(), (tokens(), tokens()), "cross_entropy"))
    with pytest.raises(DataError, match="causal_lm"):
        gradient(DataLoss(Model(), batches(4), "cross_entropy"))
    with pytest.raises(ModelError, match="causal_lm"):
        GGN(Model(), batches(4), "model")


@pytest.mark.parametrize("form", ["mapping", "pair", "bare"])
def test_a_measure_is_given_the_labels_that_the_loss_would_score(form):
    def last_token(logits, labels):
        return -logits[:, -2].gather(1, labels[:, -1:].clamp(min=0)) * (labels[:, -1:] != -100)

    class Masked(Model):
        def forward(self, input_ids, attention_mask=None):
            return self.logits(input_ids)

    model, ids = Masked(), tokens()
    tokenized = {"input_ids": ids, "attention_mask": torch.tensor(MASK)}
    queries = {"mapping": tokenized, "pair": (ids, ids), "bare": [(ids[:2],), (ids[2:],)]}[form]
    found = attribution(DataLoss(model, ids, "causal_lm"), queries, method="dot", measure=last_token)

    def rows(values):
        return torch.stack([flat(torch.autograd.grad(y, list(model.parameters()), retain_graph=True)) for y in values])

    logits = model.logits(ids)
    asked = [-logits[n, 2, ids[n, 3]] * (form != "mapping" or 3 in SCORED[n]) for n in range(4)]
    assert_close(found.scores, rows(asked) @ rows(sums_by_sample(logits, ids, [[1, 2, 3]] * 4)).T / 3)
