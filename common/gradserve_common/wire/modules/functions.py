"""Sends functions by value: their text, and the present values of the globals and closures that they read."""

import importlib.util
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from gradserve_common.wire.modules import rebuild
from gradserve_common.wire.modules.definitions import Chain, analyse
from gradserve_common.wire.modules.lookups import likely_names, words_in
from gradserve_common.wire.modules.origins import is_installed, is_library, look_up, public_home, short_filename
from gradserve_common.wire.modules.patches.authors import refuse_mock
from gradserve_common.wire.modules.patches.originals import is_replaced
from gradserve_common.wire.modules.patches.sending import Patches
from gradserve_common.wire.modules.source import Definition
from gradserve_common.wire.modules.steps import ARRIVAL, Call, Reduced, portable, portable_values, then
from gradserve_common.wire.torch_internals import uncompiled


class Functions:
    """The functions of one structure, and the modules that they live in."""

    def __init__(self, patches: Patches) -> None:
        self.definitions: list[Definition] = []
        self.libraries: set[str] = set()
        self._patches = patches
        self._looking_up: list[FunctionType] = []
        self._namespaces: dict[int, Call] = {}
        self._bound_later: set[FunctionType] = set()
        self._read_in_part: set[ModuleType] = set()

    def reduce(self, function: FunctionType) -> Reduced | None:
        """None for a function that pickle can send by its name."""
        home = function.__globals__.get("__name__") or ""
        if is_library(home):
            if has_library_name(function):
                self._patches.note(function)
                return None
            is_exported = (
                is_library(function.__module__) and look_up(function.__module__, function.__name__) is function
            )
            if is_exported and not _is_patch_in_its_place(function):
                self._patches.note(function)
                return rebuild.library, (function.__module__, function.__name__)
        if home.startswith("torch._dynamo") and (original := uncompiled(function)):
            return rebuild.same, (original,)
        refuse_mock(function)
        definition = analyse(function).definition
        self.definitions.append(definition)
        module = sys.modules[home] if definition.library else self._namespace(function.__globals__)
        names = (function.__name__, function.__qualname__, function.__module__)
        made = rebuild.function, (ARRIVAL, definition.key, module, function.__closure__ or (), *names)
        return then(made, [] if function in self._bound_later else self._bindings(function))

    def bind_later(self, method: FunctionType) -> list[Call]:
        """Send a method bare, and return the steps that complete it: what it reads may need its class whole."""
        if is_library(method.__globals__.get("__name__")):
            return []
        self._bound_later.add(method)
        return self._bindings(method)

    def lookup_steps(self, models_strings: Callable[[], set[str]]) -> list[Call]:
        """Send the globals that the functions met so far may look up by a string, and guard the rest."""
        steps = []
        while self._looking_up:
            function = self._looking_up.pop()
            scope, in_code = function.__globals__, words_in(analyse(function).strings)
            values = portable_values(
                {name: scope[name] for name in likely_names(scope, in_code, words_in(models_strings()))}
            )
            steps.append(Call(rebuild.guard_globals, ARRIVAL, self._namespace(scope), values, sorted(scope)))
        return steps

    def reduce_module(self, module: ModuleType) -> Reduced:
        if is_library(module.__name__):
            self.libraries.add(module.__name__)
            if module not in self._read_in_part:
                self._patches.note_read(module, ())
            return rebuild.library, (module.__name__,)
        # Nothing tells which attributes of a module held as a value will be read.
        namespace = self._namespace(vars(module))
        public = {name: value for name, value in vars(module).items() if not name.startswith(("__", "@"))}
        return then((rebuild.same, (namespace,)), [Call(rebuild.assign, namespace, portable_values(public))])

    def _bindings(self, function: FunctionType) -> list[Call]:
        analysis, scope = analyse(function), function.__globals__
        steps: list[Call] = []

        def read(name: str, value: object) -> object:
            if isinstance(value, ModuleType):
                return self._part_of(value, analysis.chains.get(name, [()]), steps)
            if isinstance(value, type) and name != "__class__":  # the code may build one
                for base in value.__mro__[:-1]:
                    if has_library_name(base):
                        self._patches.note_read(sys.modules[base.__module__], (base.__name__,))
            if isinstance(value, type | FunctionType) and has_library_name(value):
                self.libraries.add(value.__module__)
                self._patches.note(value)
                return Call(rebuild.library, public_home(value), *value.__qualname__.split("."))
            return portable(name, value)

        values = {}
        if not analysis.definition.library:
            values = {name: read(name, scope[name]) for name in analysis.globals if name in scope}
            self._patches.note_names(analysis.names)
            if analysis.looks_up:
                self._looking_up.append(function)
            for name, chains in analysis.imports:
                if module := _own_module(name, scope.get("__package__"), chains):
                    steps.append(Call(rebuild.same, self._part_of(module, chains, steps)))
                elif name in sys.modules and is_library(name):
                    for chain in chains:
                        self._patches.note_read(sys.modules[name], chain)
        else:  # it finds its globals in the worker's copy of its module
            for name in analysis.globals:
                for chain in analysis.chains.get(name, ()):
                    self._patches.note_read(sys.modules[scope["__name__"]], (name, *chain))
        cells = {name: read(name, value) for name, value in closure_of(function).items()}
        code, defaults = function.__code__, function.__defaults__ or ()
        defaults = tuple(map(portable, code.co_varnames[code.co_argcount - len(defaults) :], defaults))
        keyword_defaults = portable_values(function.__kwdefaults__ or {})
        return [Call(rebuild.bind, function, values, cells, defaults, keyword_defaults, vars(function)), *steps]

    def _part_of(self, module: ModuleType, chains: list[Chain], steps: list[Call]) -> object:
        """What to send for a module of which these attributes are read."""
        if is_library(module.__name__):
            self._read_in_part.add(module)
            for chain in chains:
                self._patches.note_read(module, chain)
                # `scipy.linalg.eig` needs an `import scipy.linalg` that ran at the script's top level.
                if submodule := _deepest_submodule(module, chain):
                    self._read_in_part.add(submodule)
                    steps.append(Call(rebuild.same, submodule))
            return module
        if () in chains:
            return module
        namespace, values = self._namespace(vars(module)), {}
        for name in dict.fromkeys(chain[0] for chain in chains):
            if hasattr(module, name):
                value = getattr(module, name)
                if isinstance(value, ModuleType):
                    value = self._part_of(value, [chain[1:] for chain in chains if chain[0] == name], steps)
                values[name] = portable(name, value)
        steps.append(Call(rebuild.assign, namespace, values))
        return namespace

    def _namespace(self, scope: dict[str, Any]) -> Call:
        """An empty module on the worker, shared by all that share these globals here."""
        if id(scope) not in self._namespaces:
            name = scope.get("__name__") or "__main__"
            file = short_filename(str(scope["__file__"]), name) if scope.get("__file__") else None
            self._namespaces[id(scope)] = Call(rebuild.namespace, ARRIVAL, name, scope.get("__package__"), file)
        return self._namespaces[id(scope)]


def closure_of(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values


def has_library_name(value: Any) -> bool:
    if isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__") or value.__module__):
        return False  # the user's wrapper, put in the place of what it wraps
    is_found = is_library(value.__module__) and look_up(value.__module__, value.__qualname__) is value
    return is_found and not _is_patch_in_its_place(value)


def _is_patch_in_its_place(wrapper: Any) -> bool:
    """As after `F.relu = torch.no_grad()(F.relu)`. By its name, the worker would find what it wraps."""
    return "__wrapped__" in vars(wrapper) and is_replaced(wrapper)


def _deepest_submodule(module: ModuleType, chain: Chain) -> ModuleType | None:
    found = None
    for name in chain:
        inner = vars(found or module).get(name)
        if not isinstance(inner, ModuleType) or sys.modules.get(inner.__name__) is not inner:
            break
        found = inner
    return found


def _own_module(name: str, package: str | None, chains: list[Chain]) -> ModuleType | None:
    """The user's module that an import in a function's body names, imported now if that line has not yet run."""
    try:
        name = importlib.util.resolve_name(name, package)
        top = name.partition(".")[0]
        if top not in sys.modules:
            spec = importlib.util.find_spec(top)
            location = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
            if not location or top in sys.stdlib_module_names or is_installed(location):
                return None
        if is_library(top):
            return None
        __import__(name, fromlist=[chain[0] for chain in chains if chain])
    except ImportError:  # the same line fails in the same way on the worker, if it ever runs
        return None
    return sys.modules[name]
