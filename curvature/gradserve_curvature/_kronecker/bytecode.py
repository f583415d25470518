"""What a function does, reads and writes, from its instructions."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Which of these a call has depends on whether the compiler saw the module's imports.
_OF_CALLING = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP")
_OF_WRITING = ("STORE_ATTR", "STORE_SUBSCR", "COPY")  # the last begins `self.calls += 1`


class Path(NamedTuple):
    """Such as `args.training.temperature`."""

    is_global: bool
    variable: str
    attributes: tuple[str, ...] = ()


def steps(code: CodeType) -> Iterator[object]:
    """Its operations and their operands. A nested function is given as its code."""
    for instruction in _instructions(code):
        yield "LOAD_ATTR" if instruction.opname in _ATTRIBUTE_LOADS else instruction.opname
        if instruction.opcode not in dis.hasjrel:
            yield instruction.argval


def paths_read(code: CodeType) -> Iterator[Path]:
    instructions = _instructions(code)
    for at, instruction in enumerate(instructions):
        if isinstance(instruction.argval, CodeType):
            yield from paths_read(instruction.argval)
        elif instruction.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")):
            # Since Python 3.13 one instruction may name two variables.
            *others, last = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            yield from (Path(False, name) for name in others)
            loads = list(takewhile(lambda later: later.opname in _ATTRIBUTE_LOADS, instructions[at + 1 :]))
            if instructions[at + 1 + len(loads)].opname not in _OF_WRITING:
                yield Path(instruction.opname == "LOAD_GLOBAL", last, tuple(load.argval for load in loads))


def attributes_written(code: CodeType) -> set[str]:
    return {instruction.argval for instruction in _instructions(code) if instruction.opname == "STORE_ATTR"}


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _OF_CALLING]
