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

from gradserve_layers._errors import InversionError, LayerError
from gradserve_layers._replay import AutocastState
from gradserve_layers._reversible.accuracy import largest_error
from gradserve_layers._reversible.diagnosis import Worst, differences, drift, wrong_replay
from gradserve_layers._reversible.fingerprints import Fingerprints
from gradserve_layers._reversible.frame import Frame, changed_since_forward
from gradserve_layers._reversible.naming import locate, naming
from gradserve_layers._reversible.settings import CachedWeights, KernelChoice
from gradserve_layers._reversible.snapshot import version
from gradserve_layers._reversible.steps import Applied, Call, Split, State, Step, halves, run
from gradserve_layers._torch_internals import (
    after_running_pass,
    in_func_transform,
    outside_func_transforms,
    pytree,
    running_pass,
)


class Tape:
    def __init__(self, call: Call, start: State, report: Callable[[float], None]) -> None:
        device = start.values[0].device
        self._call, self._report = call, report
        values = tuple(value.detach().clone() for value in start.values)
        self._start = self._end = State(values, start.counts, start.nesting)
        self._arguments = [
            (argument, version(argument))
            for argument in pytree.tree_leaves((call.args, call.kwargs))
            if isinstance(argument, Tensor)
        ]
        self._autocast, self._kernels = AutocastState(device), KernelChoice()
        self._fingerprints, self._cached = Fingerprints(device), CachedWeights()
        self._frames: list[Frame] = []
        self._has_tickets = False
        # The sweep has undone the steps from `_position` on, and `_state` is that step's input.
        self._position, self._state = 0, self._end
        self._pending: Callable[[], object] = lambda: None
        self._pending_pass = -1
        self._lock = threading.RLock()

    def record(self, steps: list[Step], start: State) -> Applied:
        end, logdet = run(steps, start, self._call, self._apply)
        self._end = State(tuple(value.detach() for value in end.values), end.counts, end.nesting)
        self._fingerprints.keep([row for frame in self._frames for row in frame.prints])
        for frame in self._frames:
            frame.prints = []
        if steps and isinstance(steps[0], Split) and not start.counts:
            # The first function needs no rebuilt argument. That may be zero padding, where drift is all there is.
            read = int(not self._call.inverse)
            self._frames[1].true_inputs[read] = halves(self._start, steps[0].dim).values[read]
        self._rewind()
        outputs = tuple(value.clone() for value in end.values)  # the caller may write to them
        # The tickets keep the tape alive, so that it is freed with the graph's other buffers.
        tape = weakref.ref(self) if self._has_tickets else lambda: self

        def on_backward(_: object) -> None:
            if (alive := tape()) is not None and alive._pending_pass != running_pass():
                alive._finish_after_backward()

        for output in outputs if steps else ():
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(on_backward)
        return State(outputs, (), end.nesting), logdet

    def checked_error(self) -> float:
        """Go on to the input, wherever the backward pass stopped, and return its error if the replay was sound."""
        with self._lock, self._as_in_forward():
            self._undo_down_to(0)
            error = largest_error(self._state.values, self._start.values)
            self._rewind()
            self._report(error)
            tol, found = self._call.tol, differences(self._frames, self._fingerprints)
            if max(error, found.of_any.error) > tol:
                worst = Worst(error, None) if error > tol else found.harmful
                if failure := self._diagnose(worst):
                    raise failure
            return error

    def _diagnose(self, worst: Worst) -> LayerError | None:
        failure = wrong_replay(self._frames, self._fingerprints, self._start)
        if failure is None and worst.error > self._call.tol:
            return drift(self._frames, self._start, worst)
        return failure

    def _apply(self, step: Step, state: State) -> Applied:
        frame, position = Frame(step, state, self._fingerprints, self._cached), len(self._frames)
        self._frames.append(frame)
        save = frame.save if frame.is_stock else frame.save_first
        with saved_tensors_hooks(lambda tensor: (position, save(tensor)), self._redeem):
            applied = frame.apply(state)
        self._has_tickets |= bool(frame.saved)
        frame.close()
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
        self._pending_pass = running_pass()
        self._pending = weakref.ref(finish)  # it dies with the backward pass, even one that fails

    def _finish(self) -> None:
        self._pending = lambda: None
        self.checked_error()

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
            raise self._diagnose(Worst(failure.details["error"], None)) or failure from None
        except BaseException as error:
            step = self._frames[self._position].step
            self._rewind()
            if isinstance(error, Exception):
                place = f"This happened while the backward pass undid {step.place}."
                if self._call.args and len(self._end.values) > 1:
                    place += (
                        " Several input tensors go in one tuple, as in net((a, b)). Other arguments reach every block."
                    )
                locate(error, place, in_message=True)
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
        with (
            naming(self._call.layer),
            untransformed,
            torch.no_grad(),
            self._autocast.replayed(),
            self._kernels.replayed(),
        ):
            yield
