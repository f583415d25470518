"""Each kind's definition, held against the running service."""

import pkgutil

import pytest
import torch

from gradserve_common.protocol.examples import VECTOR
from gradserve_common.protocol.registry import KINDS
from gradserve_common.protocol.returns import InResultFile
from gradserve_worker.sandbox import jobs

WAIT = {"Prefer": "wait=120"}
# What an example does not return, other fields bring out.
OTHER_FIELDS = [
    ("forward", {"mode": "train", "model": {"format": "layers", "layers": [{"type": "BatchNorm1d", "args": [2]}]}}),
    (
        "grad",
        {
            "wrt": "both",
            "mode": "train",
            "model": {"format": "layers", "layers": [{"type": "BatchNorm1d", "args": [2]}]},
        },
    ),
    ("hvp", {"wrt": "both", "vector": {"inline": [[1.0] * 6, [0.5] * 6]}}),
    ("jvp", {"vector": {"inline": [[1.0] * 6, [0.5] * 6]}}),
    ("eigen", {"eigenvectors": False}),
    ("eigen", {"groups": "layer"}),
    ("trace", {"groups": ["0.bias"]}),
    ("grad", {"per_sample": True}),
    ("landscape", {"path": [VECTOR, {"inline": {"0.weight": [[0.0, 1.0]] * 2, "0.bias": [0.0, 0.0]}}]}),
    ("attribution", {"top_k": 1, "refine": 1}),
]


def test_each_definition_has_a_runner_and_describes_every_field():
    assert {module.name for module in pkgutil.iter_modules(jobs.__path__)} == KINDS.keys()
    for name, kind in KINDS.items():
        assert kind.name == name
        fields = [*kind.request.model_fields.items(), *kind.returns.model_fields.items()]
        assert [field for field, info in fields if not info.description] == ["kind"]


@pytest.mark.parametrize(("name", "fields"), [*((name, {}) for name in KINDS), *OTHER_FIELDS])
def test_a_runner_returns_what_its_kind_says(client, http, name, fields):
    title = "".join(word.capitalize() for word in name.split("_"))
    schema = http.get("/openapi.json").json()["components"]["schemas"][f"{title}Request"]
    record = http.post("/v1/jobs", json=schema["examples"][0] | fields, headers=WAIT).raise_for_status().json()
    result, returns = client.job(record["id"]).result(download=True), KINDS[name].returns
    returns.model_validate(result.values | result.tensors)  # none is missing, undeclared or of another type
    assert type(result).__name__ == f"{title}Result"
    for field in result.values.keys() | result.tensors.keys():
        marks = [mark.sdk_type for mark in returns.model_fields[field].metadata if isinstance(mark, InResultFile)]
        assert bool(marks) == (field in result.tensors), field
        if marks == ["Tensor"]:
            assert isinstance(result.tensors[field], torch.Tensor)
        if marks == ["dict[str, Tensor]"]:
            assert {type(tensor) for tensor in result.tensors[field].values()} == {torch.Tensor}


def test_inline_source_is_told_apart_by_its_text(client, http):
    """A warm sandbox must not take one job's code for another's."""
    for factor in (2, 3):
        loss = {
            "name": "scaled",
            "source": {"inline": f"def scaled(output, target):\n    return {factor} * output.sum()"},
        }
        model = {"format": "layers", "layers": [{"type": "Linear", "args": [2, 1]}]}
        job = KINDS["grad"].example_request | {"model": model, "loss": loss}
        record = http.post("/v1/jobs", json=job, headers=WAIT).raise_for_status().json()
        assert client.job(record["id"]).result().grad["0.bias"].item() == 3 * factor

    loss["source"]["blob"] = "sha256:" + "0" * 64
    assert "give exactly one of blob, part, inline" in http.post("/v1/jobs", json=job).json()["detail"]
