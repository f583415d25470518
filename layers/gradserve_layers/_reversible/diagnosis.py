"""Which block is to blame for a bad reconstruction. It runs only after one, so sound steps pay nothing for it."""

from collections.abc import Sequence

from gradserve_layers._errors import InversionError, LayerError, NonFiniteError
from gradserve_layers._reversible.accuracy import relative_error
from gradserve_layers._reversible.fixed_point import ExactStep, non_finite
from gradserve_layers._reversible.frame import Frame
from gradserve_layers._reversible.steps import State, WholeBlock, whole


def is_finite(state: State) -> bool:
    return all(bool(it.isfinite().all()) for it in state.values)


def diagnose(frames: Sequence[Frame], start: State, end: State, error: float) -> LayerError:
    """Apply each step again from the true input, and see how well it alone is undone."""
    call = frames[0].step.call
    if not is_finite(start):
        hint = "Look at the data and at the layers before this one."
        return NonFiniteError("The input of Reversible holds NaN or infinity.", hint, layer=call.layer)

    if grid := next((it.step.grid for it in frames if isinstance(it.step, ExactStep)), None):
        start = grid.snap(start.values[0])
    state, worst, blamed = start, -1.0, frames[0].step
    for frame in frames:
        with frame.quietly():
            after, _ = frame.step.apply(state)
        if not is_finite(after):
            return non_finite(frame.step)
        if frame.step.module is not None and is_finite(end):
            try:
                lost = state_error(frame.undo(after), state)
            except InversionError as failure:
                return failure
            finally:
                frame.saved = None
            if lost > call.tol and isinstance(frame.step, WholeBlock):
                return frame.step.wrong_inverse(lost)
            if lost > worst:
                worst, blamed = lost, frame.step
        state = after

    if isinstance(blamed, ExactStep) or state_error(state, end) > call.tol:
        hint = (
            "A block gives another result when it runs again. Draw random numbers from torch's default generators, "
            "keep what the blocks read unchanged until backward, and on a GPU use deterministic algorithms."
        )
    else:
        hint = (
            "Rounding errors grow from block to block. Use exact=True (for additive couplings), a wider dtype, "
            "smaller weights, or several shorter Reversibles; or raise `tol` to accept gradients this far off."
        )
    return InversionError(
        f"The input that the backward pass rebuilt has a relative error of {error:.2g}, and tol is {call.tol:g}. "
        f"Taken alone, {blamed.where} loses the most: {worst:.2g}.",
        hint,
        layer=call.layer,
        block=blamed.block,
        error=error,
        tol=call.tol,
    )


def state_error(rebuilt: State, original: State) -> float:
    a, b = (whole(State(tuple(it.flatten() for it in state.values)), 0).values[0] for state in (rebuilt, original))
    return relative_error(a, b)
