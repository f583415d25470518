"""Derivatives of PyTorch models from a service: a right answer, or an error that says what, where and what to do."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradserve.errors import (
    BackwardRecursion,
    Canceled,
    Crashed,
    DeviceError,
    FreedStorage,
    GradserveError,
    InternalError,
    InvalidData,
    InvalidModel,
    JobError,
    JobTimeout,
    ModelError,
    NonFinite,
    NotConverged,
    NotDifferentiable,
    NotInvertible,
    OutOfMemory,
    RequestError,
    SandboxViolation,
    StorageFull,
    Unreachable,
    WorkerLost,
)

if TYPE_CHECKING:
    from gradserve._async_client import AsyncClient, AsyncJob
    from gradserve._client import Client, Job
    from gradserve._request.inputs import Layers, Pickled, Pretrained, Source, Uploaded
    from gradserve._results import (
        CheckResult,
        DensityResult,
        DeqResult,
        DiagonalResult,
        EigenResult,
        ForwardResult,
        GradResult,
        HvpResult,
        InfluenceResult,
        Interp1dResult,
        InvertibleResult,
        JacobianResult,
        JvpResult,
        ProbeResult,
        SolveResult,
        TraceResult,
    )
    from gradserve._results.base import Result
    from gradserve._results.plot import Plot
    from gradserve.admin.local import local
    from gradserve_common.protocol.errors import JobWarning

# Imported when first used, so that the command line starts at once.
_LAZY = (
    "_request.inputs",
    "_results",
    "_client",
    "_async_client",
    "_results.plot",
    "_transport.warnings",
    "admin.local",
)

# `make kinds` keeps the result classes current, here and above.
__all__ = [
    "AsyncClient",
    "AsyncJob",
    "BackwardRecursion",
    "Canceled",
    "CheckResult",
    "Client",
    "Crashed",
    "DensityResult",
    "DeqResult",
    "DeviceError",
    "DiagonalResult",
    "EigenResult",
    "ForwardResult",
    "FreedStorage",
    "GradResult",
    "GradserveError",
    "HvpResult",
    "InfluenceResult",
    "InternalError",
    "Interp1dResult",
    "InvalidData",
    "InvalidModel",
    "InvertibleResult",
    "JacobianResult",
    "Job",
    "JobError",
    "JobTimeout",
    "JobWarning",
    "JvpResult",
    "Layers",
    "ModelError",
    "NonFinite",
    "NotConverged",
    "NotDifferentiable",
    "NotInvertible",
    "OutOfMemory",
    "Pickled",
    "Plot",
    "Pretrained",
    "ProbeResult",
    "RequestError",
    "Result",
    "SandboxViolation",
    "SolveResult",
    "Source",
    "StorageFull",
    "TraceResult",
    "Unreachable",
    "Uploaded",
    "WorkerLost",
    "local",
]


def __getattr__(name: str) -> Any:
    for module in _LAZY if name in __all__ else ():
        if found := getattr(import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
