"""Reading autograd's graph, and telling which layer made each node."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradserve_layers import Reversible
from gradserve_worker.sandbox.checking.findings import Layer, Site
from gradserve_worker.sandbox.diagnosis.retracing import made_by
from gradserve_worker.sandbox.torch_internals import base_of, nodes_recorded, number_of


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn or node_of(in_graph(tensor)) for tensor in tensors]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def node_of(tensor: Tensor) -> Any:
    with torch.inference_mode(False), torch.enable_grad():
        return get_gradient_edge(tensor).node if tensor.requires_grad else None


def in_graph(tensor: Tensor) -> Tensor:
    """A view that was taken with gradients off claims to require one, but only its base does."""
    base = base_of(tensor)
    return base if tensor.grad_fn is None and base is not None and base.requires_grad else tensor


def operation_of(node: Any) -> str:
    return str(node.name()).rpartition("::")[2].partition("Backward")[0]


class Layers:
    """Follows the calls of a model's layers. `on_border` is told what enters and leaves each, before it does."""

    def __init__(self, model: nn.Module, on_border: Callable[[Any], None] = lambda _: None) -> None:
        self._model, self._on_border = model, on_border
        self.running: list[tuple[nn.Module, Layer]] = []
        self._history: list[tuple[int, Layer | None]] = [(0, None)]

    @property
    def current(self) -> Layer | None:
        return self.running[-1][1] if self.running else None

    def at(self, count: int) -> Layer | None:
        """The layer that was running when autograd had made so many nodes."""
        return self._history[max(bisect_right(self._history, count, key=lambda entry: entry[0]) - 1, 0)][1]

    def site_of(self, node: Any) -> Site:
        """It has a line only if the node was made in anomaly mode."""
        return Site(made_by(node), self.at(number_of(forward_node(node))))

    @contextmanager
    def following(self) -> Iterator[None]:
        names = {module: Layer(name, type(module).__name__) for name, module in self._model.named_modules()}

        def enter(module: nn.Module, args: Any) -> None:
            self._on_border(args)
            self.running.append((module, names[module]))
            self._history.append((nodes_recorded(), self.current))

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            self._on_border(output)
            del self.running[-1:]
            self._history.append((nodes_recorded(), self.current))

        # A hook on one of its blocks would change how a Reversible runs it.
        blocks = {block for layer in names if isinstance(layer, Reversible) for block in layer}
        with ExitStack() as hooks:
            for module in names:
                if module not in blocks and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield


def forward_node(node: Any) -> Any:
    """The node of the forward pass that this one is a derivative of, or is."""
    while (parent := node.metadata.get("parent_")) is not None:
        node = parent
    return node
