"""What was changed inside a library's function or dict, though its name still holds the same object."""

import ast
import re
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from gradserve_common.wire.modules.patches.authors import is_code, is_users, layers_of, module_of
from gradserve_common.wire.modules.patches.declarations import (
    UNKNOWN,
    Declaration,
    Imported,
    Owner,
    dotted,
    home_of,
    is_set_by_a_base,
    literal,
    module_scope,
    resolved,
    same_constant,
    scope_of,
    text_of,
)

_REGISTRY_SIZE = 2000  # anything longer is a cache, or data


def changed_attributes(function: FunctionType) -> Iterator[str]:
    """Among its `__code__`, `__defaults__` and `__kwdefaults__`."""
    *path, name = function.__qualname__.split(".")
    declared = module_scope(module_of(function)).inner(path).names.get(name, ())
    definitions = [declaration for declaration in declared if isinstance(declaration, ast.FunctionDef)]
    code = function.__code__
    if not definitions or "__wrapped__" in vars(function) or ("<locals>" in code.co_qualname and function.__closure__):
        return
    if (code.co_filename, code.co_qualname) != (function.__globals__.get("__file__"), function.__qualname__):
        yield "__code__"
    if not any(_are_defaults(definition.args.defaults, function.__defaults__ or ()) for definition in definitions):
        yield "__defaults__"
    by_keyword = function.__kwdefaults__ or {}
    if not any(_are_keyword_defaults(definition.args, by_keyword) for definition in definitions):
        yield "__kwdefaults__"


def is_registry(value: Any) -> bool:
    return issubclass(type(value), dict) and dict.__len__(value) <= _REGISTRY_SIZE


def changed_entries(owner: Owner, name: str, registry: dict[Any, Any]) -> Iterator[object]:
    """The keys under which it holds something else than its library put there, or nothing any more."""
    owner, name = _first_holder(owner, name)
    home = home_of(owner)
    written = {} if is_set_by_a_base(owner, name, registry) else _written_entries(owner, name)
    for key, entry in dict.items(registry):
        if not _is_name(key):
            continue
        if any(map(is_users, code_in(entry))):
            yield key
        elif key in written:
            if not _is_value(home, written[key], entry):
                yield key
        elif written and is_code(entry) and isinstance(key, str) and not _is_registered(key, entry, home):
            yield key
    yield from (key for key in written if not dict.__contains__(registry, key))


def own_entries(holder: object, registry: dict[Any, Any]) -> Iterator[object]:
    """For a dict in an object's attribute: the user's entries, and those that hide one of its class's."""
    shared = [member for cls in type(holder).__mro__ for member in vars(cls).values() if type(member) is dict]
    for key, entry in dict.items(registry):
        hides = is_code(entry) and any(table.get(key, entry) is not entry for table in shared)
        if _is_name(key) and (hides or any(map(is_users, code_in(entry)))):
            yield key


def code_in(entry: object) -> list[object]:
    """An entry may be a class with its arguments."""
    return [part for part in (entry if type(entry) is tuple else (entry,)) if is_code(part)]


def _first_holder(owner: Owner, name: str) -> tuple[Owner, str]:
    """The module that it was imported from."""
    match scope_of(owner).names.get(name):
        case [Imported(module, str(there))] if module != home_of(owner):
            if resolved(module, [there]) is vars(owner)[name]:
                return _first_holder(sys.modules[module], there)
    return owner, name


def _is_name(key: object) -> bool:
    """Registries go by strings, or by pairs of classes as `register_kl`'s does. Other dicts are caches."""
    return type(key) is str or (type(key) is tuple and bool(key) and all(isinstance(part, type) for part in key))


def _written_entries(owner: Owner, name: str) -> dict[object, ast.expr]:
    """Empty for a dict that the library itself goes on to change."""
    scope = scope_of(owner)
    match scope.names.get(name):
        case [ast.Dict(keys=keys, values=values)] if not re.search(
            rf"{name}(\[.*\] = |\.update\(|\.pop\()", scope.text
        ):
            entries = {literal(key): value for key, value in zip(keys, values, strict=True)}
            return {key: value for key, value in entries.items() if type(key) is str}
        case [ast.Call(args=[ast.Name(id=copied)], keywords=[])] if copied != name:
            return _written_entries(owner, copied)
    return {}


def _is_registered(key: str, entry: object, home: str) -> bool:
    """Whether a library made this entry, for all that its text shows."""
    return f'"{key}"' in text_of(home) or f'"{key}"' in text_of(module_of(layers_of(entry)[-1]))


def _is_value(home: str, written: Declaration, value: Any) -> bool:
    if (expected := literal(written)) is not UNKNOWN:
        return isinstance(expected, list | set) or same_constant(expected, value)
    if isinstance(written, ast.Tuple):
        is_alike = type(value) is tuple and len(value) == len(written.elts)
        return is_alike and all(_is_value(home, *pair) for pair in zip(written.elts, value, strict=True))
    expected = resolved(home, names) if (names := dotted(written)) else UNKNOWN
    return not is_code(expected) or layers_of(expected)[-1] is layers_of(value)[-1]


def _are_defaults(written: list[ast.expr], values: tuple[Any, ...]) -> bool:
    return len(written) == len(values) and all(map(_is_default, written, values))


def _are_keyword_defaults(arguments: ast.arguments, values: dict[str, Any]) -> bool:
    pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    written = {argument.arg: default for argument, default in pairs if default}
    return written.keys() == values.keys() and all(_is_default(written[name], values[name]) for name in written)


def _is_default(written: ast.expr, value: object) -> bool:
    expected = literal(written)
    if expected is UNKNOWN or isinstance(expected, list | set):
        return not (is_code(value) and is_users(value))
    return same_constant(expected, value)
