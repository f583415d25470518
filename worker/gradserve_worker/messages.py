"""All that the supervisor, the zygote and a sandbox say to each other: JSON, each message after its length."""

import socket
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from gradserve_common.protocol.errors import ErrorInfo

LENGTH_BYTES = 4
MAX_DESCRIPTORS = 16
MAX_IMPORTS = 500
MODULE_NAME = r"^[A-Za-z_][A-Za-z0-9_.]{0,199}$"


class Rank(BaseModel):
    """One of the sandboxes of a job with several devices."""

    number: int
    count: int


class Spread(BaseModel):
    count: int  # of the shares
    number: int | None  # of this one, or None for the job that was sent
    stage: str | None  # the pass that this share is to make, or that those in `ended` have made
    ended: list[str]


class Saving(BaseModel):
    every_s: float | None = None  # None if this run saves nothing
    has_state: bool = False
    has_parents_state: bool = False


class Fork(BaseModel):
    """To the zygote, with the new sandbox's socket, output pipe and fault pipe. A rank also gets a file to meet at."""

    type: Literal["fork"] = "fork"
    confined: bool = True  # false only to probe a device that fails when confined
    imports: list[str] = Field(default_factory=list)  # with any, it becomes a nursery: it imports them, and forks
    rank: Rank | None = None


class Deadline(BaseModel):
    """To the zygote: kill this sandbox in so many seconds, in case the supervisor cannot. None lifts it."""

    type: Literal["deadline"] = "deadline"
    pid: int
    seconds: float | None


class Forked(BaseModel):
    type: Literal["forked"] = "forked"
    pid: int


class Exited(BaseModel):
    type: Literal["exited"] = "exited"
    pid: int
    status: int  # negative for a signal


class Probe(BaseModel):
    """To a sandbox: show that the device works."""

    type: Literal["probe"] = "probe"


class StartDevice(BaseModel):
    """To a sandbox that has run no job: start CUDA, and say `Ready` again."""

    type: Literal["start_device"] = "start_device"
    blocking: bool = False  # after a late CUDA error: wait for each kernel, to find the line
    ahead: bool = False  # no job waits for it yet: if CUDA does not start, exit


class Tidy(BaseModel):
    """To a sandbox: give back the heap that the last job left, and say `Ready` again."""

    type: Literal["tidy"] = "tidy"


class Run(BaseModel):
    """To a sandbox, with the result's file and then one for each of `blobs`. It asks for the others."""

    type: Literal["run"] = "run"
    request: str
    blobs: list[str]
    memory_mib: int
    device_memory_mib: int | None = None
    scratch_mib: int | None = None  # if its files on disk have a bound of their own
    threads: int | None = None  # to start with, if it is to adapt them to the cores that are free
    keep_graphs: bool = True  # between products. False after running out of memory
    pieces: int = 1  # after running out of memory: how many pieces to cut each batch into
    failed_pieces: int = 0  # how many were too few: if no batch has more samples, it says so and does not run
    checks_storage: bool = False  # after a run that was about to free a storage: check each operand
    retraces: str | None = None  # after a run that failed with this code: watch for the line
    spill_mib: int = 0  # of scratch space, for an estimator's vectors
    saving: Saving = Field(default_factory=Saving)
    spread: Spread | None = None
    may_keep_call: bool = False  # the graph of a remote call, for its backward job


class Opened(BaseModel):
    """To a sandbox, with the file that it asked for, unless it is not to have one."""

    type: Literal["opened"] = "opened"
    kind: str | None = None  # for a result: of the job that made it


class Confinement(BaseModel):
    """What holds a sandbox, such as `seccomp`, and a sentence for each thing that this machine lacks."""

    applied: list[str] = Field(default_factory=list)
    missing: list[str] = Field(default_factory=list)


class Ready(BaseModel):
    """The sandbox is clean, and waits for a job."""

    type: Literal["ready"] = "ready"


class OwnCode(BaseModel):
    """The job has code of its own, so this process runs no other. Said before that code runs, which cannot unsay it."""

    type: Literal["own_code"] = "own_code"


class Open(BaseModel):
    type: Literal["open"] = "open"
    blob: str


class OpenResult(BaseModel):
    type: Literal["open_result"] = "open_result"
    job: str


class OpenState(BaseModel):
    type: Literal["open_state"] = "open_state"
    of_parent: bool


class OpenDraft(BaseModel):
    """The job could save its state now. It gets a file if it is time to."""

    type: Literal["open_draft"] = "open_draft"
    must: bool


class CloseDraft(BaseModel):
    type: Literal["close_draft"] = "close_draft"
    is_whole: bool
    is_last: bool  # the job stops short, and a later one may go on from here


class Code(BaseModel):
    """A file of the user's, so that the supervisor can quote it once the sandbox is dead."""

    type: Literal["code"] = "code"
    path: str  # as tracebacks give it
    name: str  # as the user knows it
    text: str


class Advanced(BaseModel):
    type: Literal["advanced"] = "advanced"
    done: int = Field(ge=0, lt=2**63)
    total: int = Field(ge=0, lt=2**63)
    unit: str = Field(max_length=40)


class Vectors(BaseModel):
    """What an estimator is about to hold for itself, at the least. No cutting of batches lessens it."""

    type: Literal["vectors"] = "vectors"
    mib: int = Field(ge=0, lt=2**63)
    memory: Literal["host", "device"]
    asked: str = Field(max_length=200)  # such as "trace with max_products=500"
    cure: str = Field(max_length=200)


class Imports(BaseModel):
    """The libraries that could have been imported before the job began, in its order."""

    names: list[Annotated[str, Field(pattern=MODULE_NAME)]] = Field(default_factory=list, max_length=MAX_IMPORTS)
    seconds: float = 0  # that it spent on those that had not been


# Why a job must start again in another process: this one has served other jobs, or has imported what the job would not
# have, or the job is about to free a storage, or it has failed on the graph that its forward job kept.
Restart = Literal["used_process", "other_imports", "frees_storage", "kept_call"]


class Done(BaseModel):
    type: Literal["done"] = "done"
    values: dict[str, Any] = Field(default_factory=dict)
    warnings: dict[str, str] = Field(default_factory=dict)  # each one's code, by its text
    error: ErrorInfo | None = None
    imports: Imports | None = None
    threads: int | None = Field(default=None, ge=1)  # that the cores had room for as it ended
    restart: Restart | None = None  # in place of an answer
    awaited_stage: str | None = Field(default=None, max_length=200)  # in place of an answer: the pass to spread
    keeps_call: bool = False  # it waits for this remote call's backward job, and is to run no other
    can_be_retraced: bool = False  # a watched run may find the error's line
    confinement: Confinement | None = None  # in answer to `Probe`, before any job could have a say in it


ToZygote = Fork | Deadline
FromZygote = Forked | Exited
ToSandbox = Probe | StartDevice | Tidy | Run | Opened
FromSandbox = (
    Ready | OwnCode | Open | OpenResult | OpenState | OpenDraft | CloseDraft | Code | Advanced | Vectors | Done
)
Message = ToZygote | FromZygote | ToSandbox | FromSandbox
MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def frame(message: Message) -> bytes:
    body = message.model_dump_json().encode()
    return len(body).to_bytes(LENGTH_BYTES, "little") + body


def receive(connection: socket.socket) -> tuple[Message, Sequence[int]]:
    """Block for the next message, and the descriptors that came with it."""
    length, descriptors, _, _ = socket.recv_fds(connection, LENGTH_BYTES, MAX_DESCRIPTORS)
    length += _read(connection, LENGTH_BYTES - len(length))
    return MESSAGE.validate_json(_read(connection, int.from_bytes(length, "little"))), descriptors


def _read(connection: socket.socket, count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        piece = connection.recv(count - len(data))
        if not piece:
            raise EOFError
        data += piece
    return data
