"""Finds the installed libraries, leaving out the projects and homes that they may lie in."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from importlib.util import spec_from_file_location
from inspect import getmodulename
from pathlib import Path
from types import ModuleType

SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/local/cuda", "/nix/store")


@cache
def installed() -> list[str]:
    """Files, and folders with all that is beneath them."""
    paths = {*_library_folders(), *(Path(entry) for entry in sys.path if os.path.isfile(entry))}  # noqa: PTH113
    for modules in _shared_folders().values():
        paths.update(path.parent if path.name == "__init__.py" else path for path in modules.values())
    paths.update(_metadata_folders())
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools' finders, which put nothing on sys.path
            for target in getattr(module, "MAPPING", {}).values():
                paths.update((Path(target), Path(f"{target}.py")))
    for entry in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep):
        if entry.startswith("/"):
            paths.update(path for path in _children(Path(entry)) if ".so" in path.suffixes)
    real = {path.resolve() for path in paths if os.access(path, os.F_OK)}
    return sorted(str(path) for path in real if real.isdisjoint(path.parents))


def in_the_loaders_cache() -> list[str]:
    """Those outside the usual folders, where some clusters put NVIDIA's driver. CUDA opens them as it needs them."""
    ldconfig = shutil.which("ldconfig", path=f"{os.environ.get('PATH', '')}:/sbin:/usr/sbin")
    if ldconfig is None:
        return []
    listing = subprocess.run([ldconfig, "-p"], capture_output=True, check=False).stdout
    paths = {
        Path(os.fsdecode(line.partition(b" => ")[2])).resolve() for line in listing.splitlines() if b" => " in line
    }
    return sorted(str(path) for path in paths if _library_folders().isdisjoint(path.parents))


def import_without_listing() -> None:
    """Python finds a module by listing its folder, and the right to list one would reach all that is beneath it."""
    for entry, modules in _shared_folders().items():
        sys.path_importer_cache[entry] = _KnownModules(modules)
    if not any(isinstance(finder, _KnownDistributions) for finder in sys.meta_path):  # a nursery's child has it
        sys.meta_path.append(_KnownDistributions())


class _KnownModules:
    def __init__(self, modules: dict[str, Path]) -> None:
        self._modules = modules

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self._modules[name]) if name in self._modules else None


class _KnownDistributions(DistributionFinder):
    """Libraries ask for each other's versions, which `importlib.metadata` also finds by listing."""

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        wanted = context and context.name
        for folder in _metadata_folders():
            if not wanted or _canonical(wanted) == _canonical(folder.name.partition("-")[0]):
                yield Distribution.at(folder)


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@cache
def _metadata_folders() -> list[Path]:
    """Those that `pip install --target` leaves beside its packages."""
    return [
        path for entry in _shared_folders() for path in _children(Path(entry).resolve()) if path.suffix == ".dist-info"
    ]


@cache
def _library_folders() -> set[Path]:
    """The folders that hold libraries and nothing else."""
    folders = {*SYSTEM, *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))}
    folders.update(entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages"))
    folders.add(site.getusersitepackages())
    # Python's own shared libraries, and conda's.
    folders.update(f"{prefix}/{sys.platlibdir}" for prefix in (sys.prefix, sys.base_prefix))
    return {Path(folder).resolve() for folder in folders}


@cache
def _shared_folders() -> dict[str, dict[str, Path]]:
    """The rest of sys.path, from editable installs and PYTHONPATH, with the file of each module at its top."""
    return {
        entry: _modules(folder)
        for entry in sys.path
        if (folder := Path(entry).resolve()).is_dir() and _library_folders().isdisjoint((folder, *folder.parents))
    }


def _modules(folder: Path) -> dict[str, Path]:
    children = _children(folder)
    files = {name: path for path in children if (name := getmodulename(path)) and name != "__init__"}
    return files | {path.name: path / "__init__.py" for path in children if os.access(path / "__init__.py", os.R_OK)}


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []
