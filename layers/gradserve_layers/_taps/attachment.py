"""What the watches do during a backward pass through an attached loss, and in the passes nested in it.

A nested pass is one of three things at a site. It is a part of the gradient if it accumulates, as a reentrant
checkpoint's does, or if a layer vouches for it. It is nothing if it is a rehearsal, or if it only ends there, provided
that the gradient itself follows. Anything else is refused.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradserve_layers._errors import InputError
from gradserve_layers._rehearsal import is_real_pass, is_rehearsal
from gradserve_layers._taps import refusals
from gradserve_layers._taps.graph import Graph, Node
from gradserve_layers._taps.watch import Site, Watch
from gradserve_layers._torch_internals import (
    after_running_pass,
    is_one_of_many,
    pass_accumulates,
    running_pass,
    version_of,
)

Gradients = tuple[Tensor | None, ...]


class _Pass:
    """What one backward pass through the attached loss has seen so far."""

    def __init__(self) -> None:
        self.number, self.thread = running_pass(), threading.get_ident()
        self.function: str | None = None  # the custom Function's node that is running
        self.seeds: dict[Site, Tensor] = {}  # the zeros that were sent to each anchored site
        self.diverted: dict[Site, Tensor] = {}  # what reached a view by way of an in-place change
        self.visited: set[Site] = set()
        self.waiting: dict[Site, Tensor] = {}  # from a nested pass, until that shows whether it ends at the site
        self.counted: set[str] = set()
        self.rehearsed: set[str] = set()
        self.owed: dict[str, Callable[[], InputError]] = {}  # the error, should no gradient follow


class Attachment:
    """Owned by the attached loss's node. The graph behind that node refers to it only weakly."""

    def __init__(self, watches: dict[str, Watch], unreached: list[str], grads: dict[str, Tensor]) -> None:
        self._watches, self._grads = watches, grads
        self._unreached, self._reported_unreached = list(unreached), unreached
        self._names: dict[Site, list[str]] = defaultdict(list)
        self._abandoned: dict[Site, str] = {}
        self._anchors: dict[Site, tuple[Node, Watch]] = {}
        self._running: Callable[[], _Pass | None] = lambda: None

    def attach(self, loss: Tensor, graph: Graph, all_sites: Mapping[Site, str]) -> Tensor:
        """`all_sites` has those of abandoned forward passes too."""
        anchors: dict[Site, Tensor] = {}
        for name, watch in self._watches.items():
            if (site := watch.site()) is None:
                continue
            self._names[site].append(name)
            is_needed = name in self._unreached or graph.reaches(site)
            if watch.anchor is not None and is_needed and not graph.may_give_sparse(site):  # zeros would make it dense
                anchors[site], self._anchors[site] = watch.anchor, (watch.anchor.grad_fn, watch)
        self._abandoned = {site: name for site, name in all_sites.items() if site not in self._names}
        for site in (*self._names, *self._abandoned):
            site.listeners.append(weakref.ref(self))
        # Only a dead branch adds to the graph.
        dead = {site: anchor for site, anchor in anchors.items() if not graph.reaches(site)}
        beyond = Graph(dead.values())
        for site in anchors:
            node, output = (beyond if site in dead else graph).marked[site]
            self._hook(node.register_prehook, "_drop_seed", site, output)
        # The latest first, so that a view of a view hands on to its parent.
        for name, watch in sorted(self._watches.items(), key=lambda pair: -pair[1].sequence_nr):
            if watch.region is not None:
                watch.region.listeners.append((weakref.WeakMethod(self._at_change_when_nested), name))
            if watch.region in graph.marked and name not in self._unreached:
                site = watch.site()
                site_runs = graph.reaches(site) or beyond.reaches(site)
                self._hook(graph.marked[watch.region][0].register_hook, "_at_change", name, site_runs)
        for node in graph.nodes | beyond.nodes:
            if isinstance(node, BackwardCFunction):
                self._note_when_running(node)
        attached: Tensor = _Attach.apply(self, loss, *anchors.values())  # type: ignore[no-untyped-call]
        return attached

    def begin(self) -> None:
        run = _Pass()
        # Only the engine holds it, so that it goes with the pass, even one that fails.
        after_running_pass(partial(self._finish, run))
        self._running = weakref.ref(run)
        self._grads.clear()
        self._grads.update((name, self._watches[name].zeros()) for name in self._unreached)
        self._reported_unreached[:] = self._unreached
        for name in self._watches.keys() - self._unreached:
            self._watches[name].reached_in = run.number
        for site, (anchor, watch) in self._anchors.items():
            anchor.gradient = run.seeds[site] = watch.zeros()

    def at_site(self, site: Site, grad: Tensor | None) -> Tensor | None:
        if (run := self._running()) is None:
            return grad
        if run.number != running_pass():
            run.waiting.pop(site, None)
            if grad is not None and self._is_nested(run):
                self._at_site_when_nested(run, site, grad)
            return grad
        if site not in self._names:
            return grad
        run.visited.add(site)
        if (diverted := run.diverted.pop(site, None)) is not None:
            grad = diverted if grad is None else grad + diverted
        return self._deliver(run, self._names[site], grad, is_gradient=grad is not run.seeds.get(site))

    def beyond_site(self, site: Site) -> None:
        run = self._running()
        if run is not None and run.number != running_pass() and (grad := run.waiting.pop(site, None)) is not None:
            # A leaf's node does nothing but accumulate.
            is_leaf = site in self._names and self._watches[self._names[site][0]].is_leaf
            if site in self._abandoned and pass_accumulates():
                raise refusals.revived_error(self._abandoned[site])
            self._passed_through(run, self._names.get(site, []), grad, accumulates=is_leaf or pass_accumulates())

    def _finish(self, run: _Pass) -> None:
        self._running = lambda: None
        for name, error in run.owed.items():
            if name in self._unreached or self._watches[name].site() in run.visited:
                raise error()
            self._grads.pop(name, None)  # `autograd.grad` had no need to come here, so any part is not the whole
        self._reported_unreached[:] = [tap for tap in self._unreached if self._watches[tap].reached_in != run.number]

    def _hook(self, register: Any, method: str, *arguments: object) -> None:
        handle = register(partial(_while_running, weakref.ref(self), method, *arguments))
        weakref.finalize(self, handle.remove)

    def _note_when_running(self, node: Node) -> None:
        self._hook(node.register_prehook, "_set_function", node.name())
        self._hook(node.register_hook, "_set_function", None)

    def _set_function(self, run: _Pass, name: str | None, *_: Gradients) -> None:
        if run.number == running_pass():
            run.function = name

    @staticmethod
    def _is_nested(run: _Pass) -> bool:
        """Of another pass: another thread's own may reach the same parameter meanwhile."""
        return run.function is not None or run.thread == threading.get_ident()

    def _at_site_when_nested(self, run: _Pass, site: Site, grad: Tensor) -> None:
        names = self._names.get(site, [])
        if is_rehearsal() or is_real_pass():
            self._passed_through(run, names, grad, accumulates=False)
            return
        run.waiting[site] = grad.clone()
        if run.function is not None:
            run.owed.update((name, partial(refusals.unknown_pass_error, name, run.function)) for name in names)

    def _at_change_when_nested(self, name: str, of_base: Tensor) -> None:
        run, region = self._running(), self._watches[name].region
        if run is not None and region is not None and run.number != running_pass() and self._is_nested(run):
            self._passed_through(run, [name], region.split(of_base)[1], pass_accumulates())

    def _passed_through(self, run: _Pass, names: list[str], grad: Tensor, accumulates: bool) -> None:
        for name in names:
            if is_rehearsal():
                run.rehearsed.add(name)
                run.owed[name] = partial(refusals.missed_pass_error, name)
            elif accumulates or is_real_pass():
                if self._watches[name].hook is not None:
                    raise refusals.hook_in_parts_error(name)
                self._watches[name].reached_in = run.number
                run.owed.pop(name, None)
                self._count(run, name, grad.clone())
            elif run.function is not None:
                raise refusals.unknown_pass_error(name, run.function)

    def _at_change(self, run: _Pass, name: str, site_runs: bool, behind: Gradients, _: Gradients) -> Gradients | None:
        watch = self._watches[name]
        site = watch.site()
        if behind[0] is None or watch.region is None or run.number != running_pass():
            return None
        whole, part = watch.region.split(behind[0])
        if site is None or not site_runs:
            part.copy_(self._deliver(run, [name], part.clone()))  # type: ignore[arg-type]
        elif site in run.visited:  # nodes run latest first, but each device has its own queue
            raise refusals.changed_view_error(name)
        elif site not in run.diverted:
            # The view was also used before the change. Its hook must see the sum, so this part goes by its node too.
            run.diverted[site] = part.clone()
            part.zero_()
        return whole, *behind[1:]

    def _drop_seed(self, run: _Pass, site: Site, output: int, grads: Gradients) -> Gradients | None:
        """Zeros that nobody replaced go no further: in a dead branch, 0 * inf would make NaN of a live gradient."""
        seed = run.seeds.pop(site, None) if run.number == running_pass() else None
        if seed is None or grads[output] is not seed or version_of(seed):
            return None
        return *grads[:output], None, *grads[output + 1 :]

    def _count(self, run: _Pass, name: str, part: Tensor) -> None:
        if name in run.counted:
            earlier = self._grads[name]
            part = part + earlier if earlier.is_sparse else earlier + part  # torch adds no dense tensor to a sparse one
        self._grads[name] = part
        run.counted.add(name)

    def _deliver(self, run: _Pass, names: list[str], grad: Tensor | None, is_gradient: bool = True) -> Tensor | None:
        for name in names:
            self._count(run, name, _as_it_arrived(self._watches[name], grad, run.number))
            if grad is not None and is_gradient:
                run.owed.pop(name, None)
        for name in names:
            watch = self._watches[name]
            if watch.hook is None or watch.hooked_in == run.number:
                continue
            watch.hooked_in = run.number
            given = watch.zeros() if grad is None else grad
            version = version_of(given)
            replacement = watch.hook(given)
            is_replaced = replacement is not None and replacement is not given
            if name in run.rehearsed and (is_replaced or version_of(given) != version):
                raise refusals.replaced_in_a_solve_error(name)
            if replacement is not None:
                if grad is None:
                    raise refusals.dropped_call_error(name)
                grad = _in_layout_of(grad, _checked(replacement, watch, name))
        return grad


def _while_running(reference: "weakref.ref[Attachment]", method: str, *arguments: object) -> object:
    if (attachment := reference()) is None or (run := attachment._running()) is None:
        return None
    return getattr(attachment, method)(run, *arguments)


def _as_it_arrived(watch: Watch, grad: Tensor | None, number: int) -> Tensor:
    """A copy, since a hook or a later accumulation may write to it. Another attached loss may have run the hook."""
    if watch.arrived[0] == number and (earlier := watch.arrived[1]()) is not None:
        return earlier
    copy = watch.zeros() if grad is None else grad.clone()
    watch.arrived = number, weakref.ref(copy)
    return copy


def _in_layout_of(grad: Tensor, replacement: Tensor) -> Tensor:
    if replacement.layout == grad.layout:
        return replacement
    return replacement.to_dense().to_sparse(grad.sparse_dim()) if grad.is_sparse else replacement.to_dense()


def _checked(replacement: object, watch: Watch, name: str) -> Tensor:
    if isinstance(replacement, Tensor) and replacement.shape == watch.shape:
        return replacement.to(watch.device, watch.dtype)
    got = f"shape {tuple(replacement.shape)}" if isinstance(replacement, Tensor) else f"a {type(replacement).__name__}"
    raise InputError(
        f"The hook of tap {name!r} returned {got}, and the watched tensor has shape {tuple(watch.shape)}.",
        "Return a tensor of the gradient's shape, or None to leave the gradient as it is.",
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
        if is_one_of_many(grad):
            raise refusals.transform_error("read a batch of gradients", "vmap, jacrev or is_grads_batched")
        ctx.attachment.begin()
        return None, grad, *[None] * (len(ctx.needs_input_grad) - 2)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *anchors: Tensor) -> Tensor:
        return tangent.clone()
