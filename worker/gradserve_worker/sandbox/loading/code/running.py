"""Runs the user's files, afresh for each job."""

import importlib
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PureWindowsPath
from types import CodeType, ModuleType
from typing import Any

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.files import File
from gradserve_common.wire.modules.missing import missing_library
from gradserve_worker.sandbox.job import Host
from gradserve_worker.sandbox.loading.code.archives import import_roots, module_defining, unpacked
from gradserve_worker.sandbox.loading.code.forgetting import after_job, declare, register
from gradserve_worker.sandbox.loading.code.text import decoded


class UserCode:
    """The source files of one job. Each runs once, however many names are taken from it."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._opened: dict[str | None, ModuleType | Path] = {}  # by digest: a file's module, or an archive's folder
        self._modules: list[ModuleType] = []

    def namespaces(self) -> list[dict[str, Any]]:
        return [vars(module) for module in self._modules]

    def is_file_named(self, module: str) -> bool:
        """Whether a single file that was sent would be this module on the sender's machine."""
        return any(
            isinstance(opened, ModuleType) and opened.__file__ == f"{module}.py" for opened in self._opened.values()
        )

    def raised(self, error: BaseException) -> bool:
        files = {module.__file__ for module in self._modules}
        return any(frame.f_code.co_filename in files for frame, _ in traceback.walk_tb(error.__traceback__))

    def open(self, file: File, default_filename: str) -> ModuleType | Path:
        """Run a file, or make an archive's modules importable."""
        if file.blob not in self._opened:
            try:
                self._opened[file.blob] = self._open(file, PureWindowsPath(file.name or "").name or default_filename)
            except ModuleNotFoundError as error:
                raise missing_library(error) from error
        return self._opened[file.blob]

    def find(self, file: File, name: str, *, default_filename: str) -> Any:
        """What `Net` or `nets.resnet:build` names in a file."""
        module_name, _, attribute = name.rpartition(":")
        opened = self.open(file, default_filename)
        if isinstance(opened, Path):
            opened = _import_from(opened, module_name or module_defining(opened, attribute.partition(".")[0]))
        return _attribute(opened, attribute)

    def _open(self, file: File, filename: str) -> ModuleType | Path:
        with self._host.open(file) as stream:
            if stream.read(4) in (b"PK\x03\x04", b"PK\x05\x06"):
                folder = after_job.enter_context(unpacked(stream, self._host.scratch))
                self._make_importable(folder)
                return folder
            stream.seek(0)
            content = stream.read()
        while any(module.__file__ == filename for module in self._modules):
            filename = f"other_{filename}"
        name = re.sub(r"\W", "_", Path(filename).stem)
        module = ModuleType(f"{name}_" if name in sys.modules or name in sys.stdlib_module_names else name)
        module.__file__ = filename
        register(module)
        self._run(module, filename, content)
        return module

    def _run(self, module: ModuleType, filename: str, content: bytes) -> None:
        text = decoded(content, Path(filename).name)
        declare(self._host, filename, text)
        self._modules.append(module)
        exec(_compiled(text, filename), vars(module))

    def _make_importable(self, folder: Path) -> None:
        finder = _ArchiveFinder(folder, self._run)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        sys.path[:0] = import_roots(folder)
        after_job.callback(finder.withdraw)


class _ArchiveFinder:
    """Has the modules in one folder run by `run`, so that they are declared and can be forgotten."""

    def __init__(self, folder: Path, run: Callable[[ModuleType, str, bytes], None]) -> None:
        self._folder, self._run = folder, run
        self._found: list[str] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or not _is_within(self._folder, spec):
            return None
        self._found.append(name)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._run)
        return spec

    def withdraw(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(self._folder)]
        for entry in [entry for entry in sys.path_importer_cache if str(entry).startswith(str(self._folder))]:
            del sys.path_importer_cache[entry]
        for name in self._found:
            sys.modules.pop(name, None)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, run: Callable[[ModuleType, str, bytes], None]) -> None:
        super().__init__(name, path)
        self._run = run

    def exec_module(self, module: ModuleType) -> None:
        self._run(module, self.path, self.get_data(self.path))


def _is_within(folder: Path, spec: ModuleSpec | None) -> bool:
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and Path(place).is_relative_to(folder) for place in places)


def _import_from(folder: Path, name: str) -> ModuleType:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise missing_library(error) from error
        files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.py"))
        message = f"The archive has no module {name}. It holds {', '.join(files[:10]) or 'no .py file'}."
        raise JobFailure("invalid_model", message, "Name the factory as package.module:name.", module=name) from None
    if not _is_within(folder, module.__spec__):
        message = f"{name} is a module of Python or of an installed library, and not the archive's."
        raise JobFailure("invalid_model", message, "Give the module in the archive another name.", module=name)
    return module


def _attribute(module: ModuleType, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__]
            filename = Path(module.__file__ or module.__name__).name
            raise JobFailure(
                "invalid_model",
                f"{filename} does not define {name}. It defines {', '.join(own[:20]) or 'no class or function'}.",
                'Name something at the top level of the file; what is under `if __name__ == "__main__"` does not run.',
                name=name,
            )
        found = getattr(found, part)
    return found


@lru_cache(maxsize=1024)
def _compiled(text: str, filename: str) -> CodeType:
    try:
        return compile(text, filename, "exec", dont_inherit=True)
    except SyntaxError as error:
        name, python = Path(filename).name, "{}.{}".format(*sys.version_info)
        raise JobFailure(
            "invalid_model",
            f"{name} has a syntax error on line {error.lineno}: {error.msg}.",
            f"Correct that line. The worker runs Python {python}.",
            file=name,
            line=error.lineno,
            text=(error.text or "").strip(),
        ) from error
