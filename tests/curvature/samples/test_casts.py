"""A float64 model whose loss is cast to float32, as Hugging Face's are, rounds as float32 does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import DataLoss, ModelError, attribution, gradient, per_sample_gradient
from tests.curvature import attribution_oracle
from tests.curvature.oracle import assert_close, flat, randn

pytestmark = pytest.mark.filterwarnings("error")


def in_float32(output, target, reduction="mean"):
    return F.cross_entropy(output.float(), target, reduction=reduction)


class Scoring(nn.Linear):
    mixing = 0.0

    def forward(self, x, labels):
        return in_float32(super().forward(x + self.mixing * x.roll(1, 0)), labels)


@pytest.fixture
def case():
    torch.manual_seed(0)
    plain, scoring, x, y = nn.Linear(4, 3).double(), Scoring(4, 3).double(), randn(7, 4), torch.randint(3, (7,))
    scoring.load_state_dict(plain.state_dict())
    return plain, scoring, (x, y), attribution_oracle.gradients(plain, x, y)


def test_each_sample_has_its_gradient(case):
    plain, scoring, batch, expected = case
    for of in (DataLoss(scoring, batch, "model"), DataLoss(plain, batch, in_float32)):
        rows = torch.cat([stack.flatten(1) for stack in per_sample_gradient(of).params.values()], 1)
        assert_close(rows, expected, 1e-6)
        assert_close(attribution(of, batch, method="dot").scores, expected @ expected.T, 1e-5)


def test_slight_mixing_is_still_refused(case):
    _, scoring, batch, _ = case
    scoring.mixing = 0.01
    with pytest.raises(ModelError, match="mixes samples"):
        per_sample_gradient(DataLoss(scoring, batch, "model"))


def test_a_batch_is_cut_into_pieces(case):
    plain, scoring, batch, expected = case
    summed = DataLoss(plain, batch, lambda *given: in_float32(*given, "sum"), reduction="sum", pieces=2)
    assert_close(flat(gradient(summed).params.values()), expected.sum(0), 1e-6)
    assert_close(flat(gradient(DataLoss(scoring, batch, "model", pieces=2)).params.values()), expected.mean(0), 1e-6)
