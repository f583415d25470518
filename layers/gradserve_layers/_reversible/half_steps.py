"""Half a coupling: one stream changes by a function of the other.

Undoing it evaluates that function on the same argument, so one evaluation both inverts the step and
yields the activations that its backward pass needs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_layers._errors import InputError
from gradserve_layers._reversible.read_only import only_reads
from gradserve_layers._reversible.steps import Applied, Replay, State, Step, is_pair


@dataclass(slots=True)
class HalfStep(Step):
    module: nn.Module
    target: int  # the stream that changes: 0 by f, 1 by g

    def evaluate(self, other: Tensor) -> Any:
        call = self.call
        copy = torch.compiler.is_dynamo_compiling() or not only_reads(self.module)  # a compiler drops needless copies
        result = self.module(call.hand_over(other, copy), *call.args, **call.kwargs)
        if isinstance(result, Tensor):
            call.note(result)
        elif is_pair(result):
            call.note(*result)
        return result

    def evaluate_again(self, state: State, replay: Replay) -> Any:
        return self.evaluate(replay.as_input(state.values[1 - self.target], 1 - self.target))

    def with_target(self, state: State, values: Tensor, counts: Tensor | None = None) -> State:
        def replaced(streams: tuple[Tensor, ...], new: Tensor) -> tuple[Tensor, ...]:
            return (*streams[: self.target], new, *streams[self.target + 1 :])

        all_counts = () if counts is None else replaced(state.counts, counts)
        return State(replaced(state.values, values), all_counts, state.nesting)

    def check_fit(self, term: Tensor, x: Tensor) -> None:
        sizes = zip(reversed(term.shape), reversed(x.shape), strict=False)
        if term.shape != x.shape and (term.dim() > x.dim() or any(a not in (1, b) for a, b in sizes)):
            raise self.bad_result(
                f"shape {tuple(term.shape)} for a half of shape {tuple(x.shape)}",
                "f maps the second half to the shape of the first, and g the first to the shape of the second.",
            )

    def bad_result(self, what: str, hint: str) -> InputError:
        message = f"`{'fg'[self.target]}` of {self.where} returned {what}."
        return InputError(message, hint, layer=self.call.layer, block=self.block)


@dataclass(slots=True)
class AdditiveStep(HalfStep):
    """y = x + f(other)"""

    def apply(self, state: State) -> Applied:
        x, shift = state.values[self.target], self.shift(state)
        return self.with_target(state, x - shift if self.call.inverse else x + shift), None

    def undo(self, state: State, replay: Replay) -> State:
        with replay.recording():
            y, shift = state.values[self.target], self.evaluate_again(state, replay)
        return self.with_target(state, y + shift if self.call.inverse else y - shift)

    def shift(self, state: State) -> Tensor:
        shift = self.evaluate(state.values[1 - self.target])
        if not isinstance(shift, Tensor):
            raise self.bad_result(f"a {type(shift).__name__}", "In an AdditiveCoupling, f and g return one tensor.")
        self.check_fit(shift, state.values[self.target])
        return shift


@dataclass(slots=True)
class AffineStep(HalfStep):
    """y = x·exp(s) + t, with (s, t) = f(other), so that log|det J| = Σ s"""

    dim: int

    def apply(self, state: State) -> Applied:
        x, result = state.values[self.target], self.evaluate(state.values[1 - self.target])
        if not is_pair(result):
            hint = "In an AffineCoupling, f and g return two tensors: `(log_scale, shift)`."
            raise self.bad_result(f"a {type(result).__name__}", hint)
        s, t = result
        self.check_fit(s, x)
        self.check_fit(t, x)
        y = affine(x, s, t, self.call.inverse)
        return self.with_target(state, y), self.logdet(s.expand_as(x)) if self.call.logdet else None

    def undo(self, state: State, replay: Replay) -> State:
        with replay.recording():
            s, t = self.evaluate_again(state, replay)
            with torch.no_grad():
                x = affine(state.values[self.target], s, t, not self.call.inverse)
            affine(replay.as_input(x, self.target), s, t, self.call.inverse)
        return self.with_target(state, x)

    def logdet(self, s: Tensor) -> Tensor:
        if s.dim() > 1 and self.dim % s.dim() == 0:
            raise InputError(
                f"There is no logdet for each sample, because {self.where} splits the batch axis.",
                "Put the samples on axis 0, and give the coupling another `dim`.",
                layer=self.call.layer,
                block=self.block,
            )
        total = s.flatten(1 if s.dim() > 1 else 0).sum(-1, dtype=torch.promote_types(s.dtype, torch.float32))
        return -total if self.call.inverse else total


def affine(x: Tensor, s: Tensor, t: Tensor, inverse: bool) -> Tensor:
    # Under autocast s has fewer digits than x, and exp(s) rounded to those would not match the logdet.
    scale = s.to(torch.promote_types(s.dtype, x.dtype)).exp()
    return (x - t) / scale if inverse else x * scale + t
