"""Each code that a model can cause, beyond the crashes of test_failures and the misuses of test_guards."""

import json
from types import SimpleNamespace

import pytest
import torch

import gradserve
from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.messages import LENGTH_BYTES, MESSAGE, Done
from gradserve_worker.sandbox.diagnosis.explaining import explain
from gradserve_worker.sandbox.faults.sendable import framed
from tests.sandbox.diagnosis import disguises
from tests.worker import faults
from tests.worker.faults import BATCH, LIMITS, blamed, failure

MEMORY = SimpleNamespace(host_mib=300, device_mib=8000, peak_mib=lambda: 10.0, device_peak_mib=lambda: 3072)
GPU = torch.device("cuda")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (disguises.AllocatesInNumpy(), "asked for 16,384 MiB more"),
        (disguises.Maps(), "in Maps.then"),
        (disguises.StartsThreads(), "in StartsThreads.then"),
        (disguises.StarvesOpenMP(), "in StarvesOpenMP.then"),
        (disguises.RaisesAsTorchDoes("RuntimeError", "could not create a primitive"), "its limit is 300 MiB"),
        *((disguises.WrapsItsStarvation(how), "asked for 16,384 MiB more") for how in ("cause", "hidden", "group")),
    ],
)
def test_host_memory_in_disguise(client, model, words):
    error = blamed(client, model, gradserve.OutOfMemory)
    assert words in error.message
    assert (error.details["memory"], error.details["limit_mib"]) == ("host", 300)
    assert "limits.memory_mib" in error.hint


@pytest.mark.parametrize(
    "raised",
    [
        ("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB."),
        ("AcceleratorError", "CUDA error: out of memory", 2),
        ("RuntimeError", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        ("RuntimeError", "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        ("RuntimeError", 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1'),
    ],
)
def test_device_memory_in_disguise(client, raised):
    error = blamed(client, disguises.RaisesAsTorchDoes(*raised), gradserve.OutOfMemory)
    assert error.message.startswith("The job ran out of GPU memory in RaisesAsTorchDoes.then")
    assert error.details["memory"] == "device"
    assert "limits.device_memory_mib" in error.hint


def test_device_memory_says_what_others_held(monkeypatch):
    gpu = {"is_initialized": True, "memory_reserved": 2 << 30}
    for name, value in (gpu | {"mem_get_info": (1 << 30, 16 << 30)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    error = explain(torch.OutOfMemoryError("Tried to allocate 2.00 GiB."), {}, MEMORY, GPU)
    assert error.details == {"memory": "device", "limit_mib": 8000, "peak_mib": 3072, "others_mib": 13312}
    assert "2,048 MiB more. Other processes, and CUDA itself, held 13,312 MiB" in error.message


def test_a_failure_that_already_says_out_of_memory_is_kept():
    said = JobFailure("out_of_memory", "The batch cannot be split.", "Send less.", reason="dropout")
    said.__cause__ = MemoryError()
    assert explain(said, {}, MEMORY, GPU).model_copy(update={"traceback": None}) == said.info()


@pytest.mark.parametrize(("number", "words"), [(710, "tripped an assert"), (700, "reached outside its memory")])
def test_a_kernels_fault_is_the_models(client, number, words):
    error = blamed(client, disguises.RaisesAsTorchDoes("AcceleratorError", "CUDA error", number), gradserve.ModelError)
    assert words in error.message
    assert error.details == {"exception": "AcceleratorError", "cuda_error": number}
    assert "index" in error.hint
    assert "CUDA reports late" not in error.hint
    assert "blocking: 1" in client.job(error.job_id).logs()


def test_an_assert_is_found_behind_a_librarys_error(monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    error = explain(RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), {}, MEMORY, GPU)
    assert (error.code, error.details["cuda_error"]) == ("model_error", 710)


def test_any_other_cuda_error_is_the_devices(client):
    model = disguises.RaisesAsTorchDoes("AcceleratorError", "CUDA error: uncorrectable ECC error\nSearch for it", 214)
    error = blamed(client, model, gradserve.DeviceError)
    assert error.message.endswith("CUDA error 214, uncorrectable ECC error.")
    assert (error.details["cuda_error"], error.retryable) == (214, True)


def test_an_exception_that_resists_examination_is_still_reported(client):
    assert blamed(client, disguises.RaisesUnprintable(), gradserve.ModelError).details == {"exception": "Odd"}


def test_odd_and_huge_details_do_not_lose_the_error(client):
    error = blamed(client, disguises.RaisesOddDetails(), gradserve.NotConverged)
    expected = {"nan": None, "scalar": 2.0, "dtype": "torch.float32", "text": "\\ud800", "last": 1}
    assert expected.items() <= error.details.items()
    assert len(json.dumps(error.details)) < 40_000
    assert (len(error.message), error.hint) == (2001, "\\udfff")


def test_odd_values_are_sent_and_huge_ones_refused():
    def sent(**values):
        return MESSAGE.validate_json(framed(Done(values=values))[LENGTH_BYTES:])

    assert sent(loss=torch.tensor(0.5), name="\ud800").values == {"loss": 0.5, "name": "\\ud800"}
    assert sent(parameters=["a" * 1000] * 10_000).error.details["limit_bytes"] == 7 * 2**20


@pytest.mark.parametrize(
    ("model", "words"),
    [(disguises.TakesLogOfNegative, "The loss of batch 0 is nan"), (disguises.TakesRootOfZero, "'weight'")],
)
def test_a_nan_is_traced_to_its_line(client, model, words):
    error = blamed(client, model(), gradserve.NonFinite)
    assert words in error.message
    assert "sqrt" in error.hint
    assert error.details["batch"] == 0


def test_a_nan_in_the_data_blames_no_line(client):
    with pytest.raises(gradserve.NonFinite, match="Clean or drop") as caught:
        client.grad(faults.Sound(), (BATCH[0] / 0, BATCH[1]), loss="cross_entropy", limits=LIMITS)
    assert caught.value.where is None


def test_an_operator_with_no_derivative_is_traced_to_its_line(client):
    error = blamed(client, disguises.UsesZeta(), gradserve.NotDifferentiable)
    assert (error.message, error.details) == ("Torch has no derivative for zeta.", {"operation": "zeta"})
    assert "other torch operations" in error.hint


def test_a_function_with_no_second_derivative_gives_its_backward(client):
    model = disguises.LeavesAutogradGoingBack()
    error = blamed(client, model, gradserve.NotDifferentiable, kind="hvp", vector=torch.ones(10))
    assert error.message.startswith("Square has no true second derivative")
    assert error.details == {"operation": "Square"}
    assert "save_for_backward" in error.hint


def test_a_solver_that_does_not_converge_gives_the_layer_and_the_residual(client):
    error = blamed(client, disguises.HasNoFixedPoint(), gradserve.NotConverged)
    assert error.message.startswith("Batch 0, layer deq:")
    assert error.details["layer"] == "deq"
    assert error.details["residual"] > 0.1
    assert "max_iter" in error.hint


def test_a_wrong_inverse_gives_the_layer(client):
    error = failure(client, disguises.HasWrongInverse(), gradserve.NotInvertible)
    assert error.message.startswith("Batch 0, layer stack:")
    assert error.details["layer"] == "stack"
    assert "is_invertible" in error.hint


def test_a_missing_library_is_named(client):
    error = blamed(client, disguises.ImportsWhatIsMissing(), gradserve.InvalidModel)
    assert "needs the module no_such_library" in error.message
    assert error.details == {"module": "no_such_library"}
    assert "pip install" in error.hint


def test_a_batch_that_does_not_fit_is_named(client):
    with pytest.raises(gradserve.InvalidData) as caught:
        client.grad(faults.Sound(), [BATCH, (BATCH[0], BATCH[1] + 5)], loss="cross_entropy", limits=LIMITS)
    assert caught.value.message.startswith("Batch 1:")
    assert caught.value.details["batch"] == 1
    assert caught.value.hint
