"""The layers' kinds through the real service, against autograd on the same computation written out."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import gradserve
from gradserve_layers import DEQ, AdditiveCoupling, Reversible, Taps

CLOSE = {"rtol": 1e-7, "atol": 1e-9}


@pytest.fixture
def client(any_client):
    return any_client


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ragged(x, y):
    return list(zip(x.split([4, 3]), y.split([4, 3]), strict=True))


def labelled():
    return torch.randn(7, 4, dtype=torch.float64), torch.randint(4, (7,))


def assert_gradients(result, model, loss, x=None):
    parameters = dict(model.named_parameters())
    expected = torch.autograd.grad(loss, [*parameters.values(), *([] if x is None else [x])], materialize_grads=True)
    assert result.loss == pytest.approx(loss.item())
    assert_close(result.grad, dict(zip(parameters, expected, strict=False)), **CLOSE)
    if x is not None:
        assert_close(result.input_grad, expected[-1], **CLOSE)


class Cell(nn.Module):
    def __init__(self, gain=0.5):
        super().__init__()
        self.fc, self.gain = nn.Linear(4, 4, dtype=torch.float64), gain

    def forward(self, z, x):
        return torch.tanh(self.gain * self.fc(z) + x)


def unrolled(cell, x, z):
    for _ in range(80):
        z = cell(z, x)
    return z


class TestDeq:
    @pytest.mark.parametrize("solver", ["auto", "fixed_point", "anderson", "broyden"])
    def test_it_equals_the_unrolled_iteration(self, client, solver):
        cell, (x, y) = Cell(), labelled()
        result = client.deq(cell, ragged(x, y), loss="cross_entropy", tol=1e-11, solver=solver)
        z = unrolled(cell, x.requires_grad_(), torch.zeros_like(x))
        assert_close(result.output, z, **CLOSE)
        assert_gradients(result, cell, F.cross_entropy(z, y), x)
        assert all(0 <= result.reports["deq"][way]["residual"] <= 1e-11 for way in ("forward", "backward"))

    def test_several_scales_and_a_first_state(self, client):
        class Scales(Cell):
            def forward(self, z, x):
                fine = super().forward(z[0], x[0] + 0.1 * z[1])
                return fine, torch.tanh(0.2 * fine.mean(1, keepdim=True) + x[1].sum(1, keepdim=True))

        cell, x = Scales(), (labelled()[0], labelled()[0][:, :2])
        z0 = torch.zeros(7, 4), torch.zeros(7, 1)
        result = client.deq(cell, {"input": x, "z0": z0}, loss="sum", tol=1e-11, params="fc.w*")
        z = unrolled(cell, [part.requires_grad_() for part in x], [part.double() for part in z0])
        expected = torch.autograd.grad(z[0].sum() + z[1].sum(), [cell.fc.weight, *x])
        assert_close(result.output, z, **CLOSE)
        assert_close((result.grad["fc.weight"], *result.input_grad), expected, **CLOSE)
        assert list(result.grad) == ["fc.weight"]

    def test_not_converging_is_an_error_unless_told_to_warn(self, client):
        fields = {"loss": "cross_entropy", "max_iter": 3, "tol": 1e-12}
        with pytest.raises(gradserve.NotConverged) as caught:
            client.deq(Cell(), labelled(), **fields)
        assert caught.value.details["residual"] > 1e-12
        assert caught.value.details["layer"] == "deq"
        assert caught.value.hint
        result = client.deq(Cell(), labelled(), on_unconverged="warn", **fields)
        assert result.warnings
        assert result.reports["deq"]["forward"]["converged"] is False

    def test_a_state_unlike_the_input_asks_for_z0(self, client):
        with pytest.raises(gradserve.ModelError, match="send a z0"):
            client.deq(Cell(), torch.ones(2, 3), loss="sum")

    def test_nan_is_an_error(self, client):
        with pytest.raises(gradserve.NonFinite):
            client.deq(Cell(gain=float("nan")), labelled(), loss="cross_entropy")

    def test_a_model_that_is_no_cell_is_named(self, client):
        with pytest.raises(gradserve.InvalidModel, match=r"Linear.*f\(z, x\)"):
            client.deq(nn.Linear(4, 4), labelled(), loss="cross_entropy")


def couplings(count=3):
    def half():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh()).double()

    return nn.Sequential(*[AdditiveCoupling(half(), half()) for _ in range(count)]).eval()


def stored(blocks, x):
    x1, x2 = x.chunk(2, 1)
    for block in blocks:
        x1 = x1 + block.f(x2)
        x2 = x2 + block.g(x1)
    return torch.cat([x1, x2], 1)


def stored_inverse(blocks, y):
    y1, y2 = y.chunk(2, 1)
    for block in reversed(blocks):
        y2 = y2 - block.g(y1)
        y1 = y1 - block.f(y2)
    return torch.cat([y1, y2], 1)


class TestInvertible:
    @pytest.mark.parametrize(("direction", "written_out"), [("forward", stored), ("inverse", stored_inverse)])
    @pytest.mark.parametrize("container", [nn.Sequential, Reversible])
    def test_it_equals_stored_activations(self, client, direction, written_out, container):
        blocks, (x, y) = couplings(), labelled()
        result = client.invertible(container(*blocks), ragged(x, y), loss="cross_entropy", direction=direction)
        output = written_out(blocks, x.requires_grad_())
        assert_close(result.output, output, **CLOSE)
        assert_gradients(result, blocks, F.cross_entropy(output, y), x)
        assert 0 <= result.reconstruction_error < 1e-12

    def test_a_batch_may_call_its_entries_x_and_y(self, client):
        blocks, (x, y) = couplings(), labelled()
        result = client.invertible(blocks, {"x": x, "y": y}, loss="cross_entropy")
        assert_gradients(result, blocks, F.cross_entropy(stored(blocks, x.requires_grad_()), y), x)

    def test_train_mode_moves_each_statistic_once(self, client):
        blocks, (x, y) = couplings().train(), labelled()
        result = client.invertible(blocks, (x, y), loss="cross_entropy")
        assert_gradients(result, blocks, F.cross_entropy(stored(blocks, x), y))
        assert_close(result.buffers, dict(blocks.named_buffers()))

    def test_exact_rebuilds_the_input_bit_for_bit(self, client):
        result = client.invertible(couplings(12), labelled(), loss="cross_entropy", dtype="float32", exact=True)
        assert result.reconstruction_error == 0

    def test_an_objective_runs_both_directions(self, client):
        blocks, x = couplings(), labelled()[0]
        result = client.invertible(blocks, x, objective=lambda net, x: (net.inverse(net(x).tanh()) - x).square().mean())
        x.requires_grad_()
        assert_gradients(result, blocks, (stored_inverse(blocks, stored(blocks, x).tanh()) - x).square().mean(), x)

    def test_a_wrong_inverse_names_the_block(self, client):
        class Doubles(nn.Module):
            def forward(self, x):
                return 2 * x

            def inverse(self, y):
                return y / 3

        first, last = couplings(2)
        with pytest.raises(gradserve.NotInvertible, match="Doubles") as caught:
            client.invertible(nn.Sequential(first, Doubles(), last), labelled(), loss="cross_entropy")
        assert caught.value.details["error"] > 0.1

    def test_a_block_with_no_inverse_is_named(self, client):
        with pytest.raises(gradserve.InvalidModel, match=r"block 3 \(ReLU\)"):
            client.invertible(couplings().append(nn.ReLU()), labelled(), loss="cross_entropy")


class TestLayersInsideAModel:
    def models(self, **options):
        blocks, cell = couplings(2), Cell()
        ours = nn.Sequential(Reversible(*blocks), DEQ(cell, tol=1e-12, **options))
        return ours, lambda x: unrolled(cell, stored(blocks, x), torch.zeros_like(x))

    def test_grad_and_hvp_are_right_and_report(self, client):
        (model, written_out), (x, y) = self.models(), labelled()
        loss, parameters = F.cross_entropy(written_out(x), y), dict(model.named_parameters())
        vector = {name: torch.randn_like(parameter) for name, parameter in parameters.items()}
        gradient = torch.autograd.grad(loss, list(parameters.values()), create_graph=True)
        product = torch.autograd.grad(gradient, list(parameters.values()), list(vector.values()))
        model(x).sum().backward()  # a model that has been used travels too
        first = client.grad(model, ragged(x, y), loss="cross_entropy")
        second = client.hvp(model, ragged(x, y), loss="cross_entropy", vector=vector)
        assert_close(tuple(first.grad.values()), gradient, **CLOSE)
        assert_close(tuple(second.hvp.values()), product, **CLOSE)
        for result in (first, second):
            assert result.warnings == []
            assert result.reports["1"]["forward"]["evaluations"] > 1
            assert list(result.reports) == ["0", "1"]

    def test_an_error_names_the_layer_and_the_batch(self, client):
        with pytest.raises(gradserve.NotConverged, match="Batch 0, layer 1: "):
            client.grad(self.models(max_iter=2)[0], labelled(), loss="cross_entropy")


class TestInterp1d:
    def test_values_and_gradients(self, client):
        x, y, xnew = torch.tensor([0.0, 1, 3]), torch.tensor([[0.0, 2, 0], [1, 1, 5]]), torch.tensor([0.5, 2, 4])
        result = client.interp1d(x, y, xnew, grad_output=torch.tensor([[1.0, 0, 0], [0, 2, 0]]))
        assert result.output.tolist() == [[1, 1, -1], [1, 3, 7]]
        assert result.input_grad["xnew"].tolist() == [2, 4, 0]
        assert result.input_grad["y"].tolist() == [[0.5, 0.5, 0], [0, 1, 1]]
        assert result.input_grad["x"].tolist() == [-1, -3, -2]

    def test_lists_arrays_and_clamping(self, client):
        result = client.interp1d([0, 1], np.array([2.0, 4.0]), [0.25, 9], extrapolate="clamp")
        assert result.output.tolist() == [2.5, 4]
        assert result.input_grad["xnew"].tolist() == [2, 0]

    def test_inline_over_http(self, http):
        job = {"kind": "interp1d", "data": [{"inline": {"x": [0, 2], "y": [0, 1], "xnew": [1]}}]}
        record = http.post("/v1/jobs", json=job, headers={"Prefer": "wait=60"}).json()
        assert http.get(f"/v1/jobs/{record['id']}/result?format=json").json() == {
            "output": [0.5],
            "input_grad/x": [-0.25, -0.25],
            "input_grad/y": [0.5, 0.5],
            "input_grad/xnew": [0.5],
        }

    @pytest.mark.parametrize(
        ("changes", "error", "text"),
        [
            ({"x": [[0, 1, 2], [0, 2, 1]]}, gradserve.InvalidData, "[Rr]ow"),
            ({"y": [1, 2]}, gradserve.InvalidData, "2"),
            ({"xnew": [5], "extrapolate": "raise"}, gradserve.InvalidData, "5"),
            ({"xnew": "half"}, gradserve.InvalidData, "xnew"),
            ({"grad_output": [1, 1]}, gradserve.InvalidData, "grad_output"),
            ({"y": [0, float("nan"), 1]}, gradserve.NonFinite, "NaN"),
            ({"loss": "mse"}, gradserve.RequestError, "loss"),
        ],
    )
    def test_bad_input_is_named(self, client, changes, error, text):
        with pytest.raises(error, match=text):
            client.interp1d(**{"x": [0, 1, 2], "y": [0, 1, 0], "xnew": [0.5]} | changes)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head, self.dead = (nn.Linear(4, 4, dtype=torch.float64) for _ in range(3))

    def forward(self, x):
        hidden = self.trunk(x).relu_()
        self.dead(hidden)
        return self.head(hidden)


class Unbinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.taps = nn.Linear(4, 8, dtype=torch.float64), Taps()

    def forward(self, x):
        unused, used = self.fc(x).view(-1, 2, 4).unbind(1)
        self.taps.watch(unused, name="unused")
        self.taps.watch(used, name="used", hook=lambda grad: grad.clamp(-0.05, 0.05))
        return used


class TestProbe:
    def test_taps_are_those_of_one_joined_batch(self, client):
        model, (x, y) = Branches(), labelled()
        result = client.probe(model, ragged(x, y), loss="cross_entropy", taps=["trunk", "*ead"])
        hidden = model.trunk(x)
        output = model.head(hidden.relu())
        loss = F.cross_entropy(output, y)
        trunk, head = torch.autograd.grad(loss, [hidden, output], retain_graph=True)
        assert_close(result.taps, {"trunk": trunk, "dead": torch.zeros_like(head), "head": head}, **CLOSE)
        assert result.unreached == ["dead"]
        assert_gradients(result, model, loss)

    def test_a_replacement_flows_back_from_a_dead_branch(self, client):
        model, (x, y) = Branches(), labelled()
        given = torch.randn_like(x)
        result = client.probe(model, ragged(x, y), loss="cross_entropy", taps="dead", replace={"dead": given})
        loss = F.cross_entropy(model(x), y)
        steered = (model.dead(model.trunk(x).relu()) * given).sum()
        assert_gradients(result, model, loss + steered - steered.detach())
        assert not result.taps["dead"].any()

    def test_the_models_own_taps_and_hooks(self, client):
        model, (x, y) = Unbinds(), labelled()
        given = torch.randn_like(x)
        result = client.probe(model, ragged(x, y), loss="cross_entropy", replace={"unused": given})
        unused, used = copy.deepcopy(model.fc)(x).detach().view(-1, 2, 4).unbind(1)
        (arrived,) = torch.autograd.grad(F.cross_entropy(used.requires_grad_(), y), used)
        assert_close(result.taps, {"unused": torch.zeros_like(unused), "used": arrived}, **CLOSE)
        assert_close(result.grad["fc.weight"], torch.cat([given, arrived.clamp(-0.05, 0.05)], 1).T @ x, **CLOSE)
        assert result.unreached == ["unused"]

    def test_tuples_and_repeated_calls_have_names_of_their_own(self, client):
        class Twice(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell = nn.LSTMCell(4, 4)

            def forward(self, x):
                return self.cell(x, self.cell(x))[0]

        result = client.probe(Twice(), labelled(), loss="cross_entropy", taps="cell")
        assert list(result.taps) == ["cell/0", "cell/1", "cell#2/0", "cell#2/1"]

    def test_a_frozen_layer_still_has_a_gradient_at_its_output(self, client):
        model, batch = Branches(), labelled()
        expected = client.probe(model, batch, loss="cross_entropy", taps="trunk").taps
        model.trunk.requires_grad_(False)
        assert_close(client.probe(model, batch, loss="cross_entropy", taps="trunk").taps, expected)

    @pytest.mark.parametrize(
        ("fields", "error", "text"),
        [
            ({"taps": "tail"}, gradserve.InvalidModel, "'tail'.*trunk"),
            ({}, gradserve.InvalidModel, "nothing to probe"),
            ({"taps": "head", "replace": {"tail": torch.ones(7, 4)}}, gradserve.InvalidData, "'tail'"),
            ({"taps": "head", "replace": {"head": torch.ones(6, 4)}}, gradserve.InvalidData, r"\(6, 4\)"),
            ({"taps": "head", "replace": {"head": torch.ones(8, 4)}}, gradserve.InvalidData, r"\(8, 4\)"),
        ],
    )
    def test_bad_input_is_named(self, client, fields, error, text):
        with pytest.raises(error, match=text):
            client.probe(Branches(), ragged(*labelled()), loss="cross_entropy", **fields)


SOURCE = """
import torch
from gradserve_layers import AdditiveCoupling

class Cell(torch.nn.Linear):
    def forward(self, z, x):
        return 0.5 * z + x + 0 * self.bias

def coupling():
    return AdditiveCoupling(torch.nn.Identity(), torch.nn.Identity())
"""


@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        ("deq --model m.py:Cell --kwargs SIZE --loss sum --data b.npz --set tol=1e-7", "output", [[2.0, 4.0]]),
        ("invertible --model m.py:coupling --loss sum --data b.npz", "output", [[3.0, 5.0]]),
        ("probe --model m.py:coupling --loss sum --data b.npz --tap g", "taps/g", [[1.0]]),
        ("interp1d --data curve.npz", "output", [1.5]),
    ],
)
def test_each_kind_runs_from_the_command_line(client, tmp_path, arguments, name, expected):
    (tmp_path / "m.py").write_text(SOURCE)
    np.savez(tmp_path / "b.npz", input=np.float32([[1, 2]]))
    np.savez(tmp_path / "curve.npz", x=np.float32([0, 2]), y=np.float32([1, 2]), xnew=np.float32([1]))
    words = [json.dumps({"in_features": 2, "out_features": 2}) if it == "SIZE" else it for it in arguments.split()]
    command = [sys.executable, "-m", "gradserve", "run", *words, "--url", client.url, "--out", "out"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_close(load_file(tmp_path / "out")[name], torch.tensor(expected))
