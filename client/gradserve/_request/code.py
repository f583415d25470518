"""The code that a `Source` stands for: a file goes with the user's other files, if it cannot run without them."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gradserve._request.inputs import Source
from gradserve._request.model_files import absolute, code_file, code_in, zipped
from gradserve._request.payloads import Payload


class _Needs(NamedTuple):
    root: Path  # where imports start
    files: set[Path]
    module: str


def code_and_name(source: Source, of_the_job: Iterable[Source] = ()) -> tuple[Payload, str]:
    """What to send, and the source's name in it. A job's sources share an archive, as a package is imported once."""
    source = _located(source)
    if (needs := _needs(source)) is None:
        return code_file(source.path), source.name
    others = (_needs(_located(other)) for other in of_the_job)
    files = needs.files.union(*(other.files for other in others if other and other.root == needs.root))
    return zipped(files, needs.root, "code"), f"{needs.module}:{source.name}"


def _located(source: Source) -> Source:
    """Reads `nets.resnet` as a module's file, and `resnet:build` in the package `nets` as `nets.resnet:build`."""
    given, module = absolute(source.path), source.name.rpartition(":")[0]
    with suppress(OSError):  # reading the file has better words for it
        if module and _is_package(given) and module.partition(".")[0] != given.name and _file_of(given, module):
            return replace(source, name=f"{given.name}.{source.name}")
        if not module and not given.exists() and (file := _file_of(Path.cwd(), os.fspath(source.path))):
            return replace(source, path=file)
    return source


def _needs(source: Source) -> _Needs | None:
    """None unless it is a file with an import, sure to run, of its own package or of a file beside it."""
    file = absolute(source.path)
    with suppress(OSError, SyntaxError, ValueError):  # reading the file, or the worker, has better words for these
        if ":" in source.name or file.suffix != ".py" or "." in file.stem or not file.is_file():
            return None
        imported = list(_imported(ast.parse(file.read_bytes()).body))
        if _is_package(package := file.parent):
            while package.parent != package and _is_package(package.parent):
                package = package.parent
            if any(name.partition(".")[0] in ("", package.name) for name in imported):
                module = ".".join(file.relative_to(package.parent).with_suffix("").parts)
                return _Needs(package.parent, {file, *code_in(package)}, module.removesuffix(".__init__"))
        if any(_beside(file, name) for name in imported):
            return _Needs(file.parent, _reached_from(file), file.stem)
    return None


def _reached_from(start: Path) -> set[Path]:
    """Only what is imported: the folder of a script may hold anything."""
    reached, waiting = set[Path](), [start]
    while waiting:
        if (file := waiting.pop()) in reached:
            continue
        reached.add(file)
        with suppress(SyntaxError, ValueError):  # the worker names the line, if the file is imported there
            for name in _imported(ast.walk(ast.parse(file.read_bytes()))):
                dots = len(name) - len(name.lstrip("."))
                package = file.relative_to(start.parent).parts[:-dots] if dots else ()
                waiting += _beside(start, ".".join([*package, name[dots:]]))
    return reached


def _imported(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Dotted names, whose last part may be a module or something in one. A relative name starts with its dots."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (start + alias.name for alias in node.names)


def _beside(script: Path, name: str) -> list[Path]:
    """The files in a script's folder that importing this name runs."""
    parts = name.split(".")
    if parts[0] in sys.stdlib_module_names:
        return []
    files = (_file_of(script.parent, ".".join(parts[: end + 1])) for end in range(len(parts)))
    return [file for file in files if file and file != script]


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _file_of(folder: Path, module: str) -> Path | None:
    if not all(part.isidentifier() for part in module.split(".")):
        return None
    place = folder.joinpath(*module.split("."))
    return next((file for file in (place / "__init__.py", place.with_suffix(".py")) if file.is_file()), None)
