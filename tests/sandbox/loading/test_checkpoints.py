"""Checkpoints as people save them."""

import argparse
import gzip
import io
import json
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.sandbox.loading.code.forgetting import forget_user_code
from gradserve_worker.sandbox.loading.model import load_model
from tests.folder_host import FolderHost

SOURCE = """\
from torch import nn

def build(tied=False, parallel=False):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    if tied:
        model[2].weight = model[0].weight
    return nn.DataParallel(model) if parallel else model

def half():
    return build().bfloat16()

def lazy():
    return nn.LazyLinear(300)

class Rescaled(nn.Linear):
    def _load_from_state_dict(self, state, *rest):
        state["weight"] *= 2
        super()._load_from_state_dict(state, *rest)

def normed():
    return nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
"""

pytestmark = pytest.mark.filterwarnings("error:The checkpoint")


@pytest.fixture
def host(tmp_path):
    yield FolderHost(tmp_path)
    forget_user_code()


@pytest.fixture
def weights():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model(torch.randn(8, 3))
    return dict(model.state_dict())


def saved(content, write=torch.save, **options):
    buffer = io.BytesIO()
    write(content, buffer, **options)
    return buffer.getvalue()


def load(host, *files, key=None, dtype=None, factory="build", **kwargs):
    shards = [host.add(file) for file in files]
    model = {"format": "source", "source": host.add(SOURCE), "factory": factory, "kwargs": kwargs}
    model |= {"checkpoint": shards[0] if len(shards) == 1 else {"shards": shards}, "checkpoint_key": key}
    return load_model(host.job(kind="grad", loss="sum", data=[{"inline": {}}], model=model, dtype=dtype)).module


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def built(weights):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model.load_state_dict(weights)
    return model


def from_cuda(weights, **options):
    """A file differs by its device only in the tag beside each storage."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
        content = saved(weights, **options)
    assert b"cuda:1" in content
    return content


def indexed(weights, encoding="utf-8"):
    """An index, then its shards."""
    index = {"metadata": {}, "weight_map": {name: f"part-{name[0]}.safetensors" for name in weights}}
    shards = [{name: it for name, it in weights.items() if name[0] == layer} for layer in "012"]
    return [json.dumps(index, indent=2).encode(encoding), *map(safetensors.torch.save, shards)]


WAYS = {
    "cuda": lambda w: [from_cuda(w)],
    "old cuda": lambda w: [from_cuda(w, _use_new_zipfile_serialization=False)],
    "large cuda": lambda w: [from_cuda({"net": w, "replay": torch.ones(100_000), "args": argparse.Namespace()})],
    "index": indexed,
    "index from PowerShell": lambda w: indexed(w, "utf-16")[::-1],
    "gzip": lambda w: [gzip.compress(saved(w))],
    "pickled arrays": lambda w: [pickle.dumps({name: it.numpy() for name, it in w.items()})],
    "whole module": lambda w: [saved(built(w))],
    "module among others": lambda w: [saved({"model": nn.DataParallel(built(w)), "loss": nn.MSELoss()})],
    "parameters": lambda w: [saved(built(w).state_dict(keep_vars=True))],
    "recomputed": lambda w: [
        saved({name.replace("0.", "0._checkpoint_wrapped_module."): it for name, it in w.items()})
    ],
    "torch": lambda w: [saved(w)],
    "old torch": lambda w: [saved(w, _use_new_zipfile_serialization=False)],
    "protocol 4": lambda w: [saved(w, pickle_protocol=4)],
    "safetensors": lambda w: [safetensors.torch.save(w)],
    "npz": lambda w: [saved(w, lambda content, file: np.savez(file, **content))],
    "shards": lambda w: [saved(dict(list(w.items())[:3])), safetensors.torch.save(dict(list(w.items())[3:]))],
    "data parallel": lambda w: [saved(prefixed("module.", w))],
    "compiled": lambda w: [saved(prefixed("module._orig_mod.", w))],
    "compiled inside": lambda w: [saved({name.replace("0.", "0._orig_mod."): value for name, value in w.items()})],
    "lightning": lambda w: [saved({"state_dict": prefixed("net.", w), "epoch": 3})],
    "tuple": lambda w: [saved((w, 3))],
    "training state": lambda w: [
        saved(
            {
                "model_state_dict": w,
                "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
                "args": argparse.Namespace(lr=0.1),
                "best": np.float64(0.5),
                "rng": torch.get_rng_state(),
            }
        )
    ],
}


@pytest.mark.parametrize("way", WAYS)
def test_it_loads(host, weights, way):
    torch.testing.assert_close(dict(load(host, *WAYS[way](weights)).state_dict()), weights, rtol=0, atol=0)


def test_a_wrapped_model_takes_plain_weights(host, weights):
    torch.testing.assert_close(dict(load(host, saved(weights), parallel=True).module.state_dict()), weights)


@pytest.mark.parametrize("nested", [True, False])
def test_two_sets_need_a_key(host, weights, nested):
    ema = {name: value + 1 for name, value in weights.items()}
    flat = {"state_dict": prefixed("model.", weights) | prefixed("ema.", ema)}
    file = saved({"model": weights, "ema": ema} if nested else flat)
    with pytest.raises(JobFailure, match=r"several sets .*model, .*ema"):
        load(host, file)
    torch.testing.assert_close(dict(load(host, file, key="ema").state_dict()), ema)
    with pytest.raises(JobFailure, match="no weights under 'best'"):
        load(host, file, key="best")


def test_an_averaged_model_is_a_second_set(host, weights):
    model = built(weights)
    averaged = torch.optim.swa_utils.AveragedModel(model)
    nn.init.ones_(averaged.module[0].weight)
    file = saved({"model": model.state_dict(), "ema": averaged.state_dict()})
    with pytest.raises(JobFailure, match=r"several sets .*model, ema"):
        load(host, file)
    with pytest.warns(UserWarning, match="does not use: n_averaged"):
        assert torch.equal(load(host, file, key="ema")[0].weight, torch.ones(3, 3))


@pytest.mark.filterwarnings("ignore", "error:The checkpoint")
def test_what_a_lightning_trainer_saves(host, weights, tmp_path):
    import lightning

    class Trained(lightning.LightningModule):
        def __init__(self, net, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.net = net

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)

    trained = Trained(built(weights))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    trainer.fit(trained, torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
    (path,) = tmp_path.glob("checkpoints/*.ckpt")
    torch.testing.assert_close(load(host, path.read_bytes()).state_dict(), trained.net.state_dict(), rtol=0, atol=0)


def test_mapped_weights_reach_modules_that_load_in_their_own_way(host):
    layer = nn.Linear(300, 300)
    file = saved(layer.state_dict())
    assert torch.equal(load(host, file, factory="lazy").weight, layer.weight)
    assert torch.equal(load(host, file, factory="Rescaled", in_features=300, out_features=300).weight, 2 * layer.weight)


def test_tied_weights_stay_tied(host, weights):
    with pytest.raises(JobFailure, match=r"0\.weight, 2\.weight are one tied weight"):
        load(host, saved(weights), tied=True)
    del weights["0.weight"]
    model = load(host, saved(weights), tied=True)
    assert model[0].weight is model[2].weight
    assert torch.equal(model[0].weight, weights["2.weight"])


def test_precision_is_never_lost_silently(host, weights):
    weights["0.weight"] = torch.randn(3, 3, dtype=torch.float64)
    weights["2.weight"] = weights["2.weight"].half()
    assert torch.equal(load(host, saved(weights), dtype="float64")[0].weight, weights["0.weight"])
    with pytest.warns(UserWarning, match=r"float64 weights, such as 0\.weight, were rounded"):
        assert torch.equal(load(host, saved(weights))[2].weight, weights["2.weight"].float())


def test_one_half_precision_is_not_the_other(host, weights):
    with pytest.warns(UserWarning, match=r'float16 weights.* bfloat16\. Pass dtype="float32"'):
        load(host, saved(built(weights).half().state_dict()), factory="half")


def test_extra_keys_are_named(host, weights):
    with pytest.warns(UserWarning, match=r"does not use: head\.weight"):
        load(host, saved({"model": weights | {"head.weight": torch.ones(1)}}))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_module_may_rename_older_keys(host):
    old = nn.utils.weight_norm(nn.Linear(3, 3))
    torch.testing.assert_close(load(host, saved(old.state_dict()), factory="normed").weight, old.weight)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda w: [saved({k: v for k, v in w.items() if k != "2.bias"})], r"lacks 1 of the model's weights: 2\.bias"),
        (lambda w: [saved(w | {"0.bias": torch.ones(5)})], r"0\.bias is \[5\] in the checkpoint and \[3\] in the"),
        (lambda w: [saved({"fc.kernel": torch.ones(1)})], r"lacks 8 .* It has fc\.kernel instead"),
        (lambda w: [saved(w), saved({"0.bias": torch.ones(3)})], r"different values for 0\.bias"),
        (lambda w: indexed(w)[:-1], r"not sent: part-2\.safetensors\."),
        (lambda w: indexed(w)[:1], r"not sent: part-0\.safetensors, part-1"),
        (lambda w: ['{"model_type": "gpt2"}', saved(w)], "Shard 0 of the checkpoint is JSON"),
        (lambda w: ["<!DOCTYPE html>"], "HTML"),
        (lambda w: [saved(w | {"0.weight": torch.ones(3, 3, dtype=torch.int8)})], r"quantized: 0\.weight"),
        (lambda w: [saved(built(w).to("meta").state_dict())], "meta device"),
        (lambda w: [saved(torch.ones(3))], "holds a Tensor"),
        (lambda w: [saved(w)[:200]], "cut off"),
        (lambda w: ["version https://git-lfs.github.com/spec/v1\n"], "Git LFS pointer"),
    ],
)
def test_a_wrong_checkpoint_is_explained(host, weights, damage, message):
    with pytest.raises(JobFailure, match=message) as failure:
        load(host, *damage(weights))
    assert failure.value.code == "invalid_model"
