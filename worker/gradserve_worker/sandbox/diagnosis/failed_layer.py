"""Which layer an exception came from, and what that layer was given.

Both are read off the traceback's frames, which still hold their arguments. So a job that succeeds pays nothing.
"""

import inspect
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from gradserve_common.protocol.text import listed
from gradserve_common.wire.calls.call import ModelCall
from gradserve_curvature.hosting import dtype_name
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.faults.sendable import printable

OUR_WRAPPERS = ("gradserve_common.", "gradserve_worker.", "gradserve_curvature.")
MAX_TITLE_CHARACTERS, MAX_GIVEN_CHARACTERS, MAX_NESTING = 200, 500, 2


@dataclass(frozen=True)
class FailedLayer:
    module: nn.Module
    name: str | None  # in named_modules(). None for a module that the model does not hold, such as a loss
    caller: str | None  # the name of the innermost layer that was running
    arguments: dict[str, Any]  # by their names in `forward`
    in_users_code: bool  # some line of the user's was running inside it

    @property
    def kind(self) -> str:
        scripted = isinstance(self.module, ScriptModule)
        return str(self.module.original_name) if scripted else type(self.module).__name__

    @property
    def subject(self) -> str:
        """To start a sentence with."""
        return f"Layer {self.name}" if self.name else f"The {self.kind}"

    def sentence(self) -> str:
        title = printable(f"{self.kind}({self.module.extra_repr()})".removesuffix("()"), MAX_TITLE_CHARACTERS)
        if self.name is not None:
            where = f"layer {self.name}, {title}" if self.name else f"the model itself, {title}"
        else:
            where = f"{title}, called by layer {self.caller}" if self.caller else f"{title}, no layer of the model"
        return f"That was in {where}, which was given {self._given()}."

    def details(self) -> dict[str, Any]:
        tensors = {
            name: {"shape": list(value.shape), "dtype": dtype_name(value.dtype)}
            for name, value in self.arguments.items()
            if isinstance(value, Tensor) and not value.is_nested
        }
        return {"layer": self.name, "layer_type": self.kind, "inputs": tensors}

    def _given(self) -> str:
        # Libraries pass many options along, and those would hide the tensors.
        shown = {name: value for name, value in self.arguments.items() if _holds_a_tensor(value)} or self.arguments
        if len(shown) == 1 and next(iter(shown)) == next(iter(self.arguments)):
            return printable(described(*shown.values()), MAX_GIVEN_CHARACTERS)
        parts = (f"{described(value)} as {name}" for name, value in shown.items())
        return printable(listed(parts) or "nothing", MAX_GIVEN_CHARACTERS)


def failed_layer(
    causes_last: Sequence[BaseException], model: nn.Module, code: Mapping[str, Code]
) -> FailedLayer | None:
    """None if no module was running, or only the model's own code, of which the error's line says more."""
    frames = [frame for error in causes_last for frame, _ in traceback.walk_tb(error.__traceback__)]
    root = model.model if isinstance(model, ModelCall) else model
    names = {id(module): name for name, module in root.named_modules()}
    found: FailedLayer | None = None
    last_of_users = max((at for at, frame in enumerate(frames) if frame.f_code.co_filename in code), default=-1)
    for at, frame in enumerate(frames):
        if (call := _call_in(frame, None if found is None else found.module)) is not None:
            module, arguments = call
            name = names.get(id(module))
            caller = name if name is not None or found is None else found.caller
            found = FailedLayer(module, name, caller, arguments, in_users_code=last_of_users >= at)
    return None if found is None or (found.in_users_code and not found.name) else found


def _call_in(frame: FrameType, running: nn.Module | None) -> tuple[nn.Module, dict[str, Any]] | None:
    """`forward` may have assigned to its arguments, so its frame is read only if it was called directly."""
    is_call = frame.f_code is nn.Module.__call__.__code__
    if not is_call and frame.f_code.co_name != "forward":
        return None
    names, more, keywords, values = inspect.getargvalues(frame)
    module = values.get(names[0]) if names else None
    if not isinstance(module, nn.Module) or type(module).__module__.startswith(OUR_WRAPPERS):
        return None
    if is_call:
        return module, _by_name(module, values[more or ""], values[keywords or ""])
    return None if module is running else (module, {name: values.get(name) for name in names[1:]})


def _by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):  # written in C
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return {names[at] if at < len(names) else f"argument {at}": value for at, value in enumerate(args)} | kwargs


def _holds_a_tensor(value: object, depth: int = 0) -> bool:
    if isinstance(value, tuple | list) and depth < MAX_NESTING:
        return any(_holds_a_tensor(item, depth + 1) for item in value)
    return isinstance(value, Tensor)


def described(value: object, depth: int = 0) -> str:
    if isinstance(value, Tensor):
        dtype = dtype_name(value.dtype)
        shape = "nested tensor" if value.is_nested else f"tensor of shape {tuple(value.shape)}"
        return f"{'an' if dtype.startswith('i') else 'a'} {dtype} {shape}"
    if isinstance(value, tuple | list) and depth < MAX_NESTING:
        return f"a {type(value).__name__} of ({listed((described(item, depth + 1) for item in value), most=4)})"
    return "None" if value is None else f"a value of type {type(value).__name__}"
