"""Notices products that round more coarsely than their vectors, as after a cast or under autocast."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from gradserve_curvature._errors import ModelError
from gradserve_curvature._linear.product import LinearMap
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.widening import Widening, narrowest_behind
from gradserve_curvature._tensors.dtypes import TooCoarse, dtype_name, is_narrower

Linearise = Callable[[Step], LinearMap]


class RoundingWatch:
    """Reads the dtypes in the first batch's graph, which costs no product."""

    def __init__(self, widening: Widening | None = None) -> None:
        self._widening = widening
        self._narrowest: torch.dtype | None = None
        self._most_eps: float | None = None  # None unless an estimator is at work
        self._is_due = widening is not None

    @contextmanager
    def refusing(self, eps: float) -> Iterator[None]:
        self._most_eps, self._is_due = eps, True
        try:
            yield
        finally:
            self._most_eps = None

    def watching(self, linearise: Linearise, *, is_to_be_kept: bool) -> Linearise:
        """For one pass. A kept graph may serve an estimator later, so it is read even if none is at work."""
        self._is_due |= is_to_be_kept

        def watched(step: Step) -> LinearMap:
            if self._is_due:
                self._narrowest, self._is_due = narrowest_behind(step.loss), False
                if self._widening is not None and self._widening.reaches_an_original(step.loss):
                    wide = dtype_name(self._widening.dtype)
                    raise ModelError(
                        f"The products need {wide}, but a custom Function or scripted code is given a parameter that "
                        "it does not get from its module, so a wider copy cannot take that parameter's place.",
                        f"Convert the model to {wide} yourself, or read the parameter as an attribute of its module.",
                    )
            return linearise(step)

        return watched

    def check(self, dtype: torch.dtype, *, can_start_again: bool) -> None:
        if self._most_eps is None or self._narrowest is None or not is_narrower(self._narrowest, dtype):
            return
        if self._widening is None and can_start_again:
            raise TooCoarse(dtype)
        if (eps := torch.finfo(self._narrowest).eps) > self._most_eps:
            if self._widening is None:
                obstacle, hint = "the data is an iterator, which is spent", "Give a list or a DataLoader."
            else:
                obstacle = "the cast is in scripted or compiled code, or in an extension"
                hint = "Take the cast out, or send the model as plain Python."
            raise ModelError(
                f"The forward pass computes in {dtype_name(self._narrowest)}, which rounds by {eps:.0e}: too much for "
                f"this estimate. It cannot be run in {dtype_name(dtype)} instead, since {obstacle}.",
                hint,
            )
