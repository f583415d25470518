"""Tells the CUDA errors that are a job's fault from those that are the device's."""

import re

import torch

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.sandbox import device
from gradserve_worker.sandbox.faults.sendable import text_of

MEMORY_ALLOCATION, ILLEGAL_ADDRESS, ASSERT, UNKNOWN = 2, 700, 710, 999
# For errors that come with words alone, as they do through TorchScript and extensions.
NUMBERS = {
    "out of memory": MEMORY_ALLOCATION,
    "uncorrectable ECC error": 214,
    "an illegal memory access": ILLEGAL_ADDRESS,
    "the launch timed out": 702,
    "device-side assert triggered": ASSERT,
    "unspecified launch failure": 719,
    "unknown error": UNKNOWN,
}
LIBRARY_ERROR = re.compile(r"\bCU(BLAS|DNN|SOLVER|SPARSE)_STATUS_|cuFFT error")
THE_MODELS = {
    ASSERT: (
        "tripped an assert on the GPU",
        "Look for a label outside the classes, or an index outside an embedding or a tensor. The job's logs may name "
        "the assert, and on the CPU the same batch gives a plain error.",
    ),
    ILLEGAL_ADDRESS: (
        "reached outside its memory on the GPU",
        "Look for a custom kernel, an index out of range, or a tensor whose storage is smaller than its shape.",
    ),
}


def cuda_number(error: BaseException) -> int | None:
    is_cudas = isinstance(error, torch.AcceleratorError)
    if is_cudas and isinstance(number := getattr(error, "error_code", None), int):
        return int(number)
    text = text_of(error)
    named = (number for words, number in NUMBERS.items() if f"CUDA error: {words}" in text)
    return next(named, UNKNOWN if is_cudas else None)


def cuda_failure(error: BaseException, place: str) -> JobFailure | None:
    error = _behind_library_error(error)
    number = cuda_number(error)
    if number is None:
        return None
    if number in THE_MODELS:
        what, hint = THE_MODELS[number]
        if not device.waits_for_each_kernel():
            hint += " CUDA reports late, so the fault may be at an earlier line."
        message = f"The model {what}{place}: CUDA error {number}."
        return JobFailure("model_error", message, hint, exception=type(error).__name__, cuda_error=number)
    words = text_of(error).partition("\n")[0].removeprefix("CUDA error: ").rstrip(".")
    hint = "Send the job again. If it fails in the same way, check the GPU, its driver, and the worker's log."
    return JobFailure("device_error", f"The GPU failed{place}: CUDA error {number}, {words}.", hint, cuda_error=number)


def _behind_library_error(error: BaseException) -> BaseException:
    """After a kernel's fault, cuBLAS and cuDNN fail with errors of their own. The device still has the true one."""
    if LIBRARY_ERROR.search(text_of(error)) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as sticky:
            return sticky
    return error
