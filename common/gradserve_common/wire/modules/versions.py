"""The versions that a model was packed with. They follow its pickle as a line of JSON, which pickle never reads."""

import json
import platform
import re
import sys
from collections.abc import Iterable
from functools import lru_cache


def write_versions(module_names: Iterable[str]) -> bytes:
    return _line(frozenset(module_names))


@lru_cache(maxsize=32)
def _line(module_names: frozenset[str]) -> bytes:
    packages = sorted({"torch", *(name.partition(".")[0] for name in module_names)} - sys.stdlib_module_names)
    versions = {name: version for name in ("Python", *packages) if (version := _version_here(name))}
    return f"\n{json.dumps(versions)}".encode()


def read_versions(structure: bytes) -> dict[str, str]:
    """Empty for a structure that ends with its pickle."""
    return dict(json.loads(structure[structure.rindex(b"\n") :])) if structure.endswith(b"}") else {}


def differences(sent: dict[str, str]) -> dict[str, str]:
    """A phrase for each that is imported here in another release. Patch levels and builds do not count."""
    return {
        name: f"{name} {theirs}, and the worker has {ours}"
        for name, theirs in sent.items()
        if (ours := _version_here(name)) and _release(ours) != _release(theirs)
    }


def describe(found: dict[str, str]) -> str:
    return " ".join(f"The model was packed with {phrase}." for phrase in found.values())


def _version_here(name: str) -> str | None:
    if name == "Python":
        return platform.python_version()
    version = getattr(sys.modules.get(name), "__version__", None)
    return str(version) if isinstance(version, str) else None


def _release(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:2]
