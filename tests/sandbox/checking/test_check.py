"""The kind `check`, on models whose faults, or lack of them, are known by construction."""

import random
import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError

from gradserve_curvature._loss import large_logits
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.jobs import check as kind
from tests.folder_host import FolderHost
from tests.sandbox.checking import checked_models

ROOT = Path(__file__).parents[3]
SOURCE = Path(checked_models.__file__).read_text()
CODES = {
    "wrong_backward": ["slightly_off", "off_in_reversible", "off_in_checkpoint", "second_input", "float32_sign"],
    "no_second_derivative": ["once", "numpy_backward", "intermediate", "margin", "by_keyword", "envelope"],
    "straight_through": ["sign", "rounding", "hard", "reversal", "binary_weight", "gumbel"],
    "gradient_cut": ["detach", "partial", "data", "item", "tensor", "numpy", "no_grad", "written", "sample"],
    "hook_changes_gradient": ["hook", "module_hook"],
    "wrong_gradient": ["quantised"],
    "unreached_parameter": ["idle"],
    "non_finite": ["log", "overflow", "root", "where"],
    "backward_fails": ["overwritten"],
}
CODE_OF = {name: code for code, names in CODES.items() for name in names}


class Host(FolderHost):
    def declare_code(self, filename, text):
        self.code[filename] = Code(path=filename, name=filename, text=text)

    def check(self, *names, factory="stack", seed=0, batches=None, source=SOURCE, **fields):
        torch.manual_seed(seed)
        batches = batches or [(torch.randn(10, 6), torch.randint(3, (10,)))]
        model = {"format": "source", "source": self.add(source), "factory": factory, "args": names}
        data = [self.add_tensors(it) for it in batches]
        job = self.job(kind="check", model=model, data=data, seed=seed, **{"mode": "train"} | fields)
        with warnings.catch_warnings(record=True) as self.said:
            warnings.simplefilter("always")
            values = kind.run(job).values
        assert values["ok"] == (not values["findings"])
        return values["findings"]

    def function(self, name):
        return {"source": self.add(SOURCE), "name": name}


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def marks(finding):
    return finding["where"]["code"].rpartition("# ")[2].split(", ")


@pytest.mark.parametrize("name", checked_models.SOUND)
def test_a_sound_layer_is_confirmed(host, name):
    assert host.check(name) == []


@pytest.mark.parametrize("seed", range(8))
def test_a_random_sound_model_raises_no_alarm(host, seed):
    names = random.Random(seed).sample(list(checked_models.SOUND), 4)
    assert host.check(*names, seed=seed, loss=[None, "cross_entropy"][seed % 2]) == []


@pytest.mark.parametrize("name", CODE_OF)
def test_a_fault_among_innocent_suspects_is_found_once(host, name):
    (finding,) = host.check("function", "log_sum_exp", name, "logged")
    assert finding["code"] == CODE_OF[name]
    assert finding["details"]["layer"].split(".")[0] == "3"
    assert finding["hint"]
    if name not in ("quantised", "idle"):
        assert name in marks(finding)


@pytest.mark.parametrize(
    "names",
    [
        ("numpy", "detach"),
        ("partial", "slightly_off", "hook"),
        ("item", "sign", "once", "idle"),
        ("where", "data", "second_input"),
        ("slightly_off", "log"),
        ("slightly_off", "item"),
    ],
)
def test_faults_neither_hide_nor_multiply(host, names):
    assert sorted(it["code"] for it in host.check(*names)) == sorted(CODE_OF[it] for it in names)


def test_a_sparse_gradient_is_not_blamed_for_a_nan(host):
    assert [marks(it) for it in host.check("sparse", "where")] == [["where"]]


def test_the_figures(host):
    assert host.check("slightly_off")[0]["details"]["ratio"] == pytest.approx(1.01)
    assert "input 1 (b)" in host.check("second_input")[0]["message"]
    assert host.check("detach")[0]["details"]["unreached"] == ["0.weight", "0.bias", "1.inner.weight", "1.inner.bias"]
    assert host.check("partial")[0]["details"]["unreached"] == []
    assert "may be meant" in host.check("rounding")[0]["hint"]
    assert "select again" in host.check("where")[0]["hint"]
    assert host.check("root")[0]["details"].items() >= {"operation": "Sqrt", "direction": "backward"}.items()
    assert host.check("log")[0]["details"].items() >= {"operation": "log", "direction": "forward"}.items()


def test_own_losses_and_objectives_are_checked(host):
    assert [marks(it) for it in host.check(loss=host.function("cut_loss"))] == [["cut_loss"]]
    assert [marks(it) for it in host.check(objective=host.function("lost_penalty"))] == [["lost_penalty"]]
    assert host.check("function", objective=host.function("penalty")) == []


def test_a_model_without_parameters_is_checked_by_its_input(host):
    assert [marks(it) for it in host.check(factory="without_parameters")] == [["without_parameters"]]


def test_a_model_that_cannot_be_repeated_is_not_passed(host):
    assert [it["code"] for it in host.check("unseeded")] == ["not_repeatable"]


@pytest.mark.parametrize("seed", range(6))
def test_a_function_that_rounds_to_float32_is_judged(host, seed):
    assert host.check("float32_function", "relu", seed=seed) == []
    (finding,) = host.check("float32_factor", "relu", seed=seed)
    assert (finding["code"], finding["details"]["ratio"]) == ("wrong_backward", pytest.approx(1.2, rel=0.02))


@pytest.mark.parametrize("name", ["jittery", "jittery_operations", "clamped"])
def test_what_cannot_be_judged_is_not_passed(host, name):
    findings = host.check(name)
    assert {it["code"] for it in findings} == {"unchecked"}
    assert all(it["hint"] for it in findings)
    assert [it.message.code for it in host.said].count("unchecked") == len(findings)


def test_a_huge_loss_does_not_hide_a_fault_in_its_rounding(host):
    assert host.check("relu", loss=host.function("offset_loss")) == []
    assert host.check("data", loss=host.function("offset_loss"))


def test_only_the_chosen_parameters_count(host):
    assert host.check("detach", "idle", params=["3.*"]) == []


def test_a_nan_in_a_later_batch_is_put_down_to_it(host):
    (finding,) = host.check("batch_norm", batches=[torch.randn(4, 6), torch.full((4, 6), torch.nan)])
    assert (finding["code"], finding["details"]["sources"]) == ("non_finite", ["batch 1"])
    assert host.steps[-1][0] == host.steps[-1][1] == len(host.steps)


def test_a_large_batch_still_shows_a_fault(host):
    assert [it["code"] for it in host.check("partial", batches=[torch.randn(5000, 6)])] == ["gradient_cut"]


def test_a_transformer_that_casts_to_float32(host):
    ids = torch.arange(16).view(2, 8)
    assert host.check(factory="llama", batches=[{"input_ids": ids, "labels": ids}], loss="model") == []


def test_options_of_a_loss_need_one(host):
    with pytest.raises(ValidationError, match="only with a loss"):
        host.check(reduction="sum")


def test_the_example(client):
    findings = runpy.run_path(ROOT / "examples/check_model.py")["main"](client)
    assert [it["code"] for it in findings] == ["wrong_backward", "gradient_cut", "unreached_parameter"]
    assert findings[1]["where"]["file"].endswith("check_model.py")
    assert ".item()" in findings[1]["where"]["code"]


def test_the_manual_lists_every_code():
    sources = "".join(it.read_text() for it in Path(kind.__file__).parents[1].glob("checking/*.py"))
    section = (ROOT / "docs/reference/errors.md").read_text().split("\n## Findings\n")[1].split("\n## ")[0]
    codes = set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE))
    assert codes == {*CODES, "not_repeatable", "unchecked"}
    assert all(f'"{code}"' in sources for code in codes)


def test_a_loss_in_chunks_is_no_finding_and_hides_none(host, monkeypatch):
    monkeypatch.setattr(large_logits, "LARGE", 0)
    assert not host.check(loss="cross_entropy")
    assert [finding["code"] for finding in host.check("partial", loss="cross_entropy")] == ["gradient_cut"]
