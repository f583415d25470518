"""Finds the user's line for a NaN or a missing derivative, which come to light only after that line has returned.

A short job is run once more for it, watched, in another process. A long one is not: its error would be long in coming.
"""

import cmath
import inspect
import re
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradserve_common.protocol.registry import JOB_REQUEST
from gradserve_curvature import CurvatureError
from gradserve_worker.locating import Frame, stack_from
from gradserve_worker.messages import Code, Run
from gradserve_worker.sandbox.faults.dispatch import EachOperator, storage_of, tensors_in
from gradserve_worker.sandbox.torch_internals import ENGINE_ENTRY, nodes_recorded, running_node

MAX_JOB_SECONDS, MAX_RETRACE_SECONDS = 2.0, 10.0
SLOWDOWN = 10  # generously, of a watched run
FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
ORIGIN = "_gradserve_origin"
T = TypeVar("T")


def origin_of(error: BaseException) -> list[Frame]:
    """Innermost first."""
    return list(getattr(error, ORIGIN, ()))


def find_origin(error: CurvatureError, code: Mapping[str, Code], run: Run, took: float) -> bool:
    """Leaves what is known at once for `origin_of`. Returns whether the job should be retraced for it."""
    if error.code not in ("non_finite", "not_differentiable") or not code:
        return False
    frames = _backward_of(str(error.details.get("operation")), code)
    setattr(error, ORIGIN, frames)
    came_with_the_job = "key" in error.details or "parameter" in error.details
    return not frames and not came_with_the_job and took < min(MAX_JOB_SECONDS, _limit(run) / 2 / SLOWDOWN)


def retrace(job: Callable[[], T], run: Run) -> T:
    """Runs it watched. If it fails as it did before, `origin_of` has the line."""
    tracker = NonFiniteTracker(time.monotonic() + min(MAX_RETRACE_SECONDS, _limit(run) / 2))
    follows_values = run.retraces == "non_finite"
    watching: AbstractContextManager[Any] = EachOperator(tracker.call) if follows_values else nullcontext()
    with (
        warnings.catch_warnings(record=True) as said,
        torch.autograd.set_detect_anomaly(True, check_nan=False),  # each node keeps the stack that made it
    ):
        warnings.simplefilter("always")
        try:
            with watching:
                return job()
        except CurvatureError as error:
            stacks = [text for warning in said if "Traceback of forward call" in (text := str(warning.message))]
            setattr(error, ORIGIN, tracker.latest or [frame for stack in stacks for frame in _parsed(stack)])
            raise


def _limit(run: Run) -> float:
    return JOB_REQUEST.validate_json(run.request).limits.run_s or float("inf")


def _backward_of(name: str, code: Mapping[str, Code]) -> list[Frame]:
    """The `def backward` of the user's Function of that name, if there is just one."""
    functions: list[Any] = [torch.autograd.Function]
    found = set()
    for function in functions:
        functions += function.__subclasses__()
        if function.__name__ == name:
            found.update(definition_of(function.backward, code))
    return list(found) if len(found) == 1 else []


def definition_of(function: Any, code: Mapping[str, Code]) -> list[Frame]:
    """Its `def` or `lambda`, if it is the user's."""
    body = getattr(inspect.unwrap(function), "__code__", None)
    if body is None or body.co_filename not in code:
        return []
    lines = code[body.co_filename].text.split("\n")[body.co_firstlineno - 1 :]
    decorators = next((at for at, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
    return [Frame(body.co_filename, body.co_firstlineno + decorators * (body.co_name != "<lambda>"), body.co_name)]


class Origin(NamedTuple):
    frames: list[Frame]
    is_nan: bool
    operator: str
    node: Any  # the one that was running, in a backward pass
    made_at: int  # on autograd's count of its nodes


class NonFiniteTracker:
    """Follows each NaN and infinity from the operator that made it, so that one that is discarded is not blamed."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._origins: WeakKeyDictionary[UntypedStorage, Origin] = WeakKeyDictionary()
        self.latest: list[Frame] = []

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        if getattr(operator, "is_view", False) or "empty" in str(operator):
            return operator(*args, **kwargs)
        faulty = [tensor for tensor in tensors_in((args, kwargs)) if is_faulty(tensor)]
        known = [origin for tensor in faulty if (origin := self._origins.get(tensor.untyped_storage()))]
        given_nan = any(bool(tensor.isnan().any()) for tensor in faulty)
        given_infinity = bool(faulty) or any(isinstance(arg, float) and not cmath.isfinite(arg) for arg in args)
        result = operator(*args, **kwargs)
        for output in filter(is_faulty, tensors_in(result)):
            is_nan = bool(output.isnan().any())
            if known:
                origin = max(known, key=lambda origin: origin.is_nan)._replace(is_nan=is_nan)
            elif given_nan or (given_infinity and not is_nan):  # from the data, or a mask
                continue
            else:
                node = running_node()
                origin = Origin(_current_stack(), is_nan, str(operator), node, nodes_recorded() - 1)
            self.latest, self._origins[output.untyped_storage()] = origin.frames, origin
        return result

    def origin(self, tensor: Tensor) -> Origin | None:
        storage = storage_of(tensor)
        return None if storage is None else self._origins.get(storage)


def is_faulty(tensor: Tensor) -> bool:
    has_numbers = (tensor.is_floating_point() or tensor.is_complex()) and storage_of(tensor) is not None
    return has_numbers and not tensor.is_meta and not bool(tensor.isfinite().all())


def _current_stack() -> list[Frame]:
    """In a backward pass, the stacks that made the node, and the node that it is the derivative of, come next."""
    frames = stack_from(sys._getframe())
    node: Any = running_node()
    if node is None:
        return frames
    engine = next((at for at, frame in enumerate(frames) if frame.function == ENGINE_ENTRY), len(frames))
    return frames[:engine] + made_by(node) + frames[engine:]


def made_by(node: Any) -> list[Frame]:
    """The stacks that anomaly mode kept for the node, and for those that it is a derivative of."""
    frames: list[Frame] = []
    while node is not None:
        frames += _parsed("".join(node.metadata.get("traceback_", ())))
        node = node.metadata.get("parent_")
    return frames


def _parsed(stack: str) -> list[Frame]:
    return [Frame(path, int(line), function) for path, line, function in reversed(FRAME.findall(stack))]
