"""A loss over several batches is what one batch of all those samples would give."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gradserve_curvature import DataError, DataLoss, Hessian, ModelError, gradient
from tests.curvature.oracle import (
    assert_close,
    differenced_product,
    flat,
    mlp,
    plain_gradient,
    randn,
    random_vector,
    split,
)

pytestmark = pytest.mark.filterwarnings("error")
WEIGHTS = torch.tensor([0.5, 0.0, 2.0], dtype=torch.float64)


def check(model, data, reference, **options):
    result = gradient(DataLoss(model, data, **options))
    assert result.loss == pytest.approx(reference().item(), rel=1e-10)
    assert_close(flat(result.params), plain_gradient(model, reference))
    vector = random_vector(model)
    assert_close(Hessian(model, data, **options) @ vector, differenced_product(model, reference, vector), 1e-6)
    return result


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    labels=st.lists(st.lists(st.sampled_from([0, 1, 2, -100]), max_size=4), max_size=4),
    ignore_index=st.sampled_from([-100, 1]),
    weight=st.sampled_from([None, WEIGHTS]),
    smoothing=st.sampled_from([0.0, 0.2]),
)
def test_cross_entropy_over_any_split(labels, ignore_index, weight, smoothing):
    labels = [*labels, [2]]
    model, y = mlp(), torch.tensor([ignore_index if it < 0 else it for batch in labels for it in batch])
    x, args = randn(len(y), 4), {"ignore_index": ignore_index, "weight": weight, "label_smoothing": smoothing}
    data = split([len(batch) for batch in labels], x, y)
    check(model, data, lambda: F.cross_entropy(model(x), y, **args), loss="cross_entropy", loss_args=args)


TARGETS = {
    "labels": lambda: torch.tensor([0, 2, 1, 2, 0, 0, 2]),
    "reals": lambda: randn(7, 3),
    "odds": lambda: randn(7, 3).softmax(1),
}


@pytest.mark.parametrize(
    ("loss", "reference", "target"),
    [
        ("nll", F.nll_loss, "labels"),
        ("mse", F.mse_loss, "reals"),
        ("l1", F.l1_loss, "reals"),
        ("bce_with_logits", F.binary_cross_entropy_with_logits, "odds"),
        ("cross_entropy", F.cross_entropy, "odds"),
        ("sum", lambda output, _: output.sum(), "reals"),
        ("vjp", lambda output, target: (output * target).sum(), "reals"),
        (nn.CrossEntropyLoss(weight=WEIGHTS), None, "labels"),
        (nn.CrossEntropyLoss(weight=WEIGHTS), None, "odds"),
        (nn.NLLLoss(weight=WEIGHTS, ignore_index=0), None, "labels"),
        (nn.MSELoss(reduction="sum"), None, "reals"),
        (nn.BCEWithLogitsLoss(weight=WEIGHTS, pos_weight=WEIGHTS + 1), None, "odds"),
        (nn.KLDivLoss(reduction="batchmean"), None, "odds"),
        (nn.MultiLabelSoftMarginLoss(weight=WEIGHTS), None, "odds"),
        (F.huber_loss, None, "reals"),
        (partial(F.cross_entropy, ignore_index=2), None, "labels"),
        (partial(F.smooth_l1_loss, beta=0.5, reduction="sum"), None, "reals"),
        (lambda output, target: (output - target).cosh().mean(), None, "reals"),
    ],
)
def test_ragged_batches(loss, reference, target):
    model, x, y = mlp(), randn(7, 4), TARGETS[target]()
    check(model, split([4, 1, 2], x, y), lambda: (reference or loss)(model(x), y), loss=loss)


def test_results_merge_by_their_loss_weight():
    model, data = mlp(), split([4, 3], randn(7, 4), TARGETS["labels"]())
    whole, *parts = (gradient(DataLoss(model, it, nn.NLLLoss(weight=WEIGHTS))) for it in (data, *data))
    assert whole.loss_weight == sum(part.loss_weight for part in parts) == 7.5
    assert_close(sum(part.loss_weight * flat(part.params) for part in parts) / 7.5, flat(whole.params))
    assert gradient(DataLoss(model, data, "sum")).loss_weight is None


def test_an_objective_gets_the_batch_as_sent_and_may_add_up():
    model, x, y = mlp(), randn(7, 4), randn(7, 3)

    def objective(model, batch):
        first, second, name = batch
        assert name == "train"
        return (model(first) * second).exp().sum()

    data = [(*batch, "train") for batch in split([5, 2], x, y)]
    check(model, data, lambda: objective(model, (x, y, "train")), objective=objective, reduction="sum")


def test_batch_weight_weighs_a_loss_of_ones_own():
    model, x, y = mlp(), randn(5, 4), torch.tensor([0, -100, 1, -100, 2])
    data = [{"input": a, "target": b, "batch_weight": (b >= 0).sum()} for a, b in split([3, 1, 1], x, y)]
    check(model, data, lambda: F.cross_entropy(model(x), y), loss=lambda out, target: F.cross_entropy(out, target))
    del data[1]["batch_weight"]
    with pytest.raises(DataError, match=r"Batch 1.*batch_weight"):
        gradient(DataLoss(model, data, lambda out, target: out.mean()))


class TinyForMaskedLM(nn.Module):
    shift = 0

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(6, 3), nn.Linear(3, 6)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.tokens(input_ids).tanh()).transpose(1, 2)
        if labels is None:
            return {"logits": logits, "other": -logits}
        scores = logits[..., : logits.shape[-1] - self.shift]
        return SimpleNamespace(loss=F.cross_entropy(scores, labels[:, self.shift :]))


class TinyForCausalLM(TinyForMaskedLM):
    shift = 1


@pytest.mark.parametrize("kind", [TinyForMaskedLM, TinyForCausalLM])
def test_a_models_own_loss_weighs_by_its_scored_labels(kind):
    model, ids = kind().double(), torch.randint(6, (4, 5))
    labels = ids.masked_fill(torch.arange(5) >= torch.tensor([[5], [2], [3], [0]]), -100)
    data = [{"input_ids": a, "labels": b} for a, b in split([1, 2, 1], ids, labels)]
    result = check(model, data, lambda: model(ids, labels).loss, loss="model")
    assert result.loss_weight == 10 - 3 * kind.shift
    check(model, split([1, 3], ids, labels), lambda: model(ids, labels).loss, loss="model")


def test_output_key():
    model, ids = TinyForMaskedLM().double(), torch.randint(6, (4, 5))
    batch = {"input_ids": ids, "labels": ids}
    check(model, batch, lambda: F.cross_entropy(model(ids)["logits"], ids), loss="cross_entropy")
    check(model, batch, lambda: F.cross_entropy(model(ids)["other"], ids), loss="cross_entropy", output_key="other")
    with pytest.raises(ModelError, match="'logits', 'other'"):
        gradient(DataLoss(model, batch, "cross_entropy", output_key="scores"))


def test_a_mean_over_nothing_is_an_error():
    with pytest.raises(DataError, match="ignored"):
        gradient(DataLoss(mlp(), (randn(2, 4), torch.tensor([-100, -100])), "cross_entropy"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "hinge"},
        {"loss": nn.MSELoss},
        {"loss": nn.MSELoss(reduction="none")},
        {"loss": nn.MSELoss(), "reduction": "sum"},
        {"loss": "mse", "loss_args": {"ignore_index": 0}},
        {"loss": lambda output, target: output - target},
        {"loss": lambda output, target: output.sum().item()},
        {"loss": "mse", "params": ["0.*", "head.*"]},
    ],
)
def test_options_that_do_not_fit(options):
    with pytest.raises(ModelError):
        gradient(DataLoss(mlp(), (randn(2, 4), randn(2, 3)), **options))


def test_one_of_torchs_functions_takes_the_reduction():
    model, (x, y) = nn.Linear(3, 2), (torch.randn(5, 3), torch.randn(5, 2))
    found = gradient(DataLoss(model, (x, y), F.mse_loss, reduction="sum"))
    assert found.loss == pytest.approx((model(x) - y).square().sum().item(), rel=1e-5)
