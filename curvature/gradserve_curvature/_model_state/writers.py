"""Whether a module's code names a way to write to a parameter, which says where a closer watch is worth its cost."""

import inspect
from types import CodeType
from weakref import WeakKeyDictionary

from torch import nn

from gradserve_curvature._torch_internals import forward_pre_hooks

_WAYS_TO_WRITE = frozenset({"data", "init", "max_norm", "copy_", "fill_", "clamp_", "clip_", "renorm_", "mul_", "div_"})
_BY_CLASS: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def limits_its_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None


def may_write(module: nn.Module) -> bool:
    kind = type(module)
    if limits_its_norm(module):
        return True
    if kind not in _BY_CLASS:
        _BY_CLASS[kind] = _names_a_write(kind)
    if _BY_CLASS[kind] or not (table := forward_pre_hooks(module)):
        return _BY_CLASS[kind]
    hooks = (value if inspect.isroutine(value) else type(value).__call__ for value in table.values())
    return any(not _WAYS_TO_WRITE.isdisjoint(_names_in(hook)) for hook in hooks)


def _names_a_write(kind: type) -> bool:
    """In `forward`, or in the methods and the functions of its file that it leads to."""
    own = (base for base in kind.__mro__ if not base.__module__.startswith("torch.nn.modules."))
    waiting, seen = [vars(base)["forward"] for base in own if "forward" in vars(base)], set[str]()
    while waiting:
        function = waiting.pop()
        names = _names_in(function) - seen
        seen |= names
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        for name in names:
            method, beside = inspect.getattr_static(kind, name, None), namespace.get(name)
            if inspect.isfunction(method) and not hasattr(nn.Module, name):
                waiting.append(method)
            if inspect.isfunction(beside) and inspect.unwrap(beside).__module__ == namespace.get("__name__"):
                waiting.append(beside)
    return not _WAYS_TO_WRITE.isdisjoint(seen)


def _names_in(function: object) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    codes = [] if code is None else [code]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return {name for code in codes for name in code.co_names}
