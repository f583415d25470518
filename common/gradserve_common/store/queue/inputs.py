"""The earlier results that a job names, and why one cannot be had."""

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.files import results_in

MAX_RESULTS = 64  # a worker holds each open while the job runs


def inputs_of(request: Request) -> dict[str, str]:
    """The field that names each, by its job's id."""
    fields = results_in(request)
    if len(fields) > MAX_RESULTS:
        message = f"The job names the results of {len(fields):,} jobs, and may name {MAX_RESULTS}. Send several jobs."
        raise Refusal("invalid_request", message, limit=MAX_RESULTS)
    return fields


def no_result(field: str, job_id: str, state: str) -> Refusal:
    """`state` is the job's status, `evicted` or `unknown`. Another tenant's job is unknown."""
    match state:
        case "unknown":
            code = "invalid_request"
            text = (
                f"there is no job {job_id}. It may have been deleted, or have gone unused for GRADSERVE_KEEP_SECONDS. "
                "Run it again, and name the new job."
            )
        case "evicted":
            code = "result_evicted"
            text = (
                f"the result of job {job_id} was downloaded by the call that sent it, and has since been evicted from "
                "the cache. Send the tensors that you have, or run that job again with `submit`, which keeps a result."
            )
        case "no_state":
            code = "conflict"
            text = (
                f"job {job_id} has left no saved state. Only a job that reached run_s or max_products does, until "
                "another has got further. Leave resume out."
            )
        case "queued" | "running":
            code, text = "conflict", f"job {job_id} is still {state}. Wait for it to succeed, then send this one."
        case _:
            code = "conflict"
            text = f"job {job_id} has no result: its status is {state}. Run it again, and name the new job."
    return Refusal(code, f"{field}: {text}", job=job_id, fields=[{"field": field, "message": text}])
