"""Forward mode and `torch.func`: the dispatcher calls an operator's formula where autograd would record the operator.

That is below every transform and TorchScript, and belongs to the whole process for as long as it lasts.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradserve_curvature._exact.fault import IN_FORWARD_MODE, Fault, Formula, Refusal, parameters_of
from gradserve_curvature._exact.shared import Shared
from gradserve_curvature._exact.table import FAULTS
from gradserve_curvature._torch_internals import below_autograd, in_forward_mode, schema_of, unregister

_KEYS = {"cuda": "AutogradCUDA", "mps": "AutogradMPS", "xpu": "AutogradXPU"}


def autograd_keys() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["AutogradCPU", *([] if accelerator is None else [_KEYS.get(accelerator.type, "AutogradPrivateUse1")])]


@contextmanager
def library_of_overrides() -> Iterator[torch.library.Library]:
    library = torch.library.Library("aten", "IMPL")
    try:
        yield library
    finally:
        unregister(library)


_registration = ExitStack()  # it takes a millisecond, so it is kept between levels, and calls then pass through
_is_registered = _is_on = False


@contextmanager
def _overridden() -> Iterator[None]:
    global _is_registered, _is_on
    if not _is_registered:
        library = _registration.enter_context(library_of_overrides())
        for key in autograd_keys():
            for operator in _operators():
                kernel = partial(operator.call, torch.library.get_kernel(operator.overload, key))
                library.impl(operator.overload, kernel, key, with_keyset=True)
    _is_registered = _is_on = True
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        _is_on = False


formulas_in_place = Shared(_overridden)


def take_formulas_out() -> None:
    """The dispatcher is then as it was."""
    global _is_registered
    _is_registered = False
    _registration.close()


class _Operator(threading.local):
    def __init__(self, name: str, faults: list[Fault], in_place_of: "_Operator | None" = None) -> None:
        packet, _, overload = name.partition(".")
        self.overload = getattr(getattr(torch.ops.aten, packet), overload or "default")
        self._faults, self._in_place_of = faults, in_place_of
        self._is_in_formula = False  # which may call the operator where it is right

    def call(self, torchs: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_on or self._is_in_formula:
            return torchs.call_boxed(keys, *args, **kwargs)
        has_tangent = in_forward_mode() and any(map(_has_tangent, args))
        has_graph = torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        faults = [fault for fault in self._faults if has_tangent or (has_graph and fault.wrong_from != IN_FORWARD_MODE)]
        if faults and all(map(_is_dense, args)):
            if self._in_place_of is not None:
                return args[0].copy_(self._in_place_of.overload(args[0].clone(), *args[1:], **kwargs))
            if (results := self._by_formula(faults, args, kwargs)) is not None:
                return results
        return torchs.call_boxed(keys, *args, **kwargs)

    def _by_formula(self, faults: list[Fault], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None if torch is right for these arguments."""
        schema = schema_of(self.overload)
        named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        with below_autograd():  # it checks the arguments, moves running statistics, and gives the other results
            returned = self.overload(*args, **kwargs)
        results = [result.detach() for result in (returned if isinstance(returned, tuple) else [returned])]
        named |= {field.name or f"result{at}": results[at] for at, field in enumerate(schema.returns)}
        named["result"] = results[0]
        fault = next((fault for fault in faults if _applies(fault, named)), None)
        if isinstance(fault, Refusal):
            raise fault.error()
        if not isinstance(fault, Formula) or not args[0].numel():
            return None
        self._is_in_formula = True
        try:
            exact = fault(named | {"output_shape": results[0].shape})
        finally:
            self._is_in_formula = False
        results[: len(exact)] = [value.to(result.dtype) for value, result in zip(exact, results, strict=False)]
        return tuple(results) if len(results) > 1 else results[0]


@cache
def _operators() -> list[_Operator]:
    faults_of: dict[str, list[Fault]] = {}
    for fault in FAULTS:
        for name in fault.operators if fault.overrides else ():
            faults_of.setdefault(name, []).append(fault)
    operators = [_Operator(name, faults) for name, faults in faults_of.items()]
    for name, operator in zip(faults_of, list(operators), strict=True):
        packet, dot, overload = name.partition(".")
        if hasattr(torch.ops.aten, f"{packet}_"):
            operators.append(_Operator(f"{packet}_{dot}{overload}", faults_of[name], in_place_of=operator))
    return operators


def _applies(fault: Fault, named: dict[str, Any]) -> bool:
    if fault.only_if is None:
        return True
    try:
        return fault.only_if(**{name: named[name] for name in parameters_of(fault.only_if) if name in named})
    except RuntimeError:  # vmap lets no one look at the values
        return isinstance(fault, Formula)


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def _is_dense(argument: object) -> bool:
    return not isinstance(argument, Tensor) or (argument.layout is torch.strided and not argument.is_nested)
