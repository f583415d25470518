"""What a job could leave behind in its process. A sandbox in which any of it has changed is not used again."""

import _thread
import builtins
import gc
import os
import signal
import sys

import torch
from torch import nn

from gradserve_worker.sandbox.torch_internals import hidden_settings

# The namespaces that people patch, such as `F.relu = …` or `nn.Linear.forward = …`.
NAMESPACES = (
    *(builtins, torch, torch.autograd, torch.linalg, torch.Tensor, nn, nn.functional, nn.init, nn.Parameter),
    *{base for layer in vars(nn).values() if isinstance(layer, type) for base in layer.__mro__},
)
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


class GlobalState:
    def __init__(self) -> None:
        self._settings = _settings()
        self._namespaces = [(vars(owner), dict(vars(owner)), isinstance(owner, type)) for owner in NAMESPACES]

    def is_intact(self) -> bool:
        try:
            # transformers adds this whenever it builds a model and finds it absent, so it need not cost a sandbox.
            if "smart_apply" in vars(nn.Module):
                delattr(nn.Module, "smart_apply")
            # A module may gain a name, as it does when one of its submodules is imported.
            return _settings() == self._settings and all(
                now == before if is_class else now == before or before.items() <= now.items()
                for now, before, is_class in self._namespaces
            )
        except Exception:  # whatever was put there cannot even be compared
            return False


def _settings() -> list[object]:
    return [
        *(read() for read in SETTINGS),
        *hidden_settings(),
        *(torch.get_autocast_dtype(device) for device in ("cpu", "cuda")),
        signal.getitimer(signal.ITIMER_REAL),  # an alarm would go off in the next job
        sys.float_info.min / 2 > 0,  # false once denormals are flushed
        dict(os.environ._data),  # type: ignore[attr-defined]  # decoding it all would take longer than the rest
        (sys.stdout, sys.stderr, *sys.path),
    ]
