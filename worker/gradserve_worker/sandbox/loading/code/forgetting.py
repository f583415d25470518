"""Makes the user's code known to Python, and undoes what loading a model has changed outside it."""

import linecache
import sys
from contextlib import ExitStack
from types import ModuleType

from gradserve_worker.sandbox.job import Host

after_job = ExitStack()  # undoes everything that the user's code has been added to


def forget_user_code() -> None:
    after_job.close()


def declare(host: Host, filename: str, text: str) -> None:
    host.declare_code(filename, text)
    linecache.cache[filename] = len(text), None, [f"{line}\n" for line in text.split("\n")], filename
    after_job.callback(linecache.cache.pop, filename, None)


def register(module: ModuleType) -> None:
    """Make a module of the user's importable for this job, unless its name is taken."""
    name = module.__name__
    if name not in sys.modules:
        sys.modules[name] = module
        after_job.callback(sys.modules.pop, name, None)
