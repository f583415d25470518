"""Taps on a model's modules, and the model's own, gathered over batches."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.wire.joining import Joined
from gradserve_common.wire.torch_internals import pytree
from gradserve_common.wire.trees import Tree
from gradserve_layers import Taps
from gradserve_layers._rehearsal import is_rehearsal
from gradserve_worker.sandbox.taps.checkpoints import with_graphs_in_checkpoints
from gradserve_worker.sandbox.taps.choosing import matching
from gradserve_worker.sandbox.taps.outputs import Entry, Outputs, is_float, tracked
from gradserve_worker.sandbox.torch_internals import in_custom_forward, running_pass

Hook = Callable[[Tensor], Tensor | None]
HOW_TO_REPLACE = "Key `replace` by the names in a probe's `taps`, and shape each entry as it is shaped there."


class Probe:
    def __init__(self, model: nn.Module, patterns: list[str], replacements: dict[str, Tensor]) -> None:
        self._replacements = replacements
        self._modules = matching(model, patterns)
        held = {
            id(value): value for module in model.modules() for value in vars(module).values() if isinstance(value, Taps)
        }
        if not self._modules and not held:
            hint = "Name modules with `taps`, such as ['*'], or keep a gradserve_layers.Taps as a model's attribute."
            raise JobFailure("invalid_model", "There is nothing to probe: no `taps`, and no Taps in the model.", hint)
        self._taps = [Taps(), *held.values()]
        for taps in self._taps:
            vars(taps)["watch"] = partial(self._watch, taps.watch)
        for name, module in self._modules.items():
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(partial(self._watch_output, name))
        self._order: dict[str, int] = {}  # as the forward pass meets them
        self._calls: Counter[str] = Counter()
        self._entries: dict[str, list[Entry]] = defaultdict(list)  # of the calls that are under way
        self._in_functions: set[str] = set()  # the modules that ran in a custom Function's forward
        self._outputs = Outputs()
        self._restart()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around one run over the data."""
        self._restart()
        with with_graphs_in_checkpoints(), self._outputs:
            yield

    def _restart(self) -> None:
        self._joined = Joined("the tap")
        self._reached: set[str] = set()
        self._ran: dict[str, bool] = {}  # by module: whether ever with a graph
        self._calls.clear()
        self._outputs.forget()
        self._taps[0].clear()

    def attach(self, loss: Tensor) -> Tensor:
        self._calls.clear()
        self._outputs.end_step()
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
            sorted(self._joined.tensors().items(), key=lambda entry: self._order.get(entry[0], len(self._order)))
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
                f"No gradient can be read at {', '.join(hidden[:20])}: it runs with no graph, as under no_grad. "
                "Tap the module around it.",
            )
        idle = [name for name in self._modules if name not in self._ran]
        ran = {self._modules[name] for name in self._ran}
        if bypassed := [name for name in idle if not ran.isdisjoint(self._modules[name].modules())]:
            warn(
                "unreached",
                f"No gradient can be read at {', '.join(bypassed[:20])}: its parts run, but it is not called, as when "
                "a flow runs its `inverse`. Tap its parts.",
            )
        unreached = [name for name in gradients if name not in self._reached]
        return gradients, unreached + [name for name in idle if name not in bypassed]

    def _enter(self, name: str, _module: nn.Module, args: Tree, kwargs: Tree) -> None:
        if running_pass() < 0:
            self._entries[name].append(Entry((args, kwargs)))

    def _watch_output(self, name: str, module: nn.Module, _args: Tree, output: Tree) -> Tree:
        entry = self._entries[name].pop() if running_pass() < 0 else None
        if not torch.is_grad_enabled():
            self._ran.setdefault(name, False)
            if in_custom_forward() and entry is not None and not is_rehearsal():
                self._in_functions.add(name)
            return output
        leaves, structure = pytree.tree_flatten_with_path(output)
        if entry is None:  # a second run, as a checkpoint's, which must save the same tensors as the first
            if name in self._in_functions:
                raise _hidden_in_function(name)
            tensors = [tracked(leaf) if is_float(leaf) else leaf for _, leaf in leaves]
        else:
            self._ran[name] = True
            if not is_rehearsal():  # which goes under the latest call's name, and is left out unless the loss reads it
                self._calls[name] += 1
            number = self._calls[name]
            call = name if number <= 1 else f"{name}#{number}"
            tensors = [self._tap(call, path, leaf, module, entry) if is_float(leaf) else leaf for path, leaf in leaves]
        is_same = all(new is old for new, (_, old) in zip(tensors, leaves, strict=True))
        return output if is_same else pytree.tree_unflatten(tensors, structure)

    def _tap(self, call: str, path: Sequence[Any], output: Tensor, module: nn.Module, entry: Entry) -> Tensor:
        name = "/".join([call, *(pytree.keystr((step,)).strip("[]'.") for step in path)])
        if torch.func.debug_unwrap(output) is not output:
            message = f"No gradient can be read at {name}: the model calls it under vmap or torch.func."
            raise JobFailure("invalid_model", message, "Name the module around it in `taps` instead.", tap=name)
        return self._taps[0].watch(self._outputs.own(name, output, module, entry), name=name)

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


def _hidden_in_function(name: str) -> JobFailure:
    return JobFailure(
        "invalid_model",
        f"No gradient can be read at {name}: a custom autograd.Function runs it with no graph, and again in its "
        "backward.",
        f"Leave {name} out of `taps` and name the module around it, or use torch.utils.checkpoint.",
        tap=name,
    )


def _misfit(name: str, given: Tensor, expected: str) -> JobFailure:
    message = f"replace's {name!r} has shape {tuple(given.shape)}, but over all batches that tap has {expected}."
    return JobFailure("invalid_data", message, HOW_TO_REPLACE, key=name)
