"""A model that raises in a dtype that is not its own is told so, and each way out that the hint gives works."""

import pytest
import torch
from torch import nn

import gradserve
from tests.sandbox.diagnosis.test_failed_layer import MISMATCHED, error_of, gpt

BATCH = torch.arange(12.0).view(3, 4).sin(), torch.ones(3, 2)


class Insists(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.fc, self.wanted = nn.Linear(4, 2, dtype=dtype), str(dtype)

    def forward(self, x):
        assert str(self.fc(x).dtype) == self.wanted
        return self.fc(x)


class Casts(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(x.float())


class CastsInside(Casts):
    def forward(self, x):
        rounded = self.fc(x).bfloat16()
        assert rounded.element_size() == 2
        return rounded.float()


def test_check_says_that_it_runs_in_float64(client):
    error = error_of(client.check, Insists(), BATCH[0])
    assert "raised when check ran it again in float64" in error.hint
    assert "assert only x.is_floating_point()" in error.hint
    assert error.details["dtype"] == "float64"
    assert error.where["code"].startswith("assert")


def test_check_does_not_blame_float64_before_it_has_used_it(client):
    model = Insists()
    model.wanted = "another"
    error = error_of(client.check, model, BATCH[0])
    assert "float64" not in error.hint
    assert "dtype" not in error.details


HALF = "in float32 in place of bfloat16, "
VECTOR, COARSER = torch.ones(10), 'give dtype="bfloat16"'


@pytest.mark.parametrize(
    ("kind", "own", "fields", "change", "cure", "cured"),
    [
        ("grad", "float32", {"dtype": "float64"}, "in float64 in place of float32, as its", "leave dtype out", {}),
        ("grad", "float32", {"autocast": "bfloat16"}, "under autocast to bfloat16", "leave autocast out", {}),
        (
            "eigen",
            "float32",
            {"tol": 1e-10},
            "in float64 in place of float32, since float32 cannot meet its tol",
            'give dtype="float32" and a tol',
            {"dtype": "float32", "tol": 1e-4},
        ),
        ("hvp", "bfloat16", {"vector": VECTOR}, HALF, "send the vector in bfloat16", {"vector": VECTOR.bfloat16()}),
        *(
            (kind, "bfloat16", {}, HALF, COARSER, {"dtype": "bfloat16"})
            for kind in ("density", "diagonal", "landscape", "laplace", "trace")
        ),
    ],
)
def test_the_change_is_named_and_the_way_out_works(client, kind, own, fields, change, cure, cured):
    model, run = Insists(getattr(torch, own)), getattr(client, kind)
    error = error_of(run, model, BATCH, loss="mse", **fields)
    assert change in error.hint
    assert cure in error.hint
    run(model, BATCH, loss="mse", **cured)


@pytest.mark.parametrize("fields", [{}, {"dtype": "bfloat16", "tol": 0.05}])
def test_no_dtype_is_offered_where_residuals_need_float32(client, fields):
    error = error_of(client.eigen, Insists(torch.bfloat16), BATCH, loss="mse", **fields)
    assert HALF in error.hint
    assert COARSER not in error.hint


def test_widened_casts_are_named(client):
    assert "each cast widened to float32" in error_of(client.eigen, CastsInside(), BATCH, loss="mse").hint


def test_a_models_own_cast_is_not_blamed_on_the_batch(client):
    error = error_of(client.grad, Casts(), BATCH, loss="mse", dtype="float64")
    assert "layer fc, Linear(in_features=4, out_features=2, bias=True), which was given a float32" in error.message
    assert error.hint.startswith("The job ran the model in float64 in place of float32")


def test_a_wrong_shape_is_blamed_neither_on_the_dtype_nor_on_us(client):
    hint = error_of(client.eigen, MISMATCHED, BATCH, loss="mse", tol=1e-10).hint
    assert hint.startswith("Layer 1 takes 6 features")


def test_a_dtype_that_changes_nothing_is_not_blamed(client):
    model = Insists()
    model.wanted = "another"
    assert "in place of" not in error_of(client.grad, model, BATCH, loss="mse", dtype="float32").hint


def test_a_saved_hugging_face_model_has_the_dtype_of_its_files(client, tmp_path):
    (tmp_path / "loss.py").write_text("def objective(model, batch):\n    assert model.dtype.itemsize == 4\n")
    objective = gradserve.Source(tmp_path / "loss.py", "objective")
    gpt().save_pretrained(tmp_path / "gpt")
    error = error_of(client.grad, gradserve.Pretrained(tmp_path / "gpt"), BATCH, objective=objective, dtype="float64")
    assert "in float64 in place of float32" in error.hint
