import pytest
import torch
from torch import nn

from gradserve_curvature import DataOutput, jacobian
from tests.curvature.attribution_oracle import covered
from tests.curvature.laplace_oracle import jacobian as dense_jacobian
from tests.curvature.oracle import assert_close, randn


def computed(model, x, **options):
    results = []
    jacobian(DataOutput(model, x, **options), results.append, wrt="params")
    return results[0].derivative


def joined(parts, model):
    return torch.cat(
        [part.flatten(-weight.ndim) for part, weight in zip(parts.values(), model.parameters(), strict=True)], -1
    )


@pytest.mark.parametrize("name", ["reused", "depthwise", "tied table", "checkpoint"])
def test_it_is_autograds(name):
    model, x, _ = covered(name, 3)
    assert_close(joined(computed(model, x), model), dense_jacobian(model, x), 1e-7)


def test_samples_may_interact():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double(), randn(4, 3)
    assert_close(joined(computed(model, x), model), dense_jacobian(model, x))


class TwoHeads(nn.Linear):
    def forward(self, x):
        return {"plain": super().forward(x), "count": x.argmax(1), "input": x}


def test_it_is_nested_as_the_output_and_then_by_name():
    found = computed(TwoHeads(3, 2), torch.randn(4, 3), params="bias")
    assert_close(found, {"plain": {"bias": torch.eye(2).expand(4, 2, 2)}, "input": {"bias": torch.zeros(4, 3, 2)}})
