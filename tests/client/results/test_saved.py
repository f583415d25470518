"""Knowing later what a job was: its request, and its answer in a file."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import gradserve
from gradserve_common.protocol.registry import KINDS

MODEL, BATCH = nn.Linear(2, 2), (torch.randn(3, 2), torch.randn(3, 2))


@pytest.mark.parametrize("kind", ["trace", "check", "eigen"])
def test_a_file_holds_the_whole_answer_however_it_was_saved(client, http, tmp_path, kind):
    job = client.submit(kind, nn.Sequential(MODEL, nn.Dropout()), BATCH, loss="mse", tags="kept")
    result = job.result()
    result.save(tmp_path / "result")
    job.save(tmp_path / "job")
    (tmp_path / "http").write_bytes(http.get(f"/v1/jobs/{job.id}/result").content)
    for name in ("result", "job", "http"):
        loaded = gradserve.load(tmp_path / name)
        assert (type(loaded), loaded.values, loaded.warnings) == (type(result), result.values, result.warnings)
        assert_close(loaded.tensors, result.tensors)
        assert loaded._plot == result._plot
        assert load_file(tmp_path / name).keys() == result.record.tensors.keys()
        assert name == "http" or (loaded.id, loaded.record.tags, loaded.stats) == (job.id, ["kept"], result.stats)


def test_a_file_with_no_record_gives_its_tensors_and_any_other_is_refused(tmp_path):
    save_file({"grad/weight": torch.ones(2)}, tmp_path / "old")
    assert_close(gradserve.load(tmp_path / "old").grad, {"weight": torch.ones(2)})
    save_file({"a": torch.ones(2)}, tmp_path / "new", {"gradserve.record": '{"version": 2}'})
    (tmp_path / "cut").write_bytes((tmp_path / "old").read_bytes()[:-1])
    (tmp_path / "empty").touch()
    for name, words in [("new", "newer"), ("cut", "cut off"), ("empty", "not a safetensors"), ("none", "No such file")]:
        with pytest.raises(gradserve.RequestError, match=words):
            gradserve.load(tmp_path / name)


def test_a_request_has_its_defaults_and_no_tensors_or_secrets(client, http):
    job = client.submit("eigen", MODEL, BATCH, loss="mse", k=2, env={"TOKEN": "hunter2"})
    request = job.request
    assert [request[name] for name in ("kind", "k", "loss", "matrix", "env")] == [
        "eigen",
        2,
        "mse",
        "hessian",
        ["TOKEN"],
    ]
    assert request["model"]["format"] == "module"
    assert "hunter2" not in str(request)

    long = KINDS["grad"].example_request | {"data": KINDS["grad"].example["data"] * 100, "spread": 2}
    spread = client.job(http.post("/v1/jobs", json=long).json()["id"])
    assert spread.request["data"] == [{"omitted": "inline tensors"}] * 16 + [{"omitted": "84 more"}]
    assert client.job(spread.result().jobs[0]).request == spread.request
    assert http.get(f"/v1/jobs/{'0' * 20}/request").status_code == 404
