"""One job for each checkpoint."""

import asyncio
import json
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradserve
from gradserve._request.checkpoints import checkpoints_in
from gradserve._transport import flows, progress
from tests.cluster import eventually
from tests.curvature.attribution_oracle import gradients
from tests.curvature.oracle import dense_hessian, mlp, randn

LOSS = {"loss": "cross_entropy"}
NAMES = [f"step{step}.pt" for step in (1, 2, 9, 10, 11, 100)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A folder of checkpoints, a batch, and each checkpoint's model."""
    folder, models = tmp_path_factory.mktemp("run"), [mlp() for _ in NAMES]
    for name, model in zip(NAMES, models, strict=True):
        nn.init.normal_(model[0].weight, std=len(name) + int(name[4]))
        torch.save({"epoch": 1, "model": model.state_dict()}, folder / name)
    (folder / "config.yaml").write_text("lr: 1")
    return folder, (randn(7, 4), torch.randint(3, (7,))), models


def sharpness(model, batch):
    return torch.linalg.eigvalsh(dense_hessian(F.cross_entropy(model(batch[0]), batch[1]), list(model.parameters())))[
        -1:
    ]


def test_results_come_in_natural_order_for_any_form_of_model(client, run):
    folder, batch, models = run
    expected = [sharpness(model, batch) for model in models]
    sweep = client.sweep("eigen", mlp(), batch, checkpoints=folder, tol=1e-9, **LOSS)
    assert sweep.names == NAMES
    assert_close([result.eigenvalues for result in sweep], expected)
    assert all(name in sweep.plot()._repr_svg_() for name in NAMES)
    layers = gradserve.Layers(
        [{"type": "Linear", "args": [4, 5]}, {"type": "Tanh"}, {"type": "Linear", "args": [5, 3]}]
    )
    given = [models[3].state_dict(), folder / NAMES[0]]
    listed = client.sweep("eigen", layers, batch, checkpoints=given, tol=1e-9, dtype="float64", **LOSS)
    assert_close([result.eigenvalues for result in listed], [expected[3], expected[0]])


def test_the_data_is_sent_once(client, run, monkeypatch):
    sent, send = [], flows.send
    monkeypatch.setattr(flows, "send", lambda api, files, *rest: sent.extend(files) or send(api, files, *rest))
    loader = iter([(randn(10_000, 4), torch.randint(3, (10_000,)))])
    assert len(client.sweep("grad", mlp(), loader, checkpoints=run[0], **LOSS).results) == len(NAMES)
    assert len([file for file in sent if file.size > 300_000]) == 1


def test_a_failed_checkpoint_loses_no_other(client, run):
    folder, batch, models = run
    given = [folder / NAMES[0], {"0.weight": torch.ones(2)}, folder / "absent.pt", folder / NAMES[1]]
    with pytest.warns(gradserve.JobWarning, match="2 of the 4 checkpoints failed: 1, absent.pt"):
        sweep = client.sweep("grad", mlp(), batch, checkpoints=given, **LOSS)
    assert [type(sweep[1]), type(sweep[2])] == [gradserve.InvalidModel, gradserve.RequestError]
    assert sweep[3].loss == pytest.approx(F.cross_entropy(models[1](batch[0]), batch[1]).item())
    assert "invalid_model: Shapes differ" in str(sweep)
    assert sweep.plot()._data.panels[0].series[0].x == [1, 4]
    with pytest.raises(gradserve.InvalidModel):
        client.sweep("grad", mlp(), batch, checkpoints=given[1:2], **LOSS)
    with pytest.raises(gradserve.RequestError, match="there is no such field"):
        client.sweep("grad", mlp(), batch, checkpoints=folder, k=2, **LOSS)


def test_a_checkpoint_may_lack_frozen_weights(client, run):
    _, batch, models = run
    model, head = models[0], {"2.weight": randn(3, 5), "2.bias": randn(3)}
    expected = F.cross_entropy(F.linear(model[:2](batch[0]), *head.values()), batch[1]).item()
    with pytest.raises(gradserve.InvalidModel, match="lacks 2"):
        client.sweep("grad", model, batch, checkpoints=[head], **LOSS)
    frozen = nn.Sequential(nn.Linear(4, 5).double().requires_grad_(False), *model[1:])
    frozen[0].load_state_dict(model[0].state_dict())
    assert client.sweep("grad", frozen, batch, checkpoints=[head], **LOSS)[0].loss == pytest.approx(expected)


def test_pefts_own_files_load_over_its_model(client, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"])
    model, (x, y), losses = peft.get_peft_model(mlp(), config).double(), (randn(3, 4), torch.arange(3)), []
    for step in (1, 2):
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            nn.init.normal_(weight)
        model.save_pretrained(tmp_path / f"checkpoint-{step}")
        losses.append(F.cross_entropy(model(x), y).item())
    assert [it.loss for it in client.sweep("grad", model, (x, y), checkpoints=tmp_path, **LOSS)] == pytest.approx(
        losses
    )


def test_state_dicts_that_share_the_models_memory_are_copied_in_time_or_refused(client, run):
    _, batch, models = run
    model = mlp()

    def training():
        for trained in models[:2]:
            model.load_state_dict(trained.state_dict())
            yield model.state_dict()

    losses = [F.cross_entropy(trained(batch[0]), batch[1]).item() for trained in models[:2]]
    assert [it.loss for it in client.sweep("grad", model, batch, checkpoints=training(), **LOSS)] == pytest.approx(
        losses
    )
    with pytest.raises(gradserve.RequestError, match="items 0 and 1 share their memory"):
        client.sweep("grad", model, batch, checkpoints=list(training()), **LOSS)
    with pytest.raises(gradserve.RequestError, match="belongs to the present weights"):
        client.sweep(
            "eigen", model, batch, checkpoints=run[0], preconditioner=torch.optim.Adam(model.parameters()), **LOSS
        )


def test_summed_scores_are_tracin(client, run):
    folder, batch, models = run
    fields = LOSS | {"queries": batch, "method": "dot", "checkpoints": [folder / name for name in NAMES[:2]]}
    first, second = (gradients(model, *batch) for model in models[:2])
    sweep = client.sweep("attribution", mlp(), batch, **fields)
    assert_close(sweep.sum_scores([0.1, 2]), 0.1 * first @ first.T + 2 * second @ second.T)
    with pytest.raises(gradserve.RequestError, match="top_k"):
        client.sweep("attribution", mlp(), batch, top_k=2, **fields).sum_scores()


def test_a_trainers_folder_has_a_checkpoint_in_each_subfolder(tmp_path):
    files = (
        "checkpoint-10/model.safetensors checkpoint-9/model.safetensors runs/events.out.tfevents.1 training_args.bin"
    )
    for file in (tmp_path / name for name in [*files.split(), "final-1.bin", "final-2.bin", ".hidden.pt"]):
        file.parent.mkdir(exist_ok=True)
        file.touch()
    (tmp_path / "final.index.json").write_text(json.dumps({"weight_map": {"a": "final-1.bin", "b": "final-2.bin"}}))
    assert [name for name, _ in checkpoints_in(tmp_path, "")] == ["checkpoint-9", "checkpoint-10", "final.index.json"]


class Napping(nn.Linear):
    def forward(self, x):
        time.sleep(60)  # until it is canceled
        return super().forward(x)


@pytest.fixture
def bars(monkeypatch):
    """What each bar that is opened comes to show."""
    shown = {}
    monkeypatch.setattr(progress.Meter, "count", lambda meter, *figures: shown.setdefault(meter, []).append(figures))
    return shown


def test_concurrent_calls_and_a_sweep_share_one_bar(client, bars):
    model, x = nn.Linear(1, 1), torch.ones(1, 1)
    in_the_way = client.submit("forward", Napping(1, 1), x)

    def make_way():
        try:
            eventually(lambda: any(total == 4 for figures in list(bars.values()) for _, _, total, _ in figures))
        finally:
            in_the_way.cancel()

    async def together():
        async with gradserve.AsyncClient(client.url, progress=True) as awaited:
            sweep = awaited.sweep("forward", model, x, checkpoints=[model.state_dict()] * 2)
            calls = awaited.forward(model, x), awaited.forward(model, x), sweep
            return await asyncio.gather(*calls, asyncio.to_thread(make_way))

    assert len(asyncio.run(together())[2]) == 2
    (figures,) = bars.values()
    assert max(total for _, _, total, unit in figures if unit == "jobs") == 4


def test_cancelling_it_cancels_its_jobs(client, monkeypatch):
    monkeypatch.setattr(flows, "CANCEL_SECONDS", 60)

    async def interrupted():
        async with gradserve.AsyncClient(client.url) as awaited:
            weights = [Napping(1, 1).state_dict()] * 9
            sweep = awaited.sweep("forward", Napping(1, 1), torch.ones(1, 1), checkpoints=weights, tags="interrupted")
            task = asyncio.ensure_future(sweep)
            while len(await awaited.jobs(tag="interrupted")) < 4:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(interrupted())
    records = client.jobs(tag="interrupted")
    assert len(records) < 9
    assert all(record.ended for record in records)
    assert any(record.status == "canceled" for record in records)


def test_the_command_line_sweeps_a_table(client, run, tmp_path):
    folder, (x, y), models = run
    torch.save(mlp(), tmp_path / "model.pt")
    rows = [";".join(map(str, [*row, label])) for row, label in zip(x.tolist(), y.tolist(), strict=True)]
    (tmp_path / "rows.txt").write_text("\n".join(["a;b;c;d;label", *rows]))
    words = "run eigen --model model.pt --data rows.txt --target label --loss cross_entropy --groups layer --out out"
    command = [sys.executable, "-m", "gradserve", *words.split(), "--checkpoints", folder, "--url", client.url]
    assert "step100.pt  eigenvalues" in subprocess.check_output(command, cwd=tmp_path, text=True)
    last = gradserve.load(tmp_path / "out/step100.pt.result.safetensors")
    assert_close(last.eigenvalues, sharpness(models[-1], (x, y)), rtol=1e-6, atol=0)
    assert list(last.groups) == ["0", "2"]
