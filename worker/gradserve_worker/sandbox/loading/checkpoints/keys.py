"""Finds a model's weights among all else that a checkpoint holds.

Nesting and prefixes are one problem: `{"state_dict": {"net.fc.weight": …}}` is read as `state_dict.net.fc.weight`,
and the weights are under whichever prefix leaves the model's own names.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.text import listed
from gradserve_common.wire.wrapper_names import ALL_WRAPPERS, PRIVATE_WRAPPERS, unwrapped
from gradserve_worker.sandbox.loading.files.pickles import Stub

_ADAPTERS_NAME = re.compile(r"(\.lora_\w+)\.default\b|\.modules_to_save\.default\b")  # which PEFT's files leave out


class _Entry(NamedTuple):
    holder: tuple[str, ...]  # the path of the mapping that holds it
    key: str
    value: Any

    def name(self) -> str:
        return ".".join((*self.holder, self.key))


@dataclass
class Match:
    """One set of weights in a checkpoint."""

    prefix: str
    weights: dict[str, Any] = field(default_factory=dict)  # by the model's names
    others: dict[str, Any] = field(default_factory=dict)  # under the prefix, by names that the model does not list
    beside: list[str] = field(default_factory=list)  # in the same mapping, under another prefix

    def misshapen(self, own: Mapping[str, Any]) -> list[str]:
        return [
            name
            for name, saved in self.weights.items()
            if not name.endswith("_extra_state") and not is_lazy(own[name]) and saved.shape != own[name].shape
        ]


def find_weights(
    checkpoint: Mapping[str, Any], own: Mapping[str, Any], ties: list[list[str]], key: str | None, key_field: str
) -> Match:
    """The one set that fits the model, or else the nearest, for the caller to say what is wrong with it.

    `key_field` is where the user gives the `key`.
    """
    entries = _chosen(list(_entries(checkpoint, ())), key, key_field)

    def found(match: Match) -> int:
        return sum(any(name in match.weights for name in tie) for tie in ties)

    candidates: list[Match] = []
    for wrappers in (PRIVATE_WRAPPERS, ALL_WRAPPERS):  # `module` is dropped only if need be
        matches = _matches(entries, own, wrappers)
        fitting = [match for match in matches if found(match) == len(ties) and not match.misshapen(own)]
        fitting = [match for match in fitting if match.prefix == (key or "")] or fitting
        if len(fitting) > 1:
            keys = [match.prefix for match in fitting]
            message = f"The checkpoint holds several sets of weights that fit the model: {listed(keys)}."
            raise JobFailure("invalid_model", message, f'Pick one, as in {key_field}="{keys[0]}".', keys=keys[:100])
        if fitting:
            return _with_the_rest(fitting[0], entries, wrappers, own)
        candidates += [_with_the_rest(max(matches, key=found), entries, wrappers, own)] if matches else []
    everything = Match("", others={entry.name(): entry.value for entry in entries})
    return max(candidates, key=found, default=everything)


def state_of(saved: Any) -> Any:
    """The weights of a module that was pickled whole, nested as its submodules are. Anything else stays as it is."""
    if not isinstance(saved, Stub) or not isinstance(saved.attribute("_modules"), Mapping):
        return saved
    unsaved = saved.attribute("_non_persistent_buffers_set") or ()
    members = {**saved.state["_parameters"], **saved.state["_buffers"], **saved.state["_modules"]}
    return {
        name: member.detach() if isinstance(member, Tensor) else member
        for name, member in members.items()
        if name not in unsaved
    }


def _entries(tree: Mapping[Any, Any], holder: tuple[str, ...]) -> Iterator[_Entry]:
    for key, saved in tree.items():
        # Lightning keeps a module that was an argument of the model's there, besides its weights in `state_dict`.
        value = saved if "hyper_parameters" in holder else state_of(saved)
        if isinstance(value, Tensor) or str(key).endswith("_extra_state"):
            yield _Entry(holder, str(key), value)
        elif isinstance(value, Mapping | list | tuple) and len(holder) < 16:
            yield from _entries(value if isinstance(value, Mapping) else dict(enumerate(value)), (*holder, str(key)))


def _chosen(entries: list[_Entry], key: str | None, key_field: str) -> list[_Entry]:
    if key is None:
        return entries
    # From the top, or else anywhere: `ema` also finds `state_dict.ema`.
    paths = [f".{entry.name()}" for entry in entries]
    chosen = [entry for entry, path in zip(entries, paths, strict=True) if path.startswith(f".{key}.")]
    chosen = chosen or [entry for entry, path in zip(entries, paths, strict=True) if f".{key}." in path]
    if not chosen:
        keys = list(dict.fromkeys(entry.name().partition(".")[0] for entry in entries))
        message = f"The checkpoint has no weights under {key!r}. Its tensors are under {listed(keys) or 'no key'}."
        raise JobFailure(
            "invalid_model", message, f"Set {key_field} to one of those, or leave it out.", keys=keys[:100]
        )
    return chosen


def _matches(entries: list[_Entry], own: Mapping[str, Any], wrappers: frozenset[str]) -> list[Match]:
    names = {unwrapped(name, wrappers): name for name in own}
    names = {_ADAPTERS_NAME.sub(r"\1", plain): name for plain, name in names.items()} | names
    matches: dict[str, Match] = {}
    for entry in entries:
        path = unwrapped(entry.name(), wrappers).split(".")
        for cut in range(len(path)):
            if name := names.get(".".join(path[cut:])):
                prefix = ".".join(path[:cut])
                matches.setdefault(prefix, Match(prefix)).weights[name] = entry.value
    return list(matches.values())


def _with_the_rest(match: Match, entries: list[_Entry], wrappers: frozenset[str], own: Mapping[str, Any]) -> Match:
    used = {id(value) for value in match.weights.values()}
    holders = {entry.holder for entry in entries if id(entry.value) in used}
    prefix = f"{match.prefix}." if match.prefix else ""
    for entry in entries:
        if entry.holder in holders and id(entry.value) not in used:
            name = unwrapped(entry.name(), wrappers)
            if name.startswith(prefix) and name.removeprefix(prefix) not in own:
                match.others[name.removeprefix(prefix)] = entry.value
            else:
                match.beside.append(entry.key)
    return match
