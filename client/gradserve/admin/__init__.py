"""Starts the service, the worker and Redis, as processes. It needs the `server` extra."""

import sys
from importlib.util import find_spec

from gradserve.errors import GradserveError

SERVICE_MODULES = ("docket", "fastapi", "obstore", "pydantic_settings", "python_multipart", "structlog", "uvicorn")
WORKER_MODULES = ("landlockpy", "pynvml", "seccompy", "torch", "uvloop")


class CannotStart(GradserveError):
    code = "cannot_start"


def require_server(modules: tuple[str, ...] = SERVICE_MODULES + WORKER_MODULES) -> None:
    if sys.platform != "linux":
        raise CannotStart("The service runs on Linux. Use docker-compose, WSL or another machine, and a Client here.")
    if missing := [name for name in modules if find_spec(name) is None]:
        raise CannotStart(
            f"Running the service needs gradserve's `server` extra ({missing[0]} is not installed). "
            'In a clone of gradserve, run: pip install ".[server]"'
        )
