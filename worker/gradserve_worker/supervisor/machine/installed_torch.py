"""Which torch is installed, read without importing it, which may be what fails."""

import runpy
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

TESTED = "2.10 to 2.16"


class Build(NamedTuple):
    version: str
    cuda: str | None


def installed_torch() -> Build:
    package = find_spec("torch")
    assert package is not None
    build = runpy.run_path(str(Path(str(package.origin)).with_name("version.py")))
    return Build(build["__version__"], build["cuda"])
