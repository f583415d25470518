"""What a job asks for: one class per kind."""

from typing import Annotated

from pydantic import Field, TypeAdapter

from gradserve_common.protocol.requests.base import (
    DRAWN_SEEDS,
    FreshNoise,
    Limits,
    LossArgs,
    LossRequest,
    ModelRequest,
    Request,
    WrtRequest,
)
from gradserve_common.protocol.requests.check import CheckRequest
from gradserve_common.protocol.requests.gradients import (
    DeqRequest,
    GradRequest,
    Interp1dRequest,
    InvertibleRequest,
    ProbeRequest,
)
from gradserve_common.protocol.requests.matrices import (
    DensityRequest,
    DiagonalRequest,
    EigenRequest,
    HvpRequest,
    InfluenceRequest,
    IterativeRequest,
    MatrixRequest,
    SolveRequest,
    TraceRequest,
)
from gradserve_common.protocol.requests.outputs import ForwardRequest, JacobianRequest, JvpRequest

__all__ = [
    "DRAWN_SEEDS",
    "JOB_REQUEST",
    "CheckRequest",
    "DensityRequest",
    "DeqRequest",
    "DiagonalRequest",
    "EigenRequest",
    "ForwardRequest",
    "FreshNoise",
    "GradRequest",
    "HvpRequest",
    "InfluenceRequest",
    "Interp1dRequest",
    "InvertibleRequest",
    "IterativeRequest",
    "JacobianRequest",
    "JobRequest",
    "JvpRequest",
    "Limits",
    "LossArgs",
    "LossRequest",
    "MatrixRequest",
    "ModelRequest",
    "ProbeRequest",
    "Request",
    "SolveRequest",
    "TraceRequest",
    "WrtRequest",
]

JobRequest = Annotated[
    ForwardRequest
    | GradRequest
    | JvpRequest
    | JacobianRequest
    | HvpRequest
    | EigenRequest
    | TraceRequest
    | DiagonalRequest
    | DensityRequest
    | SolveRequest
    | InfluenceRequest
    | DeqRequest
    | InvertibleRequest
    | Interp1dRequest
    | ProbeRequest
    | CheckRequest,
    Field(discriminator="kind"),
]
JOB_REQUEST: TypeAdapter[Request] = TypeAdapter(JobRequest)
