"""Tells the user's own code, which travels, from installed libraries, which a worker has."""

import sys
import sysconfig
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import PurePath

# Every worker has these, however they are installed here.
_ON_EVERY_WORKER = {"torch", "numpy", "gradserve"} | {
    f"gradserve_{part}" for part in ("common", "curvature", "layers", "service", "worker")
}


def is_library(module_name: str | None) -> bool:
    if not module_name or module_name in ("__main__", "__mp_main__"):
        return False
    if module_name.partition(".")[0] in _ON_EVERY_WORKER or module_name in sys.builtin_module_names:
        return True
    attributes = getattr(sys.modules.get(module_name), "__dict__", {})
    location = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    return is_installed(location) if location else is_library(module_name.rpartition(".")[0])


@cache
def is_installed(location: str) -> bool:
    path = PurePath(location)
    return (
        not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or location.endswith(tuple(EXTENSION_SUFFIXES))
    )


def look_up(module_name: str | None, qualified_name: str) -> object:
    """What an import of this name would find, or None."""
    found: object = sys.modules.get(module_name or "")
    for part in qualified_name.split("."):
        found = getattr(found, part, None)
    return found


def short_filename(filename: str, module_name: str) -> str:
    """The file's path from the root of its package, which says nothing of the user's machine."""
    path = PurePath(filename)
    depth = module_name.count(".") + 1 + (path.stem == "__init__")
    return "/".join(path.parts[bool(path.anchor) :][-depth:])
