"""One call's autograd graph, with its activations rebuilt on demand.

The forward pass records the ordinary graph, but each tensor that it saves is replaced by a ticket. When the
backward pass presents a ticket, the tape undoes steps from the output down to the one that issued it. Autograd
itself still routes every gradient, so derivatives of any order, tied weights, closures, hooks and
`autograd.grad` on a subset need no code here.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradserve_layers._errors import InversionError
from gradserve_layers._replay import AutocastState, RandomState
from gradserve_layers._reversible.accuracy import relative_error
from gradserve_layers._reversible.diagnosis import diagnose
from gradserve_layers._reversible.frame import Frame, changed_since_forward
from gradserve_layers._reversible.snapshot import KernelChoice, version
from gradserve_layers._reversible.steps import Applied, Call, State, Step, run
from gradserve_layers._torch_internals import (
    after_running_pass,
    in_func_transform,
    outside_func_transforms,
    pytree,
    running_pass,
)


def can_record() -> bool:
    """torch.func's transforms do not allow saved tensors to be replaced."""
    return torch.is_grad_enabled() and not in_func_transform()


class Tape:
    def __init__(self, call: Call, start: State, report: Callable[[float], None]) -> None:
        (x,) = start.values
        self._call, self._report, self._device = call, report, x.device
        self._start = self._end = State((x.detach().clone(),))
        self._arguments = [
            (it, version(it)) for it in pytree.tree_leaves((call.args, call.kwargs)) if isinstance(it, Tensor)
        ]
        self._autocast, self._kernels, self._random = AutocastState(x.device), KernelChoice(), RandomState(x.device)
        self._frames: list[Frame] = []
        self._has_tickets = False
        # The sweep has undone the steps from `_position` on, and `_state` is that step's input.
        self._position, self._state = 0, self._end
        self._pending: Callable[[], object] = lambda: None
        self._lock = threading.RLock()

    def record(self, steps: list[Step], start: State) -> Applied:
        end, logdet = run(steps, start, self._call, self._apply)
        (y,) = end.values
        self._end = State((y.detach(),), end.counts)
        self._rewind()
        y = y.clone()  # the caller may write to it
        # The tickets keep the tape alive, so that it is freed with the graph's other buffers.
        tape = weakref.ref(self) if self._has_tickets else lambda: self

        def on_backward(_: object) -> None:
            if (alive := tape()) is not None:
                alive._finish_after_backward()

        if y.grad_fn is not None and steps:
            y.grad_fn.register_prehook(on_backward)
        return State((y,)), logdet

    def reconstruction_error(self) -> float:
        """Go on to the input, wherever the backward pass stopped: only there can the drift be measured."""
        with self._lock, self._as_in_forward():
            self._undo_down_to(0)
            error = relative_error(self._state.values[0], self._start.values[0])
            self._rewind()
            return error

    def _apply(self, step: Step, state: State) -> Applied:
        frame, position = Frame(step, state), len(self._frames)
        self._frames.append(frame)
        with saved_tensors_hooks(lambda tensor: (position, frame.save(tensor)), self._redeem):
            applied = frame.apply(state)
        self._has_tickets |= bool(frame.saved)
        before, self._random = self._random, RandomState(self._device)
        frame.close(None if before.same_as(self._random) else before)
        return applied

    def _redeem(self, ticket: tuple[int, int]) -> Tensor:
        position, index = ticket
        frame = self._frames[position]
        with self._lock:
            if frame.saved is None:
                if self._pending() is None:
                    self._finish_after_backward()
                with self._as_in_forward():
                    self._undo_down_to(position)
            return frame.load(index)

    def _finish_after_backward(self) -> None:
        if running_pass() == -1:  # someone is inspecting the graph
            return
        finish = self._finish
        after_running_pass(finish)
        self._pending = weakref.ref(finish)  # it dies with the backward pass, even one that fails

    def _finish(self) -> None:
        self._pending = lambda: None
        error = self.reconstruction_error()
        self._report(error)
        if error > self._call.tol:
            with self._lock, self._as_in_forward():
                raise diagnose(self._frames, self._start, self._end, error)

    def _undo_down_to(self, position: int) -> None:
        for argument, then in self._arguments:
            if version(argument) != then:
                raise changed_since_forward("An extra argument", self._frames[position].step)
        if position > self._position:
            self._rewind()
        try:
            while self._position > position:
                self._drop_activations()
                self._position -= 1
                self._state = self._frames[self._position].undo(self._state)
        except InversionError as failure:
            # The step that noticed may only have been handed the drift, or the NaN, of another.
            self._rewind()
            self._report(failure.details["error"])
            raise diagnose(self._frames, self._start, self._end, failure.details["error"]) from None
        except BaseException:
            self._rewind()
            raise

    def _rewind(self) -> None:
        self._drop_activations()
        self._position, self._state = len(self._frames), self._end

    def _drop_activations(self) -> None:
        if self._position < len(self._frames):
            self._frames[self._position].saved = None

    @contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        # A backward pass under vmap batches the gradients, never the activations.
        transformed = in_func_transform()
        untransformed = outside_func_transforms() if transformed else nullcontext()
        with untransformed, torch.no_grad(), self._autocast.replayed(), self._kernels.replayed():
            yield
