"""What the watches do during a backward pass through an attached loss. In any other pass they do nothing."""

import weakref
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradserve_layers._errors import InputError
from gradserve_layers._taps.graph import Graph, Node
from gradserve_layers._taps.watch import Site, Watch
from gradserve_layers._torch_internals import running_pass, version_of

Gradients = tuple[Tensor | None, ...]


class Attachment:
    """Owned by the attached loss's node. The graph behind that node refers to it only weakly."""

    def __init__(self, watches: dict[str, Watch], unreached: list[str], grads: dict[str, Tensor]) -> None:
        self._watches, self._unreached, self._grads = watches, unreached, grads
        self._pass: int | None = None
        self._names: dict[Site, list[str]] = defaultdict(list)
        self._anchors: dict[Site, tuple[Node, Watch]] = {}
        self._seeds: dict[Site, Tensor] = {}  # the zeros that were sent to each anchored site
        self._diverted: dict[Site, Tensor] = {}  # what reached a view by way of an in-place change
        self._visited: set[Site] = set()

    def attach(self, loss: Tensor, graph: Graph) -> Tensor:
        anchors: dict[Site, Tensor] = {}
        for name, watch in self._watches.items():
            if (site := watch.site()) is not None:
                self._names[site].append(name)
                if watch.anchor is not None and (name in self._unreached or graph.reaches(site)):
                    anchors[site], self._anchors[site] = watch.anchor, (watch.anchor.grad_fn, watch)
        for site in self._names:
            site.listeners.append(weakref.WeakMethod(self._at_site))
        # Only a dead branch adds to the graph.
        dead = {site: anchor for site, anchor in anchors.items() if not graph.reaches(site)}
        beyond = Graph(dead.values())
        for site in anchors:
            node, output = (beyond if site in dead else graph).marked[site]
            self._hook(node.register_prehook, "_drop_seed", site, output)
        # The latest first, so that a view of a view hands on to its parent.
        for name, watch in sorted(self._watches.items(), key=lambda it: -it[1].sequence_nr):
            if watch.region in graph.marked and name not in self._unreached:
                site = watch.site()
                site_runs = graph.reaches(site) or beyond.reaches(site)
                self._hook(graph.marked[watch.region][0].register_hook, "_at_change", name, site_runs)
        attached: Tensor = _Attach.apply(self, loss, *anchors.values())  # type: ignore[no-untyped-call]
        return attached

    def begin(self) -> None:
        self._pass = running_pass()
        self._diverted.clear()
        self._visited.clear()
        self._grads.clear()
        self._grads.update((name, self._watches[name].zeros()) for name in self._unreached)
        for site, (anchor, watch) in self._anchors.items():
            anchor.gradient = self._seeds[site] = watch.zeros()

    def _hook(self, register: Any, method: str, *arguments: object) -> None:
        handle = register(partial(_while_running, weakref.ref(self), method, *arguments))
        weakref.finalize(self, handle.remove)

    def _at_site(self, site: Site, grad: Tensor | None) -> Tensor | None:
        if self._pass != running_pass():
            return grad
        self._visited.add(site)
        if (diverted := self._diverted.pop(site, None)) is not None:
            grad = diverted if grad is None else grad + diverted
        return self._deliver(self._names[site], grad)

    def _at_change(self, name: str, site_runs: bool, behind: Gradients, _: Gradients) -> Gradients | None:
        watch = self._watches[name]
        site = watch.site()
        if behind[0] is None or watch.region is None:
            return None
        whole, part = watch.region.split(behind[0])
        if site is None or not site_runs:
            part.copy_(self._deliver([name], part.clone()))  # type: ignore[arg-type]
        elif site in self._visited:  # nodes run latest first, but each device has its own queue
            raise changed_view_error(name)
        elif site not in self._diverted:
            # The view was also used before the change. Its hook must see the sum, so this part goes by its node too.
            self._diverted[site] = part.clone()
            part.zero_()
        return whole, *behind[1:]

    def _drop_seed(self, site: Site, output: int, grads: Gradients) -> Gradients | None:
        """Zeros that nobody replaced go no further: in a dead branch, 0 * inf would make NaN of a live gradient."""
        seed = self._seeds.pop(site, None)
        if seed is None or grads[output] is not seed or version_of(seed):
            return None
        return *grads[:output], None, *grads[output + 1 :]

    def _deliver(self, names: list[str], grad: Tensor | None) -> Tensor | None:
        for name in names:
            # A copy, since a hook or a later accumulation may write to what arrived.
            self._grads[name] = self._watches[name].zeros() if grad is None else grad.clone()
        for name in names:
            watch = self._watches[name]
            if watch.hook is None or watch.hooked_in == self._pass:
                continue
            watch.hooked_in = self._pass
            replacement = watch.hook(watch.zeros() if grad is None else grad)
            if replacement is not None:
                if grad is None:
                    raise dropped_call_error(name)
                grad = _checked(replacement, watch, name)
        return grad


def _while_running(reference: "weakref.ref[Attachment]", method: str, *arguments: object) -> object:
    attachment = reference()
    if attachment is None or attachment._pass != running_pass():
        return None
    return getattr(attachment, method)(*arguments)


def _checked(replacement: object, watch: Watch, name: str) -> Tensor:
    if isinstance(replacement, Tensor) and replacement.shape == watch.shape:
        return replacement.to(watch.device, watch.dtype)
    got = f"shape {tuple(replacement.shape)}" if isinstance(replacement, Tensor) else f"a {type(replacement).__name__}"
    raise InputError(
        f"The hook of tap {name!r} returned {got}, and the watched tensor has shape {tuple(watch.shape)}.",
        "Return a tensor of the gradient's shape, or None to leave the gradient as it is.",
        tap=name,
    )


def changed_view_error(name: str) -> InputError:
    return InputError(
        f"Tap {name!r} watches a view whose memory was then changed in place, in a way that hides its gradient.",
        "Make the change out of place, or watch a clone of the view and go on with that clone.",
        tap=name,
    )


def dropped_call_error(name: str) -> InputError:
    return InputError(
        f"Tap {name!r} has a hook and gets no gradient, but was watched too many calls ago to be given one.",
        "Give each watch a name of its own, or call clear() after forward passes that are no part of the step.",
        tap=name,
    )


class _Attach(torch.autograd.Function):
    """The loss again, made to depend on the anchors."""

    twice_differentiable = True  # the identity

    @staticmethod
    def forward(attachment: Attachment, loss: Tensor, *anchors: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.attachment = inputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        ctx.attachment.begin()
        return None, grad, *[None] * (len(ctx.needs_input_grad) - 2)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *anchors: Tensor) -> Tensor:
        return tangent.clone()
