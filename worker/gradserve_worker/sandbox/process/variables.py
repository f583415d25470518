"""A job has the environment variables that it was sent. Its code may not miss one that is set at home."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from gradserve_common.protocol.environment import is_marked, is_sandboxes_own
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.fields import ModelRequest, Request
from gradserve_common.wire.modules.origins import is_library

# They read a variable for their caller.
_GO_BETWEENS = frozenset({"os", "posixpath", "collections.abc", "_collections_abc", "copy", __name__})


@contextmanager
def variables_of(request: Request) -> Iterator[None]:
    if not isinstance(request, ModelRequest) or not (request.env or request.unsent_env):
        yield
        return
    before = {name: os.environ.get(name) for name in request.env or ()}
    os.environ.update(request.env or {})
    _Watched.request, _Watched.missed = request, []
    os.environ.__class__ = os.environb.__class__ = _Watched
    try:
        yield
    finally:
        os.environ.__class__ = os.environb.__class__ = _Unwatched
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        if _Watched.missed:  # whatever the code did with the failure, and whatever came of that
            raise _Watched.missed[0]


_Unwatched: Any = type(os.environ)


class _Watched(_Unwatched):  # type: ignore[misc]
    request: ModelRequest
    missed: list[JobFailure]

    def __getitem__(self, key: str | bytes) -> Any:
        try:
            return super().__getitem__(key)
        except KeyError:
            name = os.fsdecode(key)
            if _is_read_by_user() and is_marked(name, self.request.unsent_env) and not is_sandboxes_own(name):
                self._fail(
                    f"The code reads the environment variable {name}, which is set where the job was sent from, "
                    "and was not sent.",
                    f"Send its value with env=[{name!r}], or unset it at home. No value travels unless it is listed.",
                    variable=name,
                )
            raise

    def __iter__(self) -> Iterator[Any]:
        if self.request.env is None and _is_read_by_user():
            self._fail(
                "The code reads the whole of os.environ, but the variables that are set at home were not sent.",
                "List those that it needs, as in env=['NAME'], or say env=[] if it needs none.",
            )
        names: Iterator[Any] = super().__iter__()
        return names

    def _fail(self, message: str, hint: str, **details: str) -> None:
        self.missed.append(JobFailure("invalid_model", message, hint, **details))
        raise self.missed[-1] from None


def _is_read_by_user() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    if frame is None:
        return False
    # The user's own file may have any name, and its module is no library's.
    module = sys.modules.get(frame.f_globals.get("__name__") or "")
    return not (module is not None and vars(module) is frame.f_globals and is_library(module.__name__))
