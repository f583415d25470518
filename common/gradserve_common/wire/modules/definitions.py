"""Finds the text of a running function, proves that it is the code that runs, and lists what it reads."""

import __future__

import ast
import dis
import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from types import CodeType, FunctionType
from typing import Any
from weakref import finalize

from gradserve_common.wire.modules.origins import is_library, short_filename
from gradserve_common.wire.modules.source import Definition
from gradserve_common.wire.trees import Unsendable

Chain = tuple[str, ...]  # ("nn", "Linear") in `torch.nn.Linear`; empty where a name is used as a whole
_Node = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# These depend on what else was compiled with a function, and not on its text.
_PADDING = {"NOP", "PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN"}
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_BORROW": "LOAD_FAST"}
# IPython keeps the code of `%time` and `%%time` only in its history, as the argument of a call.
_TIMED = ("<timed exec>", "<timed eval>")
_TIME_MAGIC = re.compile(r"get_ipython\(\)\.run_(?:cell|line)_magic(\('time', .*\))")


@dataclass(frozen=True)
class Analysis:
    definition: Definition
    globals: tuple[str, ...]
    chains: dict[str, list[Chain]]  # by the name that each starts from
    imports: tuple[tuple[str, list[Chain]], ...]  # modules that its body imports, and what it reads from each
    strings: tuple[str, ...]  # those in its text
    looks_up: bool  # whether it finds globals by strings
    names: frozenset[str]  # its globals, and all that may name an attribute


# By identity, since code objects from different files can be equal.
_analyses: dict[int, Analysis] = {}


def analyse(function: FunctionType) -> Analysis:
    code = function.__code__
    if id(code) not in _analyses:
        _analyses[id(code)] = _analyse(function)
        finalize(code, _analyses.pop, id(code), None)
    return _analyses[id(code)]


def _analyse(function: FunctionType) -> Analysis:
    code = function.__code__
    module = function.__globals__.get("__name__") or "__main__"
    filename = function.__globals__["__file__"] if code.co_filename.startswith("<frozen ") else code.co_filename
    text = ""
    for text in _texts(filename, function.__globals__):
        for node, owner in _candidates(text, code):
            definition = Definition(
                file=short_filename(filename, module),
                line=node.lineno,
                text=_text_of(node, text),
                qualified_name=code.co_qualname,
                owner=owner,
                free=code.co_freevars,
                lazy_annotations=bool(code.co_flags & __future__.annotations.compiler_flag),
                library=is_library(module),
            )
            if _compiles_to(definition, code):
                chains = _chains(node)
                read = _globals(definition.code)
                looks_up = bool({"globals", "eval", "exec"} & {*read}) or ("modules",) in chains.get("sys", ())
                strings = tuple(_strings(node))
                attributes = (part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute))
                names = frozenset([*read, *attributes, *filter(str.isidentifier, strings)])
                return Analysis(definition, read, chains, tuple(_imports(node, chains)), strings, looks_up, names)
    if not text or filename in ("<string>", *_TIMED):
        raise Unsendable(
            f"the function {code.co_qualname} has no source text (it comes from {filename}). "
            "Define it in a file or a notebook cell, not with exec, `python -c` or the plain prompt."
        )
    raise Unsendable(
        f"{short_filename(filename, module)} has changed since {code.co_qualname} was loaded from it, so its text "
        "is not the code that runs here. Restart Python, or reload the module and build the model again."
    )


def _texts(filename: str, scope: dict[str, Any]) -> Iterator[str]:
    """What may be the text that a function was compiled from."""
    if filename in _TIMED:
        as_python = scope["get_ipython"]().transform_cell if "get_ipython" in scope else str
        for cell in reversed(scope.get("_ih", ())):
            for call in _TIME_MAGIC.findall(cell):
                with suppress(SyntaxError, ValueError):
                    yield as_python(ast.literal_eval(call)[-1])
        return
    yield "".join(linecache.getlines(filename, scope))
    linecache.checkcache(filename)  # the remembered text may be older than a reloaded module
    yield "".join(linecache.getlines(filename, scope))


def _candidates(text: str, code: CodeType) -> list[tuple[_Node, str | None]]:
    """Functions of this name, nearest first: an edit elsewhere in the file only moves a function."""
    functions = _functions_in(text)
    if code.co_name not in functions:  # renamed, as torch's decorators do to their wrappers from 2.16
        return [found for found in chain(*functions.values()) if _start(found[0]) == code.co_firstlineno]
    return sorted(functions[code.co_name], key=lambda found: abs(_start(found[0]) - code.co_firstlineno))


def _start(node: _Node) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@lru_cache(maxsize=16)
def _functions_in(text: str) -> dict[str, list[tuple[_Node, str | None]]]:
    found: dict[str, list[tuple[_Node, str | None]]] = {}
    try:
        pending: list[tuple[ast.AST, str | None]] = [(ast.parse(text), None)]
    except SyntaxError:
        return found
    while pending:
        node, owner = pending.pop()
        if isinstance(node, _Node):
            found.setdefault(getattr(node, "name", "<lambda>"), []).append((node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending.extend((child, owner) for child in ast.iter_child_nodes(node))
    return found


def _text_of(node: _Node, text: str) -> str:
    # Columns count bytes.
    lines = text.encode().split(b"\n")[node.lineno - 1 : node.end_lineno]
    lines[-1] = lines[-1][: node.end_col_offset]
    if isinstance(node, ast.Lambda):
        lines[0] = b" " * node.col_offset + lines[0][node.col_offset :]
    return b"\n".join(lines).decode()


def _compiles_to(definition: Definition, running: CodeType) -> bool:
    try:
        ours, theirs = _behaviour(definition.code), _behaviour(running)
        if ours != theirs and ("LOAD_GLOBAL", "super") in theirs:
            # From 3.12, `super().name` has an instruction of its own, unless the top level mentions `super`.
            ours = _behaviour(definition.compiled("super"))
    except SyntaxError:
        return False
    if any(str(operand).startswith("@py") for _, operand in theirs):
        # pytest rewrote the asserts, which adds instructions and keeps every operand.
        return {operand for _, operand in ours} - {None} <= {operand for _, operand in theirs} | {"False", "True"}
    return ours == theirs


def _behaviour(code: CodeType) -> list[tuple[str, object]]:
    """What the code does, without its positions."""
    steps: list[tuple[str, object]] = [("ARGUMENTS", code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])]
    places: dict[int, int] = {}  # of each offset among the steps
    jumps: dict[int, int] = {}  # the offset that each leads to, by its place
    for step in dis.get_instructions(code):
        places[step.offset] = len(steps)
        if step.opcode in dis.hasjrel:
            jumps[len(steps)] = step.argval
        if isinstance(step.argval, CodeType):
            steps += _behaviour(step.argval)
        elif step.opname == "STORE_NAME" and step.argval in ("__qualname__", "__firstlineno__"):
            steps.pop()
        elif step.opname not in _PADDING:
            operand = None if step.opcode in dis.hasjrel or step.arg is None else step.argval
            if step.opcode in dis.hasconst:  # as text, because 1 == 1.0 and nan != nan
                constant = code.co_consts[step.arg or 0]
                operand = repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
            steps.append((_SYNONYMS.get(step.opname, step.opname), operand))
    for place, target in jumps.items():  # a line that is indented otherwise may change nothing else
        steps[place] = f"{steps[place][0]} to {places[target]}", None
    return steps


def _globals(code: CodeType) -> tuple[str, ...]:
    names: set[str] = set()
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            names.update(_globals(step.argval))
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
            names.add(step.argval)
    return tuple(sorted(names - {"__name__", "__file__", "__builtins__"}))


def _strings(function: _Node) -> Iterator[str]:
    docstring = None if isinstance(function, ast.Lambda) else ast.get_docstring(function, clean=False)
    for node in ast.walk(function):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value != docstring:
            yield node.value


def _chains(function: _Node) -> dict[str, list[Chain]]:
    found: dict[str, set[Chain]] = {}
    pending: list[ast.AST] = [function.body] if isinstance(function, ast.Lambda) else list(function.body)
    while pending:
        node = pending.pop()
        chain: Chain = ()
        while isinstance(node, ast.Attribute):
            chain, node = (node.attr, *chain), node.value
        if isinstance(node, ast.Name):
            found.setdefault(node.id, set()).add(chain)
        pending.extend(ast.iter_child_nodes(node))
    return {name: sorted(chains) for name, chains in found.items()}


def _imports(function: _Node, chains: dict[str, list[Chain]]) -> Iterator[tuple[str, list[Chain]]]:
    for node in ast.walk(function):
        if isinstance(node, ast.ImportFrom):
            read = [(a.name, *chain) for a in node.names for chain in chains.get(a.asname or a.name, [()])]
            yield "." * node.level + (node.module or ""), read
        elif isinstance(node, ast.Import):
            for alias in node.names:
                bound = alias.name if alias.asname else alias.name.partition(".")[0]
                yield alias.name, []
                yield bound, chains.get(alias.asname or bound, [])
