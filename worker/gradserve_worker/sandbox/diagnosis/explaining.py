"""Turns the exception that ended a job into the job's error."""

import errno
import re
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import torch

from gradserve_common.protocol.errors import ErrorInfo, JobFailure
from gradserve_common.wire.modules.lookups import NAME_IT
from gradserve_common.wire.modules.missing import missing_library
from gradserve_curvature import CurvatureError, DataError
from gradserve_layers import LayerError
from gradserve_worker.locating import OUR_CODE, Frame, Place, locate
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.confinement import violation
from gradserve_worker.sandbox.diagnosis.changed_dtype import DtypeChange, dtype_change
from gradserve_worker.sandbox.diagnosis.failed_layer import FailedLayer, failed_layer
from gradserve_worker.sandbox.diagnosis.misfits import Misfit, dtype_misfit_of, misfit_of
from gradserve_worker.sandbox.diagnosis.retracing import origin_of
from gradserve_worker.sandbox.faults.cuda import cuda_failure
from gradserve_worker.sandbox.faults.memory_limit import MemoryLimit
from gradserve_worker.sandbox.faults.out_of_memory import starvation
from gradserve_worker.sandbox.faults.sendable import error_info, printable, text_of
from gradserve_worker.sandbox.guards.misuse import Misuse
from gradserve_worker.sandbox.loading.as_loaded import as_loaded
from gradserve_worker.sandbox.loading.formats.module import other_versions

MAX_LINKS = 100
MAX_TEXT_BEFORE_LAYER = 1000  # so that the layer is not cut off the message
# How torch says that it has no such device, in a build without it and in one that sees none.
NO_SUCH_DEVICE = re.compile(
    r"Torch not compiled with (CUDA|XPU) enabled|No CUDA GPUs are available|Found no NVIDIA driver"
    r"|not linked with support for (cuda|mps|xpu) devices|with arguments from the '(CUDA|MPS|XPU)' backend"
    r"|Cannot (initialize CUDA|get CUDA generator) without ATen_cuda|torch\.cuda\.\w+Tensor not available"
)
FOLLOW_THE_INPUT = (
    'The code names a device that this job does not have, as .cuda() and device="cuda" do. Use the device of a '
    'tensor, as in .to(x.device), or send the job with device="cuda" to a worker that has a GPU.'
)
# How it says that something on the CPU has met a tensor on the GPU.
STAYED_ON_THE_CPU = re.compile(
    r"on the same device|device type tensor to numpy|should be a 1D CPU int64 tensor|device type for generator"
    r"|Input type \(torch\..*\) and weight type \(torch\..*\) should be the same|must be on the CPU"
)
LEAVE_THE_CPU = (
    'The job ran on a GPU, and this code expects the CPU. Send it with device="cpu", or let it follow its input: make '
    "tensors and generators with device=x.device, and call .cpu() before .numpy() and on a packed sequence's lengths."
)
OTHER_DTYPE = re.compile(r"have the same dtype|expected scalar type|[Ff]ound dtype|not implemented for '\w+'")
FOLLOW_THE_DTYPE = (
    "A job gives a batch's floats the model's dtype, and leaves its integers as they are. Make other tensors with "
    'dtype=x.dtype, and try dtype="float32" if torch lacks an operation in half precision.'
)
NOT_TRACKED = re.compile(r"differentiated Tensors? (does not require grad|appears to not have been used)")
TRACK_THE_INPUT = (
    "To differentiate with respect to an input, call x.requires_grad_() before the model reads it. NumPy's files, "
    "safetensors and JSON do not keep requires_grad."
)
# Where an error is the model's though no frame is: these call torch's operators on its behalf.
RUNS_THE_MODEL = re.compile(r"/(_data/calling|_loss/own|_autograd/graphs|_torch_internals)\.py$|/_(rules|exact)/")


class Scene(NamedTuple):
    """What is known of the model at the moment when it raised."""

    layer: FailedLayer | None = None
    about_layer: str = ""
    misfit: Misfit | None = None
    change: DtypeChange | None = None


def explain(error: BaseException, code: Mapping[str, Code], memory: MemoryLimit, device: torch.device) -> ErrorInfo:
    place = Place(None, "")
    try:
        place = _place(error, code)
        failure, place = _diagnose(error, place, code, memory, device)
        return error_info(failure, place.where, _traceback(error, code, with_ours=failure.code == "internal"))
    except BaseException:  # any attribute of an exception may be the job's code, and raise
        kind = type(error).__name__
        message = f"The model raised {kind}{place.phrase}: {text_of(error)}"
        hint = "The exception could not be examined. Run the model on one batch in your own process to see it."
        return error_info(JobFailure("model_error", message, hint, exception=kind), place.where, None)


def _diagnose(
    error: BaseException, place: Place, code: Mapping[str, Code], memory: MemoryLimit, device: torch.device
) -> tuple[JobFailure, Place]:
    if isinstance(error, Misuse):
        return error.describe(place, code)
    if isinstance(error, JobFailure) and error.code == "out_of_memory":
        return error, place
    # Whatever was raised over them, these are the reason, and the first of them is where it began.
    for link in reversed(_chain(error, with_handled=True)):
        began = _place(link, code)
        began = began if began.where else place
        failure = starvation(link, began.phrase, memory)
        if failure is None and not (isinstance(error, JobFailure) and error.code == "device_error"):
            failure = cuda_failure(link, began.phrase)
        if failure is not None:
            return failure, began
    return violation(error, place.phrase) or _name(error, place.phrase, code, device), place


def _place(error: BaseException, code: Mapping[str, Code]) -> Place:
    frames = [frame for link in _chain(error, with_handled=False) for frame in _frames(link)]
    return locate(frames + origin_of(error), code)


def _traceback(error: BaseException, code: Mapping[str, Code], *, with_ours: bool) -> str:
    described = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = described
    while link is not None and not with_ours:
        link.stack[:] = [frame for frame in link.stack if not OUR_CODE.search(frame.filename)]
        link = link.__cause__ or link.__context__
    text = "".join(described.format())
    for file in code.values():
        text = text.replace(f'File "{file.path}"', f'File "{file.name}"')
    return text


def _name(error: BaseException, place: str, code: Mapping[str, Code], device: torch.device) -> JobFailure:
    kind = type(error).__name__
    if isinstance(error, JobFailure):
        return error
    if isinstance(error, DataError) and "layer" in error.details:
        return _refused_input(error, _scene(error, code))
    if isinstance(error, CurvatureError | LayerError):
        return JobFailure(error.code, error.message, error.hint, **error.details)
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        message = f"The job exited with status {status}{place}, and gave no result."
        hint = 'Raise an exception in place of exiting, and keep scripts under `if __name__ == "__main__":`.'
        return JobFailure("crashed", message, hint, exit_status=status)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        hint = "Delete old jobs, or give the worker's disk more room; then send the job again."
        return JobFailure("storage_full", f"The disk had no room for what the job wrote{place}.", hint)
    if isinstance(error, ModuleNotFoundError):
        return missing_library(error, place, other_versions())
    if not place and _is_ours(error):
        hint = "The fault is ours. Please report it, with the traceback."
        return JobFailure("internal", f"gradserve raised {kind}: {text_of(error)}", hint, exception=kind)
    scene, text = _scene(error, code), text_of(error)
    if scene.about_layer:
        text = f"{printable(text, MAX_TEXT_BEFORE_LAYER).rstrip('. ') or '(no message)'}. {scene.about_layer}"
    hint = _hint(error, scene, on_gpu=device.type != "cpu")
    return JobFailure("model_error", f"The model raised {kind}{place}: {text}", hint, exception=kind, **_details(scene))


def _scene(error: BaseException, code: Mapping[str, Code]) -> Scene:
    if (loaded := as_loaded()) is None:
        return Scene()
    chain = _chain(error, with_handled=False)
    scene = Scene(change=dtype_change(chain, loaded))
    with suppress(Exception):  # a layer's attributes may be the job's code, and a tensor under vmap has no values
        if (layer := failed_layer(chain, loaded.model, code)) is not None:
            scene = scene._replace(layer=layer, about_layer=layer.sentence())
            # Where the job has changed the dtype, that and not the layer's input is what to mend.
            scene = scene._replace(misfit=misfit_of(layer) or (None if scene.change else dtype_misfit_of(layer)))
    return scene


def _details(scene: Scene) -> dict[str, object]:
    of_layer = {} if scene.layer is None else scene.layer.details()
    return of_layer | ({} if scene.change is None else {"dtype": scene.change.dtype})


def _refused_input(error: DataError, scene: Scene) -> JobFailure:
    """The first layer has refused the batch itself."""
    hint = error.hint
    if scene.layer is not None and scene.misfit is not None:
        hint = f"{scene.layer.subject} {scene.misfit.fact}. {hint}"
    elif scene.change is not None:
        hint = f"{hint} {scene.change.hint}"
    return JobFailure(error.code, error.message, hint, **_details(scene) | error.details)


def _hint(error: BaseException, scene: Scene, *, on_gpu: bool) -> str:
    if NO_SUCH_DEVICE.search(text_of(error)):
        return FOLLOW_THE_INPUT
    if on_gpu and STAYED_ON_THE_CPU.search(text_of(error)):
        return LEAVE_THE_CPU
    if notes := " ".join(map(text_of, getattr(error, "__notes__", ()))):
        return notes
    if isinstance(error, NameError) and _frames(error)[0].path == "<string>":
        return f"The name is in a string given to eval or exec. {NAME_IT}"
    if isinstance(error, FileNotFoundError):
        return (
            "A job has none of your machine's files. Read it at home, and keep its content in the model or the batch."
        )
    if NOT_TRACKED.search(text_of(error)):
        return TRACK_THE_INPUT
    layer = scene.layer
    if layer is not None and scene.misfit is not None:
        return f"{layer.subject} {scene.misfit.fact}. {scene.misfit.cure}"
    if scene.change is not None:
        return scene.change.hint
    if OTHER_DTYPE.search(text_of(error)):
        return FOLLOW_THE_DTYPE
    cures = ['send the job with device="cpu", since it ran on a GPU'] if on_gpu else []
    if versions := other_versions():
        cures.append("use the same versions on both sides")
    if layer is not None and not layer.in_users_code:
        hint = (
            f"Compare what {layer.kind} was given with how it was built, and with what its documentation says it "
            f"takes. Then change its options, or {'the batch' if layer.name == '' else 'what comes before it'}."
        )
        return f"{hint} If the model works in your own process, {', or '.join(cures)}. {versions}" if cures else hint
    cures.append("compare the job's mode and dtype, and how its data is cut into batches, with yours")
    hint = "Run the model and its loss on one batch in your own process"
    return f"{hint}. If they work there, {', or '.join(cures)}. {versions or ''}".rstrip()


def _chain(error: BaseException, *, with_handled: bool) -> list[BaseException]:
    """The error and its causes; if asked, also those that were being handled, and the members of groups."""
    chain = [error]
    for link in chain:
        behind = [link.__cause__]
        if with_handled:
            behind += [link.__context__, *(link.exceptions if isinstance(link, BaseExceptionGroup) else ())]
        for earlier in behind:
            if earlier is not None and len(chain) < MAX_LINKS and not any(earlier is known for known in chain):
                chain.append(earlier)
    return chain


def _frames(error: BaseException) -> list[Frame]:
    """Innermost first."""
    frames = [
        Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append(Frame(error.filename, error.lineno, "<module>"))
    return frames[::-1]


def _is_ours(error: BaseException) -> bool:
    path, _, function = _frames(error)[0]
    # torch's operators and a call with the wrong arguments raise these in our frames, for the model's faults.
    if isinstance(error, RuntimeError | TypeError | ValueError | IndexError):
        is_passed_on = function in ("__torch_function__", "__torch_dispatch__")  # by a mode, such as the widening
        return "/gradserve_curvature/" in path and not (is_passed_on or RUNS_THE_MODEL.search(path))
    return OUR_CODE.search(path) is not None
