"""The settings of a process. Jobs with no code of their own share one only while their libraries leave these alone."""

import _thread
import gc
import os
import signal
import sys

import torch

from gradserve_worker.sandbox.torch_internals import hidden_settings

SETTINGS = (
    torch.get_default_dtype,
    torch.get_num_threads,
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.is_anomaly_enabled,
    torch.is_anomaly_check_nan_enabled,
    torch.is_warn_always_enabled,
    torch.is_autocast_cache_enabled,
    torch.get_deterministic_debug_mode,
    torch.backends.mha.get_fastpath_enabled,
    torch.__future__.get_overwrite_module_params_on_conversion,
    torch.__future__.get_swap_module_params_on_conversion,
    _thread._count,
    gc.isenabled,
    os.getcwd,
    os.listdir,  # of the scratch folder
    sys.getrecursionlimit,
    sys.gettrace,
    sys.getprofile,
)


def settings() -> list[object]:
    return [
        *(read() for read in SETTINGS),
        *hidden_settings(),
        *(torch.get_autocast_dtype(device) for device in ("cpu", "cuda")),
        signal.getitimer(signal.ITIMER_REAL),  # an alarm would go off in the next job
        sys.float_info.min / 2 > 0,  # false once denormals are flushed
        dict(os.environ._data),  # type: ignore[attr-defined]  # decoding it all would take longer than the rest
        (sys.stdout, sys.stderr, *sys.path),
    ]
