"""A watched view, for the case that its memory is changed in place.

Autograd records such a change on the view's base, and derives every view anew from the changed base. The gradient
then passes by the node that was watched, and has to be read from the node that made the change.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from gradserve_layers._taps.graph import Graph, Node
from gradserve_layers._torch_internals import incoming_gradients, version_of

_SLICES = ("AsStridedBackward0", "SelectBackward0", "SliceBackward0")


class _Token:
    """Lives as long as the node that holds it, to which there can be no weak reference."""


class Region:
    """Where a view lies in its base. It marks the node that first changes the base."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._base: Callable[[], Tensor | None] = lambda: base
        self._version = version_of(base)
        self._layout = base.shape, base.stride()
        self._window = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
        self._plain = view.dtype == base.dtype and view.is_conj() == base.is_conj()
        self._device = base.device
        self._before, self._after = object(), object()
        self._change: Callable[[], object] = lambda: None
        # Each is given the gradient of the base as it was before the change, in any pass.
        self.listeners: list[tuple[weakref.WeakMethod[Callable[[str, Tensor], None]], str]] = []
        self.lost = False  # whether it was changed in a way that cannot be followed
        node: Node = base.grad_fn
        if node is not None:
            node.metadata[self._before] = base.output_nr

    def find_changes(self) -> None:
        """Mark the changes made so far, and stop keeping the base alive."""
        if (base := self._base()) is None:
            return
        self._base = weakref.ref(base)
        if version_of(base) == self._version:
            return
        self._version = version_of(base)
        changes = []
        node: Node = base.grad_fn
        while node is not None and self._before not in node.metadata:
            changes.append(node)
            node = node.next_functions[0][0] if node.next_functions else None
        if node is None or not changes or not self._plain or self._overlaps_itself():
            self.lost = True
            return
        for change in changes:
            change.metadata[self._after] = 0
        if self not in changes[-1].metadata:
            changes[-1].register_hook(self._tell_listeners)
        changes[-1].metadata[self] = 0
        self._change = weakref.ref(changes[-1].metadata.setdefault(_Token, _Token()))

    def change_is_alive(self) -> bool:
        return self._change() is not None

    def is_read_after_change(self, graph: Graph) -> bool:
        """Whether the loss reads these elements, rather than only their neighbours."""
        edges = [graph.marked[self]] if self in graph.marked else []
        while edges:
            for reader in graph.readers.get(edges.pop(), ()):
                if reader is not None and self._after in reader.metadata:
                    edges.append((reader, 0))
                elif reader is None or reader.name() not in _SLICES or self._meets(reader):
                    return True
        return False

    def split(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of the base's gradient, and the view's part of that copy."""
        whole = grad.new_empty_strided(*self._layout).copy_(grad)
        return whole, whole.as_strided(*self._window)

    def _tell_listeners(self, behind: tuple[Tensor | None, ...], _: object) -> None:
        for reference, name in self.listeners:
            if behind[0] is not None and (listener := reference()) is not None:
                listener(name, behind[0])

    def _meets(self, slicing: Node) -> bool:
        output = incoming_gradients(slicing)[0]
        with torch.no_grad():
            read = slicing(torch.ones(output.shape, dtype=output.dtype, device=self._device))
        return bool(self.split(read)[1].any())

    def _overlaps_itself(self) -> bool:
        extent = 0
        for step, size in sorted(zip(self._window[1], self._window[0], strict=True)):
            if size > 1 and step <= extent:
                return True
            extent += step * (size - 1)
        return False
