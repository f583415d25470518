import pytest
import torch
from torch import nn

import gradserve
from tests.sandbox.guards import broken_patterns as patterns
from tests.worker.faults import BATCH, LIMITS, blamed, failure


@pytest.fixture
def client(any_client):
    return any_client


def assert_equals_torch(client, model):
    result = client.grad(model, BATCH, loss="cross_entropy", limits=LIMITS)
    nn.functional.cross_entropy(model(BATCH[0]), BATCH[1]).backward()
    torch.testing.assert_close(result.grad["weight"], model.weight.grad)


@pytest.mark.parametrize(
    ("model", "details", "safe_way"),
    [
        (patterns.HooksItsFixedPoint, {"node": "TanhBackward0", "depth": 9}, "DEQ"),
        (patterns.HidesItsRecursion, {"node": "TanhBackward0", "depth": 9}, "DEQ"),
        (patterns.DifferentiatesItsOwnOutput, {"node": "InterpolateBackward", "depth": 9}, "interp1d"),
        (patterns.AppliesItselfGoingBack, {"node": "AgainBackward", "depth": 201}, "interp1d"),
    ],
)
def test_a_backward_that_re_enters_itself_is_stopped(client, model, details, safe_way):
    error = blamed(client, model(), gradserve.BackwardRecursion)
    assert error.message.startswith("The backward pass re-enters itself in ")
    assert f"broken_patterns.py, line {error.where['line']})" in error.message
    assert error.details == details
    assert safe_way in error.hint


def test_a_recursion_that_runs_out_of_memory_first_is_still_named(client):
    error = blamed(client, patterns.RecursesHungrily(), gradserve.BackwardRecursion)
    assert 3 < error.details["depth"] < 9


@pytest.mark.parametrize(
    "model", [patterns.NestsCheckpoints, patterns.RemovesItsHook, patterns.TakesThreeDerivativesOfDeq]
)
@pytest.mark.filterwarnings("ignore:None of the inputs")  # as torch says of inner checkpoints
def test_nested_passes_that_end_are_right(client, model):
    assert_equals_torch(client, model())


@pytest.mark.parametrize(
    "use", ["sum", "add", "clone", "mm", "cat", "copy_", "mul", "select", "numpy", "tolist", "set_"]
)
def test_using_a_freed_tensor_gives_the_use_and_the_free(client, use):
    error = failure(client, patterns.UsesFreed(use), gradserve.FreedStorage)
    freed_at = error.details["freed_at"]
    assert error.where["code"].startswith(f'"{use}": lambda')
    assert freed_at["code"] == "t.untyped_storage().resize_(0)"
    assert (error.details["operation"], error.details["shape"]) == (use, [2, 2] if use == "mm" else [3, 2])
    assert all(f"line {it['line']})" in error.message for it in (error.where, freed_at))
    assert "Reversible" in error.hint


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (patterns.FreesWhatBackwardReads, "by cos during the backward pass, at SinBackward0,"),
        (patterns.FreesGoingBack, "by cos during the backward pass, at SinBackward0,"),
        (patterns.FreesTypedStorage, "by mul in FreesTypedStorage.then"),
        (patterns.HalvesItsStorage, "by mul in HalvesItsStorage.then"),
        (patterns.ForgetsToRefill, "grown again but not refilled"),
        (patterns.HidesItsFree, "by sum in HidesItsFree.then"),
    ],
)
def test_other_ways_to_lose_a_storage(client, model, words):
    assert words in blamed(client, model(), gradserve.FreedStorage).message


@pytest.mark.parametrize("how", ["operator", "storage", "numpy", "address"])
def test_freeing_and_refilling_is_right(client, how):
    if how in ("numpy", "address") and client.workers()[0].device != "cpu":
        pytest.skip("only the CPU's memory can be written that way")
    assert_equals_torch(client, patterns.Refills(how))


def test_a_job_that_frees_nothing_is_not_watched(client):
    client.grad(patterns.Refills("operator"), BATCH, loss="cross_entropy")
    result = client.grad(patterns.ReportsModes(), BATCH, loss="cross_entropy")
    assert client.job(result.id).logs() == "0 False\n"


def test_keeping_every_product_runs_out_of_memory_and_is_sent_to_hvp(client):
    error = blamed(client, patterns.KeepsEveryProduct(), gradserve.OutOfMemory)
    assert "kind hvp" in error.hint
    assert error.details["limit_mib"] == 300
    assert error.details["peak_mib"] > 250
