"""Plots from real jobs, through the service and the SDK."""

import asyncio
import pickle
import xml.etree.ElementTree as ET

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradserve
from gradserve_layers import DEQ

X, Y = torch.linspace(-2, 2, 24).reshape(6, 4).sin().double(), torch.tensor([0, 1, 2, 0, 1, 2])
LOSS = {"loss": "cross_entropy"}


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 3)).double()


def panels(http, result):
    assert result.record.has_plot
    return http.get(f"/v1/jobs/{result.id}/plot.json").json()["panels"]


def words(svg):
    return ["".join(it.itertext()) for it in ET.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def hessian(net):
    names, values = zip(*net.named_parameters(), strict=True)

    def loss(flat):
        parts = [it.view_as(like) for it, like in zip(flat.split([it.numel() for it in values]), values, strict=True)]
        return F.cross_entropy(torch.func.functional_call(net, dict(zip(names, parts, strict=True)), X), Y)

    return torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(values))


def test_gradient_flow_has_each_layers_norm_and_is_served_as_an_inert_picture(client, http, net):
    result = client.grad(net, (X, Y), wrt="both", **LOSS)
    x = X.clone().requires_grad_()
    F.cross_entropy(net(x), Y).backward()
    expected = [x.grad.norm()] + [torch.cat([it.grad.flatten() for it in net[at].parameters()]).norm() for at in (0, 2)]
    (panel,) = panels(http, result)
    assert panel["names"] == ["(input)", "0", "2"]
    assert panel["series"][0]["y"] == pytest.approx(torch.stack(expected).tolist())

    reply = http.get(f"/v1/jobs/{result.id}/plot.svg")
    assert reply.headers["content-type"] == "image/svg+xml"
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert reply.headers["content-security-policy"] == "default-src 'none'; style-src 'unsafe-inline'; sandbox"
    assert {"Gradient flow", "gradient norm", "layer", "(input)"} <= set(words(reply.text))
    assert pickle.loads(pickle.dumps(result)).plot()._repr_svg_() == reply.text


def test_a_probe_plots_its_taps(client, http, net):
    result = client.probe(net, (X, Y), taps=["0", "1"], **LOSS)
    taps, layers = panels(http, result)
    assert (taps["names"], layers["names"]) == (["0", "1"], ["0", "2"])
    assert taps["series"][0]["y"] == pytest.approx([it.norm().item() for it in result.taps.values()])


def test_the_spectrum_and_the_trace_are_the_dense_hessians(client, http, net):
    dense = hessian(net)
    (panel,) = panels(http, client.eigen(net, (X, Y), k=3, tol=1e-9, **LOSS))
    assert panel["series"][0]["y"] == pytest.approx(torch.linalg.eigvalsh(dense).flip(0)[:3].tolist())
    for kind in (client.trace, client.diagonal):
        (panel,) = panels(http, kind(net, (X, Y), **LOSS))
        assert panel["series"][0]["y"] == pytest.approx([it.sum().item() for it in dense.diag().split([15, 12])])
    result = client.density(net, (X, Y), **LOSS)
    (panel,) = panels(http, result)
    assert (panel["series"][0]["x"], panel["series"][0]["y"]) == (result.grid.tolist(), result.density.tolist())


def test_a_solves_history_is_the_least_residual_in_each_krylov_space(client, http, net):
    matrix, b = hessian(net) + 3 * torch.eye(27), torch.ones(27).double()
    result = client.solve(net, (X, Y), vector=b, damping=3, **LOSS)
    (panel,) = panels(http, result)
    history = panel["series"][0]["y"]
    assert (len(history), history[0], history[-1]) == (result.products + 1, 1, result.residual)
    for steps in (1, 2, 3):
        images = torch.stack([matrix.matrix_power(it + 1) @ b for it in range(steps)], 1).numpy()
        assert history[steps] == pytest.approx(np.linalg.lstsq(images, b.numpy())[1][0] ** 0.5 / 27**0.5)

    result = client.influence(net, (X, Y), query=(X[:1], Y[:1]), damping=0.1, **LOSS)
    (panel,) = panels(http, result)
    assert (panel["series"][0]["y"][-1], panel["level"]["y"]) == (result.residual, 1e-4)


def test_a_deq_inside_a_model_plots_its_solves_and_keeps_them_out_of_the_record(client, http):
    class Halving(nn.Module):
        def forward(self, z, x):
            return z / 2 + x

    model = nn.Sequential(nn.Linear(4, 3), DEQ(Halving(), solver="fixed_point")).double()
    result = client.grad(model, (X, Y), **LOSS)
    _, solves = panels(http, result)
    assert [it["label"] for it in solves["series"]] == ["1, forward", "1, backward"]
    report = result.reports["1"]["forward"]
    assert solves["series"][0]["y"] == pytest.approx([1 / (2**n - 1) for n in range(1, report["evaluations"] + 1)])
    assert "residuals" not in report


def test_a_spread_result_plots_the_merged_gradient(client, net):
    batches = list(zip(X.split(2), Y.split(2), strict=True))
    whole, merged = (client.grad(net, batches, **LOSS, **it).plot()._data.panels for it in ({}, {"spread": 3}))
    assert len(merged) == 1
    assert merged[0].series[0].y == pytest.approx(whole[0].series[0].y)


def test_a_result_saves_its_plot_once_its_client_is_closed(client, net, tmp_path):
    async def compute():
        async with gradserve.AsyncClient(client.url) as other:
            return await other.grad(net, (X, Y), **LOSS)

    result = asyncio.run(compute())
    for name, start in [("a.svg", b"<?xml"), ("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")]:
        result.plot(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    with pytest.raises(gradserve.RequestError, match=r"\.svg, \.png or \.pdf"):
        result.plot(tmp_path / "a.gif")


def test_a_job_with_no_plot_is_refused(client, http, net):
    result = client.hvp(net, (X, Y), vector=torch.ones(27), **LOSS)
    reply = http.get(f"/v1/jobs/{result.id}/plot.svg")
    assert (result.record.has_plot, reply.status_code) == (False, 404)
    assert "has no plot" in reply.json()["detail"]
    with pytest.raises(gradserve.RequestError, match="This hvp result has no plot"):
        result.plot()

    job = client.submit("grad", net, (X, Y), device="cuda", **LOSS)
    job.cancel()
    reply = http.get(f"/v1/jobs/{job.id}/plot.svg")
    assert reply.status_code == 409
    assert "no plot: its status is canceled" in reply.json()["detail"]
