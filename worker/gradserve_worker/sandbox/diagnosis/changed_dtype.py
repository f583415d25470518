"""Says so, if a model that raised was running in a dtype other than its own: which, why, and how to avoid it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradserve_common.protocol.kinds.check import CheckRequest
from gradserve_common.protocol.kinds.hvp import HvpRequest
from gradserve_curvature.hosting import Widened, dtype_name, widening_of
from gradserve_worker.sandbox.loading.as_loaded import AsLoaded

FOLLOW_THE_INPUT = "let it follow its input: make and cast tensors with x.dtype, and assert only x.is_floating_point()"
# Their `dtype="bfloat16"` keeps every pass in it. The other estimators still measure their residuals in float32.
CAN_STAY_IN_BFLOAT16 = {"density", "diagonal", "landscape", "laplace", "trace"}


class DtypeChange(NamedTuple):
    dtype: str
    hint: str


def dtype_change(chain: Sequence[BaseException], loaded: AsLoaded) -> DtypeChange | None:
    request, own = loaded.job.request, " and ".join(sorted(map(dtype_name, loaded.converted)))
    if widened := next(filter(None, map(widening_of, chain)), None):
        return _by_widening(widened, loaded)
    if isinstance(request, CheckRequest) and loaded.job.has_chosen_dtype:
        return DtypeChange(
            "float64",
            "The model ran once without an error, and raised when check ran it again in float64, which finite "
            "differences need. That also widens the model's own casts, and dtype cannot turn it off. To have the model "
            f"checked, {FOLLOW_THE_INPUT}.",
        )
    if request.dtype is not None and own:
        if loaded.job.has_chosen_dtype:
            why, cure = "since half precision rounds too much for its answer", _in_bfloat16(loaded, own)
        else:  # check would go on to float64 in any case
            why, cure = "as its dtype asked", "" if isinstance(request, CheckRequest) else " Or leave dtype out."
        return _told(request.dtype, own, why, cure)
    if request.dtype is not None and next(loaded.model.parameters(), None) is None:
        return _told(request.dtype, "the batch's dtype", "as its dtype asked", "")
    if request.autocast is not None:
        return DtypeChange(
            request.autocast,
            f"The job ran the model under autocast to {request.autocast}, as it asked. If the model works without "
            f"that, leave autocast out, or {FOLLOW_THE_INPUT}.",
        )
    return None


def _by_widening(widened: Widened, loaded: AsLoaded) -> DtypeChange:
    request, dtype = loaded.job.request, dtype_name(widened.dtype)
    if widened.own is None:
        return DtypeChange(
            dtype,
            f"The model's casts, or autocast, round too much for this job, so it ran the model with autocast off and "
            f"each cast widened to {dtype}. If the code counts on a narrower dtype, {FOLLOW_THE_INPUT}.",
        )
    own = dtype_name(widened.own)
    if widened.dtype is torch.float64:
        cure = ' Or give dtype="float32" and a tol that it can meet, 1e-6 at the least.' if own == "float32" else ""
        return _told(dtype, own, "since float32 cannot meet its tol", cure)
    if isinstance(request, HvpRequest):
        return _told(dtype, own, "so as not to round the vector", f" Or send the vector in {own}.")
    return _told(dtype, own, "since half precision rounds too much for its answer", _in_bfloat16(loaded, own))


def _in_bfloat16(loaded: AsLoaded, own: str) -> str:
    can_stay = own == "bfloat16" and loaded.job.request.kind in CAN_STAY_IN_BFLOAT16
    return ' Or give dtype="bfloat16", for a coarser answer.' if can_stay else ""


def _told(dtype: str, own: str, why: str, other_cure: str) -> DtypeChange:
    return DtypeChange(
        dtype,
        f"The job ran the model in {dtype} in place of {own}, {why}. If the model works in {own}, "
        f"{FOLLOW_THE_INPUT}.{other_cure}",
    )
