"""What the service answers. Readers ignore fields that they do not know."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from gradserve_common.protocol.errors import ErrorInfo

Status = Literal["queued", "running", "succeeded", "failed", "canceled"]
Retention = Literal["keep", "cache"]  # `cache` is for a file that its sender has, and can send again
RETENTION_HEADER = "Gradserve-Retention"
SWEEP_HEADER = "Gradserve-Sweep"
ENDED = frozenset({"succeeded", "failed", "canceled"})


class Progress(BaseModel):
    done: int = 0
    total: int | None = None
    unit: str = "batches"


class TensorInfo(BaseModel):
    shape: list[int]
    dtype: str


class Stats(BaseModel):
    queued_s: float | None = None
    run_s: float | None = None
    peak_memory_mib: float | None = None
    device: str | None = None

    def __getitem__(self, name: str) -> Any:
        """So that it reads as it does in the record's JSON."""
        return self.__dict__[name]


class SweepPart(BaseModel):
    """A job's place in a sweep, which runs one job for each checkpoint."""

    id: str = Field(description="The same for all the sweep's jobs.")
    checkpoint: str = Field(description="The name of this job's.")
    total: int = Field(description="How many checkpoints the sweep has.")


class JobRecord(BaseModel):
    id: str
    kind: str
    status: Status = "queued"
    attempts: int = 0
    tags: list[str] = Field(default_factory=list)
    seed: int | None = Field(default=None, description="Of the job's random numbers, whether given or drawn.")
    env: list[str] = Field(default_factory=list, description="The names of the environment variables that it was sent.")
    parent: str | None = Field(default=None, description="For a share of a `spread`: the job that was sent.")
    sweep: SweepPart | None = Field(default=None, description="For a job of a sweep.")
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    progress: Progress = Field(default_factory=Progress)
    values: dict[str, Any] = Field(default_factory=dict)
    tensors: dict[str, TensorInfo] = Field(default_factory=dict)
    result_bytes: int = 0
    result_digest: str | None = Field(default=None, description="Of the result's file, as `xxh3-128:HEX`.")
    result_evicted: bool = Field(default=False, description="It was downloaded, and has since left the cache.")
    has_plot: bool = False
    warnings: list[str] = Field(default_factory=list)
    warning_codes: list[str] = Field(default_factory=list, description="One for each of `warnings`, in their order.")
    stats: Stats = Field(default_factory=Stats)
    error: ErrorInfo | None = None

    @model_validator(mode="after")
    def _each_warning_has_a_code(self) -> Self:
        """A record may have been stored without them."""
        self.warning_codes += ["other"] * (len(self.warnings) - len(self.warning_codes))
        return self

    @property
    def ended(self) -> bool:
        return self.status in ENDED


class JobReply(JobRecord):
    result: str | None = Field(
        default=None, description="With `Prefer: result`, a small result itself: safetensors, in base64."
    )


class JobPage(BaseModel):
    items: list[JobRecord]
    next_cursor: str | None = None


class BlobInfo(BaseModel):
    blob: str
    size: int


class WorkerInfo(BaseModel):
    """One slot of a live worker."""

    id: str
    device: str
    device_name: str
    threads: int
    devices: int = Field(
        default=1, description="Its worker's slots of this type that are in service: the most that a job can get."
    )
    memory_mib: int
    device_memory_mib: int | None = None
    scratch_mib: int | None = None
    python: str
    packages: dict[str, str]
    confinement: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list, description="Such as confinement that its kernel lacks.")
    fault: str | None = Field(default=None, description="Why it is out of service, if it is.")
    busy: bool = False


class WorkerList(BaseModel):
    items: list[WorkerInfo]
