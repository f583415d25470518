"""Every code of an error or a warning, and what follows from it. docs/reference/ has errors.md and http.md on them."""

from typing import Literal, NamedTuple, get_args


class Code(NamedTuple):
    exception: str | None = None  # what the SDK raises for a job that failed with it. None if no job does
    status: int | None = None  # of a request that is refused with it. None if no request is
    retryable: bool = False  # sending the job again may work
    retried: bool = False  # the fault is ours, so the job gets another attempt by itself
    keeps_sandbox: bool = False  # the job's process is still fit for another job


CODES = {
    "invalid_model": Code("InvalidModel", keeps_sandbox=True),
    "invalid_data": Code("InvalidData", keeps_sandbox=True),
    "model_error": Code("ModelError"),
    "crashed": Code("Crashed"),
    "out_of_memory": Code("OutOfMemory"),
    "timeout": Code("JobTimeout"),
    "backward_recursion": Code("BackwardRecursion"),
    "freed_storage": Code("FreedStorage"),
    "non_finite": Code("NonFinite", keeps_sandbox=True),
    "not_converged": Code("NotConverged", keeps_sandbox=True),
    "not_invertible": Code("NotInvertible", keeps_sandbox=True),
    "not_differentiable": Code("NotDifferentiable", keeps_sandbox=True),
    "sandbox_violation": Code("SandboxViolation"),
    "storage_full": Code("StorageFull", status=507, retryable=True),
    "blob_missing": Code("JobError", status=409, retryable=True),
    "device_error": Code("DeviceError", retryable=True, retried=True),
    "worker_lost": Code("WorkerLost", retryable=True, retried=True),
    "internal": Code("InternalError", status=500, retryable=True, retried=True),
    "invalid_request": Code(status=422),
    "unauthorized": Code(status=401),
    "forbidden": Code(status=403),
    "not_found": Code(status=404),
    "method_not_allowed": Code(status=405),
    "conflict": Code(status=409),
    "result_evicted": Code(status=410),
    "too_large": Code(status=413),
    "queue_full": Code(status=429),
    "unavailable": Code(status=503),
}

WarningCode = Literal[
    "no_checkpoint", "random_weights", "unused_weights", "rounded_weights", "other_versions", "other_code",
    "ignored_data", "left_out", "unreached", "broadcast", "samples_interact", "dropout", "zero_matrix",
    "not_converged", "unchecked", "ran_again", "other_draws", "lower_limit", "no_worker", "model_warning", "other",
]  # fmt: skip
WARNING_CODES: frozenset[str] = frozenset(get_args(WarningCode))


def about(code: str) -> Code:
    """A job's own code can make one up, and nothing follows from that."""
    return CODES.get(code, Code())
