"""What a library's source text binds to each name of a module or a class. None of it runs."""

import ast
import importlib.util
import math
import re
import sys
import tokenize
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from gradserve_common.wire.modules.origins import is_library

Owner = type | ModuleType
UNKNOWN: Any = object()  # the value of what cannot be told from the text

# Parsing takes a tenth of the time without these.
_LONG_STRING = re.compile(r'"""[^"]*(?:"(?!"")[^"]*)*"""')
_FUNCTION = re.compile(r"\n(( *)def (?:.*\n)*?[^#\n]*:)(?: *#.*)?(?=\n)(?:\n\2 .*|\n *#.*|\n(?=\n))*")
_ELIDED = "<elided>"
_LITERAL_PARTS = ast.Constant, ast.Tuple, ast.List, ast.Set, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load


@dataclass(frozen=True)
class Imported:
    module: str
    name: str | None = None  # None for the module itself


Declaration = ast.FunctionDef | ast.ClassDef | ast.expr | Imported | None  # None where a loop or the like binds it


@dataclass
class Scope:
    """The top level of a module, or the body of a class."""

    text: str = ""  # of the whole file
    names: dict[str, list[Declaration]] = field(default_factory=dict)  # several, if it is bound in several places
    certain: set[str] = field(default_factory=set)  # bound whichever way the conditions go
    classes: dict[str, "Scope"] = field(default_factory=dict)
    stars: list[str] = field(default_factory=list)  # the modules of `from … import *`
    variables: frozenset[str] = frozenset()  # what the library itself changes as it runs

    def inner(self, path: Iterable[str]) -> "Scope":
        scope = self
        for name in path:
            scope = scope.classes.get(name) or Scope()
        return scope


def scope_of(owner: Owner) -> Scope:
    """Empty for what has no text, such as a module written in C."""
    return module_scope(home_of(owner)).inner(owner.__qualname__.split(".") if isinstance(owner, type) else ())


def home_of(owner: Owner) -> str:
    """The module that defines it. A class's `__module__` may be the one that exports it."""
    if isinstance(owner, ModuleType):
        return owner.__name__
    for member in vars(owner).values():
        is_own = type(member) is FunctionType and member.__code__.co_qualname.rpartition(".")[0] == owner.__qualname__
        if is_own and is_library(home := member.__globals__.get("__name__")):
            return str(home)
    return str(owner.__module__)


@cache
def text_of(module_name: str) -> str:
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    if isinstance(file, str) and file.endswith(".py"):
        with suppress(OSError, SyntaxError, UnicodeError), tokenize.open(file) as stream:
            return stream.read()
    return ""


@cache
def module_scope(module_name: str) -> Scope:
    if not (text := text_of(module_name)):
        return Scope()
    scope = Scope(text, variables=_variables(text))
    _read(_statements(text), scope, vars(sys.modules[module_name]).get("__package__"), certain=True)
    return scope


def literal(node: Declaration) -> Any:
    """The value of arithmetic on constants and on `math`, or UNKNOWN."""
    if not isinstance(node, ast.expr):
        return UNKNOWN
    for part in ast.walk(node):
        is_math = isinstance(part, ast.Call | ast.Attribute) or dotted(part) in (["math"], ["__debug__"])
        if not (is_math or isinstance(part, _LITERAL_PARTS)) or getattr(part, "value", None) == _ELIDED:
            return UNKNOWN
    try:
        return eval(compile(ast.Expression(node), "<literal>", "eval"), {"math": math})
    except Exception:
        return UNKNOWN


def dotted(node: object) -> list[str]:
    """`a.b.c` as its names. Empty for any other expression."""
    if isinstance(node, ast.Attribute):
        return [*start, node.attr] if (start := dotted(node.value)) else []
    return [node.id] if isinstance(node, ast.Name) else []


def resolved(module_name: str, names: list[str]) -> Any:
    """What a dotted name in that module stands for now, or UNKNOWN. No lazy module is woken."""
    found: Any = sys.modules.get(module_name, UNKNOWN)
    for name in names:
        found = vars(found).get(name, UNKNOWN) if isinstance(found, Owner) else UNKNOWN
    return found


def same_constant(expected: object, value: object) -> bool:
    return type(expected) is type(value) and (repr(expected) == repr(value) or expected == value)


def is_set_by_a_base(owner: Owner, name: str, value: object) -> bool:
    """As an `__init_subclass__` sets the `config_class` of each model of transformers."""
    texts = [scope_of(base).text for base in owner.__mro__] if isinstance(owner, type) else []
    is_scalar = isinstance(value, int | float | str)
    return any(f"cls.{name} = " in text and not (is_scalar and _has_setter(text, f"cls.{name}")) for text in texts)


def _variables(text: str) -> frozenset[str]:
    """Counters, globals such as `_is_loaded`, and what a class works out when it is first asked.

    They are the state of one process, and no setting of the user's.
    """
    counters = [name[::-1] for name in re.findall(r"=[-+|] (\w+)", text[::-1])]  # backwards is far quicker
    declared = re.findall(r"\w+", " ".join(re.findall(r"  global ([\w, ]+)(?:#.*)?\n", text)))
    remembered = re.findall(r"  if (?:not )?(?:cls|[A-Z]\w*)\.(_\w+)(?: is None)?:\n +\w+\.\1 = ", text)
    return frozenset([*counters, *remembered, *(name for name in declared if not _has_setter(text, name))])


def _has_setter(text: str, target: str) -> bool:
    """Whether a function stores a plain argument there."""
    return bool(re.search(rf"  {re.escape(target)} = (value|state|mode|enabled?|flag|eps\w*|val|v)\n", text))


def _statements(text: str) -> list[ast.stmt]:
    outline = _FUNCTION.sub(r"\n\1 ...", _LONG_STRING.sub(f'"{_ELIDED}"', text))
    for attempt in (outline, text):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return ast.parse(attempt).body
    return []


def _read(statements: Iterable[ast.AST], scope: Scope, package: str | None, *, certain: bool) -> None:
    def bind(name: str, declaration: Declaration, where: Scope = scope) -> None:
        where.names.setdefault(name, []).append(declaration)
        if certain:
            where.certain.add(name)

    def assign(target: ast.expr, value: ast.expr | None) -> None:
        match dotted(target):
            case [name]:
                bind(name, value)
            case [owner, name] if owner in scope.classes:
                bind(name, value, scope.classes[owner])
        for part in getattr(target, "elts", ()):
            assign(part, None)

    for node in statements:
        match node:
            case ast.FunctionDef(name=name):
                bind(name, node)
            case ast.AsyncFunctionDef(name=name):
                bind(name, None)
            case ast.ClassDef(name=name, body=body):
                bind(name, node)
                inner = scope.classes.setdefault(name, Scope(scope.text, variables=scope.variables))
                _read(body, inner, package, certain=certain)
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    assign(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                assign(target, value)
            case ast.Delete(targets=targets):
                scope.certain -= {name for target in targets for name in dotted(target)}
            case ast.Import(names=aliases):
                for alias in aliases:
                    top = alias.name.partition(".")[0]
                    bind(alias.asname or top, Imported(alias.name if alias.asname else top))
            case ast.ImportFrom(module=module, level=level, names=aliases) if package or not level:
                source = importlib.util.resolve_name("." * level + (module or ""), package)
                for alias in aliases:
                    if alias.name == "*":
                        scope.stars.append(source)
                    else:
                        bind(alias.asname or alias.name, Imported(source, alias.name))
            case ast.If(test=test, orelse=otherwise) if dotted(test)[-1:] == ["TYPE_CHECKING"]:
                _read(otherwise, scope, package, certain=False)
            case ast.If() | ast.Try() | ast.ExceptHandler() | ast.With() | ast.For() | ast.While():
                if isinstance(node, ast.For):
                    assign(node.target, None)
                    scope.certain -= {*dotted(node.target)}
                _read(ast.iter_child_nodes(node), scope, package, certain=False)
