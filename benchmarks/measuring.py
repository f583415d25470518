"""Timing, and how a figure is reported."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    detail: str
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self) -> str:
        target = ""
        if self.at_most is not None:
            target = f"{'met' if self.value <= self.at_most else 'MISSED'}: at most {self.at_most:g}"
        if self.at_least is not None:
            target = f"{'met' if self.value >= self.at_least else 'MISSED'}: at least {self.at_least:g}"
        return f"{self.name:<58} {self.value:>9.3g}  {target:<23} {self.detail}"


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(*actions: Callable[[], object], rounds: int, repeats: int = 1, warm_up: bool = True) -> list[float]:
    """The median time of each action. They take turns, so that the machine's moods touch them alike."""
    times: list[list[float]] = [[] for _ in actions]
    for action in actions if warm_up else ():
        action()
    for _ in range(rounds):
        for action, taken in zip(actions, times, strict=True):
            taken += [seconds(action) for _ in range(repeats)]
    return [statistics.median(taken) for taken in times]
