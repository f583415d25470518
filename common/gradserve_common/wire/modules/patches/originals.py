"""Whether a name in a library's module or class still holds what that library put there."""

import ast
import math
import re
import sys
from enum import EnumMeta
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from gradserve_common.wire.modules.origins import is_library, look_up
from gradserve_common.wire.modules.patches.authors import is_code, is_users, layers_of, module_of, package_of, parts_of
from gradserve_common.wire.modules.patches.declarations import (
    UNKNOWN,
    Declaration,
    Imported,
    Owner,
    dotted,
    home_of,
    is_set_by_a_base,
    literal,
    resolved,
    same_constant,
    scope_of,
)
from gradserve_common.wire.modules.patches.decorators import is_documented, is_set_by_its_author, is_wrapped_anew
from gradserve_common.wire.modules.patches.names import COMPILED, is_another, is_callable_object, label, written_as

_SET_IN_C = {"pi": 3.141592653589793, "e": 2.718281828459045, "tau": 6.283185307179586}
_DEPTH = 8  # of imports of imports


def is_patch(owner: Owner, name: str, value: Any, depth: int = _DEPTH) -> bool:
    """Where the library's text does not tell, only what is plainly something else counts."""
    scope = scope_of(owner)
    if not is_code(value) and (name in scope.variables or hasattr(type(value), "__set__")):  # state, or a slot
        return False
    if is_users(value):
        return True
    declarations = scope.names.get(name) or _starred(scope.stars, name)
    if is_wrapped_anew(owner, value, declarations):
        return True
    if not declarations:
        fits = _fits_undeclared(owner, name, value)
    else:
        fits = not depth or any(_fits(owner, name, value, declaration, depth) for declaration in declarations)
    is_setting = isinstance(value, type) or not is_code(value)
    return not (fits or is_set_by_its_author(name, value) or (is_setting and is_set_by_a_base(owner, name, value)))


def is_replaced(value: Any) -> bool:
    """Whether a patch is in the place that this library's function or class is named after. It may be that patch."""
    *path, name = getattr(value, "__qualname__", value.__name__).split(".")
    module = getattr(value, "__module__", None) or ""
    owner = look_up(module, ".".join(path)) if path else sys.modules.get(module)
    if not is_library(module) or not isinstance(owner, Owner) or name not in vars(owner):
        return False
    return is_patch(owner, name, vars(owner)[name])


def is_deleted(owner: Owner, name: str) -> bool:
    """Decorators and metaclasses take values out of a class, but leave its methods."""
    scope = scope_of(owner)
    if name not in scope.certain or name in vars(owner) or name.startswith("__"):
        return False
    return type(owner) is ModuleType or isinstance(scope.names[name][0], ast.FunctionDef)


def is_added(owner: Owner, name: str) -> bool:
    """Whether no text of its own, or of its bases, shows how the name could have come there."""
    scopes = [scope_of(base) for base in (owner.__mro__ if isinstance(owner, type) else [owner])]
    if not scopes[0].text or any(name in scope.names or _starred(scope.stars, name) for scope in scopes):
        return False
    return not any(spelling in scope.text for scope in scopes for spelling in (f'"{name}"', f"cls.{name} = "))


def _starred(modules: list[str], name: str) -> list[Declaration]:
    def exports(module: str) -> bool:
        held = getattr(sys.modules.get(module), "__dict__", {})
        return name in held and name in held.get("__all__", [name])

    return [Imported(module, name) for module in modules if not name.startswith("_") and exports(module)]


def _fits(owner: Owner, name: str, value: Any, declaration: Declaration, depth: int) -> bool:
    home, core = home_of(owner), layers_of(value)[-1]
    match declaration:
        case None:
            return True
        case ast.FunctionDef(decorator_list=decorators):
            place = f"{owner.__qualname__}.{name}" if isinstance(owner, type) else name
            if any(_was_written_at(layer, home, place) for layer in layers_of(value)):
                return True
            if decorators and (namesakes := [inner for inner in _functions_in(value) if written_as(inner) == place]):
                return home in map(module_of, namesakes) and type(core) is not partial
            is_made_by_decorator = any(
                dotted(decorator) not in (["staticmethod"], ["classmethod"]) for decorator in decorators
            )
            return is_made_by_decorator and not is_another(name, value, strictly=True)
        case ast.ClassDef(decorator_list=decorators):
            if isinstance(value, type) and name in (value.__name__, value.__qualname__):
                return home_of(value) == home or not scope_of(value).text
            return bool(decorators) and not is_another(name, value)
        case Imported(module, None):
            return value is sys.modules.get(module, value) or getattr(value, "__name__", None) == module
        case Imported(module, str(imported)):
            return _fits_alias(sys.modules.get(module), imported, value, depth)
        case ast.Call(args=[documented, *_]) if is_documented(declaration):
            return _fits(owner, name, value, documented, depth)
        case ast.Name() | ast.Attribute() if (names := dotted(declaration)) and literal(declaration) is UNKNOWN:
            if isinstance(owner, type) and names[0] in scope_of(owner).names and names != [name]:
                return label(core) in names or not is_another(name, value)
            return names == [name] or _fits_alias(resolved(home, names[:-1]), names[-1], value, depth)
    assert isinstance(declaration, ast.expr)
    if (expected := literal(declaration)) is not UNKNOWN:
        return same_constant(expected, value) or _is_filled_by_library(owner, name, expected, value)
    words = {word for part in ast.walk(declaration) if isinstance(part, ast.expr) for word in dotted(part)}
    is_any_result = isinstance(core, nn.Module | MethodType | type) or not isinstance(declaration, ast.Call)
    return is_any_result or label(core) in words or not is_another(name, value)


def _was_written_at(function: Any, module: str, place: str) -> bool:
    if type(function) is not FunctionType or module_of(function) != module:
        return False
    return place == written_as(function) or (place == function.__qualname__ and "__wrapped__" not in vars(function))


def _functions_in(value: object, depth: int = 4) -> list[object]:
    inner = [part for part in parts_of(value) if is_code(part)] if depth else []
    return [value, *(function for part in inner for function in _functions_in(part, depth - 1))]


def _fits_alias(source: object, name: str, value: Any, depth: int) -> bool:
    """For a name that was bound to `source.name`. That may have been patched before, or since."""
    if not isinstance(source, Owner) or isinstance(source, EnumMeta) or name not in vars(source):
        return not is_another(name, value)
    there = vars(source)[name]
    if layers_of(there)[-1] is layers_of(value)[-1]:
        if label(layers_of(value)[-1]) == name:
            return True
        can_tell = scope_of(source).text or package_of(source) in ("torch", "math")
        return not can_tell or not is_patch(source, name, there, depth - 1)
    if not is_code(there) and not isinstance(there, ModuleType) and name in scope_of(source).variables:
        return True
    if is_patch(source, name, there, depth - 1) or is_set_by_its_author(name, there):
        return not is_another(name, value)
    if isinstance(there, ModuleType) and isinstance(value, ModuleType):  # a package may replace its own submodule
        return there.__name__.rpartition(".")[2] == value.__name__.rpartition(".")[2]
    return isinstance(value, int | float | str) and same_constant(there, value)


def _fits_undeclared(owner: Owner, name: str, value: Any) -> bool:
    """It was set from C, by a loop or by another module; or else it hides what a class inherits."""
    if isinstance(owner, ModuleType):
        if name in _SET_IN_C and isinstance(value, int | float) and package_of(owner) in ("math", "numpy"):
            return bool(value == _SET_IN_C[name])
        if type(value) is torch.dtype and re.fullmatch(r"b?float\d+", name):
            return str(value) == f"torch.{name}"
        if is_callable_object(value) and (owner in (torch, math) or package_of(value) != package_of(owner)):
            return False
        is_alias_in_c = not scope_of(owner).text and type(value) is not BuiltinFunctionType
        is_alias = isinstance(value, type) or module_of(value) == owner.__name__
        is_alias = is_alias or (is_alias_in_c and package_of(value) == package_of(owner))
        return is_alias or not is_another(name, value, strictly=owner is torch)
    inherited = next((vars(base)[name] for base in owner.__mro__[1:] if name in vars(base)), UNKNOWN)
    if inherited is UNKNOWN or inherited is value or (name.startswith("__") and not is_code(value)):
        return True
    if is_callable_object(value) and type(inherited) in (FunctionType, *COMPILED):
        return False
    if is_code(value):
        is_generated = type(value) is FunctionType and package_of(value) in ("functools", "dataclasses", "typing")
        return is_generated or not is_another(name, value, strictly=True)
    return not isinstance(value, int | float | str) or same_constant(inherited, value)


def _is_filled_by_library(owner: Owner, name: str, expected: object, value: object) -> bool:
    if type(expected) is not type(value) or not isinstance(value, list | set):
        return expected is None and not isinstance(value, int | float | str) and not is_code(value)
    return not expected or bool(re.search(rf"{name}\.(append|extend|add|update|insert|remove)", scope_of(owner).text))
