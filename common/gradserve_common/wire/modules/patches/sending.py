"""The steps that repeat, on the worker, the patches that one model can reach."""

from collections.abc import Iterator
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any

from gradserve_common.wire.modules import rebuild
from gradserve_common.wire.modules.patches.surroundings import global_hook_steps
from gradserve_common.wire.modules.patches.survey import Patch, Read, Survey
from gradserve_common.wire.modules.steps import ARRIVAL, Call

_KEPT = 32
_surveys: dict[object, Survey] = {}  # by where they start, the latest last


class Patches:
    def __init__(self) -> None:
        # Sets that keep their order, so that one model gives one structure.
        self._values: dict[object, None] = {}
        self._reads: dict[Read, None] = {}
        self._names: dict[frozenset[str], None] = {}
        self._sent: set[Patch] = set()
        self._surveyed: int | None = None

    def note(self, value: object) -> None:
        """A library's class or function that travels by name."""
        self._values[value] = None

    def note_read(self, module: ModuleType, chain: tuple[str, ...]) -> None:
        self._reads[module, chain] = None

    def note_names(self, names: frozenset[str]) -> None:
        """The globals and attributes that a function of the user's mentions."""
        self._names[names] = None

    def take_steps(self) -> Iterator[tuple[str, object, Call]]:
        """For each patch that has not been sent: its name in errors, its value, and its step."""
        if self._surveyed is None:
            yield from (("A hook on every module", step.reduced[1][-1], step) for step in global_hook_steps())
        if self._surveyed != (count := len(self._values) + len(self._reads) + len(self._names)):
            self._surveyed = count
            for patch in self._survey().patches:
                if patch not in self._sent:
                    self._sent.add(patch)
                    yield _step(patch)

    def _survey(self) -> Survey:
        start = tuple(self._values), tuple(self._reads), tuple(self._names)
        survey = _surveys.pop(start, None)
        if survey is None or not survey.watch.is_unchanged():
            survey = Survey(*start)
        _surveys[start] = survey
        for oldest in list(_surveys)[:-_KEPT]:
            _surveys.pop(oldest, None)
        return survey


def _step(patch: Patch) -> tuple[str, object, Call]:
    owner, name = patch.owner, patch.name
    place = ".".join([getattr(owner, "__qualname__", owner.__name__), *patch.inside])
    value: Any
    if patch.inside:
        value = dict.get(reduce(getattr, patch.inside, owner), name, rebuild.DELETED)
        step = Call(rebuild.patch_entry, ARRIVAL, owner, patch.inside, name, value)
        return f"Your patch of {place}[{name!r}]", value, step
    if not isinstance(owner, FunctionType):
        sent = value = vars(owner).get(name, rebuild.DELETED)
    elif name == "__code__":  # which travels as the text of a function
        value = FunctionType(owner.__code__, owner.__globals__, closure=owner.__closure__)
        sent = Call(getattr, value, name)
    else:
        sent = value = getattr(owner, name)
    if isinstance(owner, FunctionType):
        owner = Call(rebuild.written_function, owner.__globals__["__name__"], owner.__qualname__)
    return f"Your patch of {place}.{name}", value, Call(rebuild.patch, ARRIVAL, owner, name, sent)
