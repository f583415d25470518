"""The kind `deq` gives what the same layer gives in one's own process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from gradserve_layers import DEQ


class Cell(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.linear, self.inner = nn.Linear(4, 4), inner or nn.Identity()

    def forward(self, z, x):
        return torch.tanh(0.5 * self.inner(self.linear(z)) + x)


class Injected(DEQ):
    def __init__(self, cell, **options):
        super().__init__(cell, **options)
        self.inject = nn.Linear(4, 4)

    def forward(self, x):
        return 2 * super().forward(self.inject(x))


class Shifted(DEQ):
    def forward(self, x, z0=None):
        return super().forward(x + 1, z0)


def hooked(cell, **options):
    layer = DEQ(cell, **options)
    layer.register_forward_pre_hook(lambda module, args: (args[0].sin(),))
    return layer


# Loose ones, so that an option that is lost shows in the answer.
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "tol": st.sampled_from([1e-5, 1e-2]),
        "solver": st.sampled_from(["auto", "fixed_point", "broyden"]),
        "backward_tol": st.just(0.1),
        "phantom_steps": st.just(2),
    },
)


@settings(max_examples=16, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    wrap=st.sampled_from([None, DEQ, Injected, Shifted, hooked]),
    inner=st.sampled_from([lambda: None, lambda: nn.BatchNorm1d(4, eps=1.0), lambda: DEQ(Cell(), tol=1e-9)]),
    own=OPTIONS,
    fields=OPTIONS,
)
def test_the_job_is_its_layer(any_client, wrap, inner, own, fields):
    torch.manual_seed(0)
    cell = Cell(inner())
    model = (cell if wrap is None else wrap(cell, backward_solver="anderson", **own)).double()
    x, target = torch.randn(2, 5, 4, dtype=torch.float64)
    result = any_client.deq(model, (x, target), loss="mse", **fields)

    model = copy.deepcopy(model)
    layer = DEQ(model) if wrap is None else model
    vars(layer).update(fields)
    output = layer(x.requires_grad_())
    loss = F.mse_loss(output, target)
    loss.backward()
    assert result.loss == pytest.approx(loss.item())
    assert_close((result.output, result.input_grad), (output, x.grad))
    assert_close(result.grad, {name: parameter.grad for name, parameter in model.named_parameters()})
    assert result.reports["deq"]["forward"]["evaluations"] == layer.report.forward.evaluations
