"""Whether a replay that differs from the first run spoils the gradient, and which block is to blame.

It runs the network again from the true input, so only a backward pass that has found a difference pays for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradserve_layers._errors import InversionError, LayerError, NonFiniteError
from gradserve_layers._reversible.accuracy import largest_error
from gradserve_layers._reversible.fingerprints import Fingerprints, Role
from gradserve_layers._reversible.fixed_point import ExactStep, non_finite
from gradserve_layers._reversible.frame import UNSEEN_STATE, Frame
from gradserve_layers._reversible.steps import State, Step, WholeBlock

# A sample of an activation is a rough measure, and a tiny activation may be what is left of a cancellation.
SAMPLING_MARGIN = 10
NEGLIGIBLE = 1e-3


class Worst(NamedTuple):
    error: float
    step: Step | None


class Differences(NamedTuple):
    """Between the latest run of each step and its first."""

    of_any: Worst
    harmful: Worst  # even if it comes only from drift


def differences(frames: Sequence[Frame], fingerprints: Fingerprints) -> Differences:
    owners = [(frame.step, role) for frame in frames for role in frame.roles]
    found = fingerprints.compare([row for frame in frames for row in frame.prints])
    of_any = harmful = Worst(0.0, None)
    for (step, role), (error, size) in zip(owners, found, strict=True):
        # The first step that is wrong hands its error to all that follow.
        if error > of_any.error and of_any.error <= step.call.tol:
            of_any = Worst(error, step)
        is_clear = role is Role.ACTIVATION and size > NEGLIGIBLE and error > SAMPLING_MARGIN * step.call.tol
        if error > harmful.error and (role is Role.RESULT or is_clear):
            harmful = Worst(error, step)
    return Differences(of_any, harmful)


def is_finite(state: State) -> bool:
    return all(bool(value.isfinite().all()) for value in state.values)


def wrong_replay(frames: Sequence[Frame], fingerprints: Fingerprints, start: State) -> LayerError | None:
    """From the true input nothing drifts, so a block that still computes something else has read something else."""
    state = start
    for frame in frames:
        try:
            state = frame.redo(state)
        except InversionError as failure:
            return failure
        if not is_finite(state) and not is_finite(start):
            hint = "Look at the data and at the layers before this one."
            layer = frame.step.call.layer
            return NonFiniteError("The input of Reversible holds NaN or infinity.", hint, layer=layer)
        if not is_finite(state):
            return non_finite(frame.step)
    error, step = differences(frames, fingerprints).of_any
    if step is None or error <= step.call.tol:
        return None
    return InversionError(
        f"When it was run again on the same input, {step.where} computed something else than the first time: "
        f"the relative error is {error:.2g}, and tol is {step.call.tol:g}.",
        UNSEEN_STATE + " On a GPU, use deterministic algorithms.",
        layer=step.call.layer,
        block=step.block,
        error=error,
        tol=step.call.tol,
    )


def drift(frames: Sequence[Frame], start: State, found: Worst) -> LayerError:
    """Apply each step to its true input, and see how well it alone is undone."""
    call = frames[0].step.call
    state, worst, blamed = start, -1.0, frames[0].step
    for frame in frames:
        try:
            after = frame.redo(state)
            lost = -1.0 if frame.step.module is None else largest_error(frame.undo(after).values, state.values)
        except InversionError as failure:
            return failure
        finally:
            frame.saved = None
        if lost > call.tol and isinstance(frame.step, WholeBlock):
            return frame.step.wrong_inverse(lost)
        if lost > worst:
            worst, blamed = lost, frame.step
        state = after

    if isinstance(blamed, ExactStep):
        hint = "A block gives another result when it runs again. " + UNSEEN_STATE
        hint += " On a GPU, use deterministic algorithms."
    else:
        hint = (
            "Rounding errors grow from block to block. Use exact=True (for additive couplings), a wider dtype, "
            "smaller weights, or several shorter Reversibles; or raise `tol` to accept gradients this far off."
        )
    if isinstance(blamed, WholeBlock):
        hint = f"Make the `inverse` of {blamed.where} more accurate, if it is an approximation. {hint}"
    what = "The input that the backward pass rebuilt"
    if found.step is not None:
        what = f"What {found.step.where} computed from its rebuilt input"
    return InversionError(
        f"{what} has a relative error of {found.error:.2g}, and tol is {call.tol:g}. "
        f"Taken alone, {blamed.where} loses the most: {worst:.2g}.",
        hint,
        layer=call.layer,
        block=blamed.block,
        error=found.error,
        tol=call.tol,
    )
