"""Gradients of values inside a model, whether or not the loss reaches them."""

import math
from collections.abc import Iterator
from itertools import chain, count, zip_longest
from typing import NoReturn

import torch
from torch import Tensor

from gradserve_layers._errors import InputError
from gradserve_layers._taps.attachment import Attachment
from gradserve_layers._taps.graph import Graph
from gradserve_layers._taps.refusals import changed_view_error, dropped_call_error, transform_error
from gradserve_layers._taps.watch import Hook, Watch
from gradserve_layers._torch_internals import in_func_transform, running_pass
from gradserve_layers._traced import is_mapped, running_tracer

# A model may run for ever with nobody attaching a loss, so what is kept under one name has bounds.
ANCHORED_CALLS = 8
REMEMBERED_CALLS = 1024


class Taps:
    """Watches tensors during a step, and gives their gradients in `grads`.

    A step ends with `attach`; the next `watch` begins another. `unreached` names the watched tensors that the loss
    does not depend on, and `untracked` those that require no gradient.

    Examples:
        >>> x, taps = torch.ones(2, requires_grad=True), Taps()
        >>> hidden = taps.watch(3 * x, name="hidden")
        >>> taps.attach(hidden.square().sum()).backward()
        >>> taps.grads["hidden"]
        tensor([6., 6.])
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget the step so far."""
        self.grads: dict[str, Tensor] = _Grads()
        self.unreached: list[str] = []
        self.untracked: list[str] = []
        self._watches: dict[str, list[Watch]] = {}
        self._attached = False

    def __reduce__(self) -> tuple[type["Taps"], tuple[()]]:
        return type(self), ()

    def watch(self, tensor: Tensor, hook: Hook | None = None, name: str | None = None) -> Tensor:
        """Watch the value that `tensor` has now, and return `tensor`.

        Args:
            tensor: What to watch.
            hook: Is given the gradient, and may return a replacement.
            name: Its key in `grads`. By default "0", "1", … by its place in the step.
        """
        if (tracer := running_tracer(tensor)) is not None:  # its graph has no place for a tap
            if hook is not None:
                raise transform_error(f"keep the hook of tap {name!r}", tracer, name)
            return tensor
        if not isinstance(tensor, Tensor):
            raise InputError(f"Taps.watch got a {type(tensor).__name__}.", "Watch each tensor by itself.", tap=name)
        if hook is not None and not callable(hook):
            raise InputError(f"The hook {hook!r} is not callable.", "Pass a name as name=….", tap=name)
        # A forward pass within a backward pass is a checkpoint's repetition of one that was watched already.
        if not torch.is_grad_enabled() or running_pass() != -1:
            return tensor
        if self._attached:
            self.clear()
        if name is None:
            name = next(number for number in map(str, count(len(self._watches))) if number not in self._watches)
        calls, watch = self._watches.setdefault(name, []), Watch(tensor, hook)
        if calls:
            calls[-1].find_changes()
            if calls[-1].site() is watch.site() is not None:  # the same value again, such as a parameter
                calls.pop()
        calls.append(watch)
        if len(calls) > ANCHORED_CALLS:
            calls[-ANCHORED_CALLS - 1].anchor = None
        if len(calls) % REMEMBERED_CALLS == 0:
            calls[:-REMEMBERED_CALLS] = filter(Watch.may_be_in_a_graph, calls[:-REMEMBERED_CALLS])
        return tensor

    def attach(self, loss: Tensor) -> Tensor:
        """`loss`, as a tensor whose backward pass fills `grads` and runs the hooks."""
        if (tracer := running_tracer(loss)) is not None:
            raise transform_error("attach a loss", tracer)
        if not isinstance(loss, Tensor):
            raise InputError(f"Taps.attach got a {type(loss).__name__}.", "Pass the loss as a tensor.")
        if not torch.is_grad_enabled():
            return loss
        if is_mapped(loss):
            raise transform_error("attach a loss", "vmap")
        self._attached = True
        self.grads, self.unreached, self.untracked = _Grads(), [], []
        for watch in chain.from_iterable(self._watches.values()):
            watch.find_changes()
        graph, watches = Graph([loss]), {}
        for name, watch, reached in self._of_this_step(graph):
            if watch.is_mapped or (watch.is_transformed and not in_func_transform()):
                raise transform_error(f"follow tap {name!r}", "vmap" if watch.is_mapped else "torch.func", name)
            if not watch.has_gradient:
                if watch.hook is not None and loss.requires_grad:
                    raise InputError(
                        f"Tap {name!r} has a hook, but its tensor requires no gradient, so the hook cannot run.",
                        "Call requires_grad_() on the tensor before it is watched and used.",
                        tap=name,
                    )
                self.untracked.append(name)
                continue
            if watch.region is not None and watch.region.lost:
                raise changed_view_error(name)
            if not reached:
                if watch.hook is not None and watch.anchor is None:
                    raise dropped_call_error(name)
                self.unreached.append(name)
            watches[name] = watch
        sites = {watch.site(): name for name, calls in self._watches.items() for watch in calls}
        alive = {site: name for site, name in sites.items() if site is not None}
        return Attachment(watches, self.unreached, self.grads).attach(loss, graph, alive)

    def _of_this_step(self, graph: Graph) -> Iterator[tuple[str, Watch, bool]]:
        """Each watch under a name of its own, and whether it is reached. Abandoned forward passes are left out."""
        reached = {watch for watch in chain.from_iterable(self._watches.values()) if watch.is_reached(graph)}
        first_reached = min((watch.sequence_nr for watch in reached if not watch.is_leaf), default=math.inf)
        has_two_counts = any(watch.saw_another_thread_record() for watch in chain.from_iterable(self._watches.values()))

        def is_after_the_start(watch: Watch) -> bool:
            if watch.sequence_nr >= first_reached:
                return True
            return not has_two_counts and graph.has_operation_before(watch.sequence_nr)

        for name, all_calls in self._watches.items():
            # A rehearsal is no call, unless the cell has kept something from it.
            calls = [earlier for earlier in all_calls if earlier in reached or not earlier.is_rehearsed] or all_calls[
                -1:
            ]
            repeats = (it for number in count(2) if (it := f"{name}#{number}") not in self._watches)
            first = True
            for watch, following in zip_longest(calls, calls[1:]):
                if watch in reached or following is None or is_after_the_start(watch):
                    yield name if first else next(repeats), watch, watch in reached
                    first = False
                elif watch.hook is not None and _may_have_begun_before(following, graph):
                    raise InputError(
                        f"Tap {name!r} has a hook and was watched before anything that the loss depends on was "
                        "computed, and again later. Whether the earlier watch belongs to this step is unclear.",
                        "Give each watch a name of its own, or call clear() after a forward pass that is not used.",
                        tap=name,
                    )


def _may_have_begun_before(watch: Watch, graph: Graph) -> bool:
    """Whether the loss uses an operation that came before `watch` and does not lead to it."""
    leading = Graph([] if watch.anchor is None else [watch.anchor]).nodes
    return graph.has_operation_before(watch.sequence_nr, besides=leading)


class _Grads(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"No gradient has arrived at {name!r}; there are {list(self)}. Watch a tensor that requires a gradient, "
            "then differentiate what attach(loss) returns, by that tensor or by something it depends on."
        )
