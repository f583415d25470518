"""The `probe` and `interp1d` jobs on seeded random cases, against plain autograd and against the layer."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradserve
from gradserve_layers import DEQ, AdditiveCoupling, Reversible, interp1d


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class TestInterp1d:
    @pytest.mark.parametrize("seed", range(12))
    def test_it_gives_what_the_layer_gives(self, client, seed):
        draw = random.Random(seed)
        origin = draw.choice([0, 1_700_000_000, 1_700_000_000_123_456_789])
        places = [torch.int64] if origin > 2**53 else [torch.int64, torch.int32, torch.float64]
        places += [] if origin else [torch.float32, torch.bfloat16]
        x = (origin + torch.randint(1, 9, (2, 5)).cumsum(1)).flip(draw.choice([0, 1])).to(draw.choice(places))
        xnew = (origin + torch.randint(-3, 40, (6,))).to(draw.choice(places))
        values = [torch.float16, torch.float32, torch.float64, torch.int64, torch.complex64]
        y, extrapolate = (9 * torch.randn(2, 5)).to(values[seed % 5]), draw.choice(["linear", "clamp"])
        result = client.interp1d(x, y, xnew, extrapolate=extrapolate)
        assert_close(result.output, interp1d(x, y, xnew, extrapolate=extrapolate), rtol=0, atol=0)

        small = [(it - origin).double().requires_grad_() for it in (x, xnew)]
        wide = y.to(torch.promote_types(y.dtype, torch.float64)).requires_grad_()
        output = interp1d(small[0], wide, small[1], extrapolate=extrapolate)
        expected = torch.autograd.grad(output, [*small, wide], torch.ones_like(output))
        for name, gradient in zip(["x", "xnew", "y"], expected, strict=True):
            got = result.input_grad[name]
            assert_close(got, gradient.to(got.dtype), rtol=max(1e-4, 2 * torch.finfo(got.dtype).eps), atol=1e-4)

    @pytest.mark.parametrize("form", ["lists", "file", "dtype", "inline"])
    def test_timestamps_stay_exact_however_they_are_sent(self, client, http, tmp_path, form):
        start = 1_700_000_000_123_456_789
        batch = {"x": [start, start + 4], "y": [0, 2], "xnew": [start + 1]}
        if form == "inline":
            job = {"kind": "interp1d", "data": [{"inline": batch}]}
            record = http.post("/v1/jobs", json=job, headers={"Prefer": "wait=60"}).json()
            assert http.get(f"/v1/jobs/{record['id']}/result?format=json").json()["output"] == [0.5]
            return
        np.savez(tmp_path / "curve.npz", **batch)
        data = tmp_path / "curve.npz" if form == "file" else batch
        result = client.run("interp1d", data=data, dtype="float32" if form == "dtype" else None)
        assert result.output.dtype == (torch.float64 if form == "lists" else torch.float32)
        assert (result.output.tolist(), result.input_grad["x"].tolist()) == ([0.5], [-0.375, -0.125])


class View(nn.Module):
    def forward(self, x):
        return x.transpose(0, 1).transpose(0, 1)


class Constant(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.value


class Twins(nn.Module):
    def forward(self, x):
        return x, x


class Block(nn.Module):
    def __init__(self, body, shortcut, reentrant=None):
        super().__init__()
        self.body, self.shortcut, self.reentrant = body, shortcut, reentrant

    def forward(self, x):
        other = self.shortcut(x)
        out = self.body(x) if self.reentrant is None else checkpoint(self.body, x, use_reentrant=self.reentrant)
        out += other[0] * other[1] if isinstance(other, tuple) else other
        return out


def random_model(draw):
    passing = [nn.Identity, View, lambda: nn.Dropout(0.0), nn.Sequential]

    def block():
        body = nn.Sequential(nn.Linear(4, 4), draw.choice(passing)(), nn.ReLU(inplace=True), nn.Linear(4, 4))
        return Block(body, draw.choice([*passing, Constant, Twins])(), draw.choice([None, None, False, True]))

    model = nn.Sequential(nn.Linear(4, 4), block(), draw.choice(passing)(), block(), block())
    model[0].requires_grad_(draw.random() < 0.7)
    return model.double()


def by_autograd(model, x, replace):
    """Each output is cloned, and torch's own hook on the clone reads and replaces its gradient."""
    model, taps = copy.deepcopy(model), {}

    def tapped(name, tensor):
        def hook(grad):
            taps[name] = grad.clone()
            return replace.get(name)

        tensor = tensor.clone().requires_grad_()
        tensor.register_hook(hook)
        return tensor.clone()

    def tap(name):
        return lambda _module, _args, out: (
            tuple(tapped(f"{name}/{at}", it) for at, it in enumerate(out)) if type(out) is tuple else tapped(name, out)
        )

    for name, module in list(model.named_modules())[1:]:
        module.register_forward_hook(tap(name))
        if isinstance(module, Block):
            module.reentrant = None
    model(x).sum().backward()
    return taps, {name: it.grad for name, it in model.named_parameters() if it.requires_grad}


def probe(client, model, x, **fields):
    return client.probe(model, x, loss="sum", **{"taps": "*"} | fields)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, x):
        ctx.module, ctx.x = module, x.detach().requires_grad_()
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.module(ctx.x).backward(grad)
        return None, ctx.x.grad


class Recomputed(nn.Sequential):
    def forward(self, x):
        return Function.apply(self[0], x)


class Mapped(nn.Sequential):
    def forward(self, x):
        return torch.vmap(self[0])(x)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.skip, self.act = nn.Linear(4, 4), nn.Identity(), nn.Tanh()

    def forward(self, z, x):
        return self.act(0.4 * self.fc(z) + 0.1 * self.skip(z) + x)


class TestProbe:
    @pytest.mark.parametrize("seed", range(8))
    def test_each_output_has_its_own_gradient_and_replacement(self, client, seed):
        draw = random.Random(seed)
        model, x = random_model(draw), torch.randn(*draw.choice([(3,), (3, 2)]), 4).double()
        plain, _ = by_autograd(model, x, {})
        replace = {name: torch.randn_like(plain[name]) for name in draw.sample(sorted(plain), 3)}
        result = probe(client, model, x, replace=replace)
        assert_close((result.taps, result.grad), by_autograd(model, x, replace))
        assert (result.unreached, result.warnings) == ([], [])

    @pytest.mark.parametrize("frozen", [False, True])
    def test_a_change_that_mixes_two_branches_is_refused(self, client, frozen):
        block = Block(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)), nn.Identity())
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(not frozen), block)
        with pytest.raises(gradserve.InvalidModel, match=r"output of 1\.shortcut"):
            probe(client, model, torch.randn(3, 4), taps="1.shortcut")

    @pytest.mark.parametrize("exact", [False, True])
    def test_inside_a_reversible(self, client, exact):
        blocks = [AdditiveCoupling(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nn.Identity()) for _ in range(2)]
        stem, x = nn.Linear(4, 4), torch.randn(3, 4)
        expected = by_autograd(nn.Sequential(stem, nn.Sequential(*blocks), nn.Tanh()), x, {})[0]
        model = nn.Sequential(stem, Reversible(*blocks, exact=exact), nn.Tanh())
        if not exact:
            assert_close(probe(client, model, x).taps, expected)
            return
        with pytest.warns(gradserve.JobWarning, match=r"leave out 1\.0, 1\.1"):
            taps = probe(client, model, x).taps
        assert_close(taps, {name: it for name, it in expected.items() if name not in ("1.0", "1.1")})
        with pytest.raises(gradserve.InvalidModel, match=r"at 1\.0\. An exact"):
            probe(client, model, x, taps="1.0")

    def test_inside_a_cell_it_is_the_sum_over_the_unrolled_steps(self, client):
        cell, x = Cell().double(), torch.randn(3, 4).double()
        model = nn.Sequential(DEQ(copy.deepcopy(cell), tol=1e-12))
        shifts = {name: torch.zeros_like(x).requires_grad_() for name in ("fc", "skip", "act")}
        for name, module in cell.named_children():
            module.register_forward_hook(lambda _module, _args, out, name=name: out + shifts[name])
        z = torch.zeros_like(x)
        for _ in range(60):
            z = cell(z, x)
        z.sum().backward()
        result = probe(client, model, x, taps="0.cell.*")
        assert_close(result.taps, {f"0.cell.{name}": it.grad for name, it in shifts.items()})
        assert (result.unreached, result.warnings) == ([], [])
        with pytest.raises(gradserve.InvalidData, match=r"'0\.cell\.fc'.*DEQ"):
            probe(client, model, x, replace={"0.cell.fc": torch.zeros_like(x)})

    @pytest.mark.parametrize("hiding", [Recomputed, Mapped])
    def test_a_module_outside_the_graph_is_refused(self, client, hiding):
        with pytest.raises(gradserve.InvalidModel, match=r"can be read at 1\.0: "):
            probe(client, nn.Sequential(nn.Linear(4, 4), hiding(nn.Linear(4, 4))), torch.randn(3, 4))

    def test_every_module_of_a_transformer_leaves_its_gradient_as_it_is(self, client):
        model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True, norm_first=True).double()
        x = torch.randn(2, 3, 4).double()
        result = probe(client, model, x)
        model(x).sum().backward()
        assert_close(result.grad, {name: it.grad for name, it in model.named_parameters()})
        assert_close(result.taps["dropout1"].sum((0, 1)), model.self_attn.out_proj.bias.grad)
