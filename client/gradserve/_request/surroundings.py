"""What a call takes from the caller's process beside its arguments: a seed, autocast and environment variables."""

import os
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from gradserve._request.inputs import Layers, Pretrained
from gradserve.errors import RequestError
from gradserve_common.protocol.environment import marks_of
from gradserve_common.protocol.fields import DRAWN_SEEDS
from gradserve_common.protocol.registry import KINDS


def with_surroundings(kind: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Call it in the caller's own thread, as autocast holds for one thread."""
    fields, torch = dict(fields), sys.modules.get("torch")
    if torch is None or "model" not in fields:  # the service then draws the seed
        return fields
    draws_seed = kind in KINDS and KINDS[kind].draws_fresh_noise
    if draws_seed and fields.get("seed") is None and fields.get("drawn_seed") is None:
        fields["drawn_seed"] = int(torch.randint(DRAWN_SEEDS, (), device="cpu"))
    if fields.get("autocast") is None:
        enabled = [device for device in _device_types(torch, fields) if torch.is_autocast_enabled(device)]
        fields["autocast"] = torch.get_autocast_dtype(enabled[0]) if enabled else None
    return fields


def variables(job: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that carry the values of those that `env` lists, and marks of the names of the rest."""
    listed = job.get("env")
    values = None if listed is None else _values_of(listed)
    fields: dict[str, Any] = {} if values is None else {"env": values}
    has_functions = not isinstance(job.get("loss"), str | None) or "objective" in job
    if has_functions or not isinstance(job["model"], Layers | Pretrained):
        fields["unsent_env"] = _marks(frozenset(os.environ).difference(values or ()))
    return fields


def _values_of(listed: Any) -> dict[str, str]:
    if isinstance(listed, Mapping):
        return dict(listed)
    names = [listed] if isinstance(listed, str) else list(listed) if isinstance(listed, Iterable) else [listed]
    if not all(isinstance(name, str) for name in names):
        raise RequestError("env: expected the names of environment variables, or a mapping of names to values.")
    # One that is unset here is unset there too. Its empty value would say otherwise.
    return {name: os.environ[name] for name in names if name in os.environ}


_marks = lru_cache(maxsize=1)(marks_of)


def _device_types(torch: Any, fields: Mapping[str, Any]) -> list[str]:
    """Those whose autocast the job is under: where the model is at home, and where it is sent."""
    model, asked = fields["model"], str(fields.get("device") or "auto")
    if isinstance(model, torch.nn.Module):
        weight = next(model.parameters(), None)
        found = ["cpu" if weight is None else weight.device.type, asked]
    else:
        found = ["cuda", "cpu"] if asked == "auto" else [asked]
    return [device for device in found if device in ("cpu", "cuda", "mps", "xpu")]
