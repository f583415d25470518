"""Finding the names that an `fnmatch` pattern matches, without trying each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property

_WILDCARD = re.compile(r"[*?]|\[!?+\]?+[^\]]*\]")
_EDGE = "\0"  # stands before and after a name, so that its start and its end can be looked up too
_SCANS_BEFORE_INDEXING = 8


class NameIndex:
    """Names of parameters or modules. Thousands of patterns, each for a few of them, take about linear time.

    Args:
        names: To look `fnmatch` patterns up in.

    Examples:
        >>> NameIndex(["fc.weight", "fc.bias", "head.bias"]).matching("*.bias")
        ['fc.bias', 'head.bias']
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self._scans = 0

    def matching(self, pattern: str) -> list[str]:
        """In their own order."""
        literals = _WILDCARD.split(f"{_EDGE}{pattern}{_EDGE}")
        if len(literals) == 1:
            return [pattern] if pattern in self._names else []
        return [name for name in self._candidates(literals) if fnmatchcase(name, pattern)]

    def _candidates(self, literals: list[str]) -> Iterable[str]:
        """A match has every triple of characters that the pattern spells out, and so the rarest of them."""
        self._scans += 1
        triples = [triple for literal in literals for triple in _triples(literal)]
        if not triples or self._scans <= _SCANS_BEFORE_INDEXING:
            return self._names
        return min((self._by_triple.get(triple, []) for triple in triples), key=len)

    @cached_property
    def _by_triple(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self._names:
            for triple in set(_triples(f"{_EDGE}{name}{_EDGE}")):
                index[triple].append(name)
        return index


def _triples(text: str) -> Iterator[str]:
    return (text[start : start + 3] for start in range(len(text) - 2))
