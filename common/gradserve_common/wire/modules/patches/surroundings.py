"""What is in force around a call, and changes what a model computes: hooks on every module, and torch's modes."""

from collections.abc import Iterator

from torch import nn

from gradserve_common.wire.modules import rebuild
from gradserve_common.wire.modules.patches.authors import is_users, package_of
from gradserve_common.wire.modules.steps import ARRIVAL, Call
from gradserve_common.wire.torch_internals import active_modes, saved_tensor_hooks
from gradserve_common.wire.trees import Unsendable

_HOOK_TABLES = [f"_global_{kind}_hooks" for kind in ("forward_pre", "forward", "backward_pre", "backward")]
_HOOK_OPTIONS = "is_full_backward_hook", "forward_hooks_with_kwargs", "forward_hooks_always_called"
_ENTER_IT = "Enter it in the model's forward or in the objective, or make the call outside it."


def refuse_modes() -> None:
    """Those of torch and our own count, trace or place tensors, and leave the values as they are."""
    for mode in active_modes():
        if not package_of(mode).startswith(("torch", "gradserve")) or is_users(mode):
            raise Unsendable(f"The mode {type(mode).__name__} is on around this call, and does not travel. {_ENTER_IT}")
    if any(map(is_users, saved_tensor_hooks() or ())):
        raise Unsendable(f"A saved_tensors_hooks block is open around this call, and does not travel. {_ENTER_IT}")


def global_hook_steps() -> Iterator[Call]:
    """Those of `register_module_forward_hook` and its kin, with the tables that say how to call them."""
    home = nn.modules.module
    for table in _HOOK_TABLES:
        hooks = getattr(home, table)
        if hooks and (own := {key: hook for key, hook in hooks.items() if is_users(hook)}):
            yield Call(rebuild.patch, ARRIVAL, home, table, type(hooks)(own))
            for name in _HOOK_OPTIONS:
                yield Call(rebuild.patch, ARRIVAL, home, f"_global_{name}", getattr(home, f"_global_{name}"))
