"""One call of `Taps.watch`, and the place in the graph that it names."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradserve_layers._rehearsal import is_rehearsal
from gradserve_layers._taps.graph import Graph, Node
from gradserve_layers._taps.region import Region
from gradserve_layers._torch_internals import base_of, hook_present_value, in_func_transform, nodes_recorded
from gradserve_layers._traced import is_mapped

Hook = Callable[[Tensor], Tensor | None]


class Listener(Protocol):
    def at_site(self, site: "Site", grad: Tensor | None) -> Tensor | None:
        """A gradient has come to the site. Returns what goes on."""

    def beyond_site(self, site: "Site") -> None:
        """The site's node is about to run, which it does not where `autograd.grad` ends."""


class Site:
    """A value in the graph, and torch's hook on it. Its node owns it; it does nothing until somebody listens."""

    def __init__(self) -> None:
        self.listeners: list[weakref.ref[Listener]] = []
        self._thread = threading.get_ident()
        self.saw_another_thread_record = False  # as `create_graph=True` does on a GPU

    @staticmethod
    def of(tensor: Tensor) -> "Site":
        edge = get_gradient_edge(tensor)
        node: Node = edge.node
        for mark, output in node.metadata.items():
            if isinstance(mark, Site) and output == edge.output_nr:
                return mark
        site = Site()
        node.metadata[site] = edge.output_nr
        node.register_prehook(site._before_node)
        if tensor.is_leaf:  # its hooks outlive its node
            weakref.finalize(site, tensor.register_hook(_Forwarder(site)).remove)
        else:
            hook_present_value(tensor, site)
        return site

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        self.saw_another_thread_record |= torch.is_grad_enabled() and threading.get_ident() != self._thread
        self.listeners = [listener for listener in self.listeners if listener() is not None]
        for reference in self.listeners:
            if (listener := reference()) is not None:
                grad = listener.at_site(self, grad)
        return grad

    def _before_node(self, _: object) -> None:
        for reference in self.listeners:
            if (listener := reference()) is not None:
                listener.beyond_site(self)


class _Forwarder:
    __torch_unserializable__ = True  # saving a watched parameter is no cause for a warning

    def __init__(self, site: Site) -> None:
        self._site = weakref.ref(site)

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        site = self._site()
        return None if site is None else site(grad)


class _Anchor(torch.autograd.Function):
    """An empty tensor that depends on a value as it is now. Through it a backward pass reaches that value."""

    twice_differentiable = True  # it gives a constant

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.gradient = None

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Tensor | None:
        gradient: Tensor | None = ctx.gradient
        ctx.gradient = None
        return gradient

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.new_empty(0)


class Watch:
    def __init__(self, tensor: Tensor, hook: Hook | None) -> None:
        self.hook = hook
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.has_gradient, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.anchor: Tensor | None = None
        self.region: Region | None = None
        self.site: Callable[[], Site | None] = lambda: None
        self.is_rehearsed = is_rehearsal()
        self.is_transformed, self.is_mapped = in_func_transform(), is_mapped(tensor)
        # Several attached losses may share a backward pass. These hold the last pass that did each.
        self.reached_in: int | None = None
        self.hooked_in: int | None = None
        self.arrived: tuple[int | None, Callable[[], Tensor | None]] = None, lambda: None
        if tensor.requires_grad and not self.is_mapped:
            # A leaf's node lives only while it is held, and holds no graph.
            self._leaf = get_gradient_edge(tensor) if tensor.is_leaf else None
            self.site = weakref.ref(Site.of(tensor))
            if hook is not None:
                self.anchor = _Anchor.apply(tensor)  # type: ignore[no-untyped-call]
            if (base := base_of(tensor)) is not None and not tensor.is_leaf:
                self.region = Region(tensor, base)
        self.sequence_nr: int = nodes_recorded()

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def is_reached(self, graph: Graph) -> bool:
        return graph.reaches(self.site()) or (self.region is not None and self.region.is_read_after_change(graph))

    def saw_another_thread_record(self) -> bool:
        return (site := self.site()) is not None and site.saw_another_thread_record

    def find_changes(self) -> None:
        if self.region is not None:
            self.region.find_changes()

    def may_be_in_a_graph(self) -> bool:
        return self.site() is not None or (self.region is not None and self.region.change_is_alive())
