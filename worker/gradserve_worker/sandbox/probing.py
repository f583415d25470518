"""Taps on a model's modules, and the model's own, gathered over batches."""

from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.wire.torch_internals import pytree
from gradserve_common.wire.trees import Tree
from gradserve_layers import Taps
from gradserve_worker.sandbox.joining import Joined
from gradserve_worker.sandbox.torch_internals import running_pass

Hook = Callable[[Tensor], Tensor | None]
HOW_TO_REPLACE = "Key `replace` by the names in a probe's `taps`, and shape each entry as it is shaped there."


class Probe:
    def __init__(self, model: nn.Module, patterns: list[str], replacements: dict[str, Tensor]) -> None:
        self._replacements = replacements
        self._modules = _matching(model, patterns)
        held = {id(it): it for module in model.modules() for it in vars(module).values() if isinstance(it, Taps)}
        if not self._modules and not held:
            hint = "Name modules with `taps`, such as ['*'], or keep a gradserve_layers.Taps as a model's attribute."
            raise JobFailure("invalid_model", "There is nothing to probe: no `taps`, and no Taps in the model.", hint)
        self._taps = [Taps(), *held.values()]
        for taps in self._taps:
            vars(taps)["watch"] = partial(self._watch, taps.watch)
        for name, module in self._modules.items():
            module.register_forward_hook(partial(self._watch_output, name))
        self._order: dict[str, int] = {}  # as the forward pass meets them
        self._calls: Counter[str] = Counter()
        self.restart()

    def restart(self) -> None:
        self._joined = Joined("the tap")
        self._reached: set[str] = set()
        self._ran: dict[str, bool] = {}  # by module: whether ever with a graph
        self._calls.clear()

    def attach(self, loss: Tensor) -> Tensor:
        self._calls.clear()
        for taps in self._taps:
            loss = taps.attach(loss)
        return loss

    def collect(self) -> None:
        """After a batch's backward pass."""
        names = Counter(name for taps in self._taps for name in taps.grads)
        if twice := [name for name, count in names.items() if count > 1]:
            raise JobFailure("invalid_model", f"Two taps are named {twice[0]!r}.", "Give each a name of its own.")
        for taps in self._taps:
            self._joined.add(taps.grads)
            self._reached |= taps.grads.keys() - set(taps.unreached)

    def results(self) -> tuple[dict[str, Tensor], list[str]]:
        """The gradients, and the names of those that the loss never reached, or whose modules never ran."""
        gradients = dict(
            sorted(self._joined.tensors().items(), key=lambda it: self._order.get(it[0], len(self._order)))
        )
        for name, given in self._replacements.items():
            if name not in gradients:
                message = f"replace has {name!r}, but the taps are {', '.join(list(gradients)[:20]) or 'none'}."
                raise JobFailure("invalid_data", message, HOW_TO_REPLACE, key=name)
            if given.shape != gradients[name].shape:
                raise _misfit(name, given, str(tuple(gradients[name].shape)))
        if hidden := [name for name, had_graph in self._ran.items() if not had_graph]:
            warn(
                "unreached",
                f"No gradient can be read at {', '.join(hidden[:20])}: it runs with no graph, as under no_grad or "
                "in a reentrant checkpoint. Tap the module around it.",
            )
        idle = [name for name in self._modules if name not in self._ran]
        return gradients, [name for name in gradients if name not in self._reached] + idle

    def _watch_output(self, name: str, _module: nn.Module, _args: Tree, output: Tree) -> Tree:
        if not torch.is_grad_enabled():
            self._ran.setdefault(name, False)
            return output
        if any(_is_float(leaf) and not leaf.requires_grad for _, leaf in pytree.tree_leaves_with_path(output)):
            output = pytree.tree_map_only(Tensor, _tracked, output)
        if running_pass() < 0:  # and not a checkpoint's second run, inside the backward pass
            self._ran[name] = True
            self._calls[name] += 1
            call = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
            for path, leaf in pytree.tree_leaves_with_path(output):
                if _is_float(leaf):
                    self._taps[0].watch(
                        leaf, name="/".join([call, *(pytree.keystr((step,)).strip("[]'.") for step in path)])
                    )
        return output

    def _watch(
        self, watch: Callable[..., Tensor], tensor: Tensor, hook: Hook | None = None, name: Any = None
    ) -> Tensor:
        self._order.setdefault(name, len(self._order))
        return watch(tensor, partial(self._replace, name) if name in self._replacements else hook, name)

    def _replace(self, name: str, arrived: Tensor) -> Tensor:
        """This batch's rows of the replacement."""
        given, start = self._replacements[name], self._joined.rows(name)
        count = len(arrived) if arrived.ndim else 1
        rows = given[start : start + count] if given.ndim else given
        if rows.shape != arrived.shape and (arrived.ndim or rows.shape != (1,)):
            raise _misfit(name, given, f"(at least {', '.join(map(str, [start + count, *arrived.shape[1:]]))})")
        return rows.reshape(arrived.shape).to(arrived)


def _matching(model: nn.Module, patterns: list[str]) -> dict[str, nn.Module]:
    """Not the model itself, which has no name, nor containers, which are never called."""
    modules = {name: it for name, it in model.named_modules() if name and type(it).forward is not nn.Module.forward}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in modules):
            message = (
                f"The pattern {pattern!r} in taps matches no module. The model has {', '.join(list(modules)[:20])}."
            )
            hint = "A pattern matches a whole name from named_modules(): write 'blocks.*' for all inside blocks."
            raise JobFailure("invalid_model", message, hint, pattern=pattern)
    return {name: it for name, it in modules.items() if any(fnmatchcase(name, pattern) for pattern in patterns)}


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _tracked(tensor: Tensor) -> Tensor:
    """What a frozen layer gives has no gradient until it is asked for. The copy may be changed in place."""
    return tensor.detach().requires_grad_().clone() if _is_float(tensor) and not tensor.requires_grad else tensor


def _misfit(name: str, given: Tensor, expected: str) -> JobFailure:
    message = f"replace's {name!r} has shape {tuple(given.shape)}, but over all batches that tap has {expected}."
    return JobFailure("invalid_data", message, HOW_TO_REPLACE, key=name)
