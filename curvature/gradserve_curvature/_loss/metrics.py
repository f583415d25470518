"""The figures that an objective may return beside its loss."""

from collections.abc import Collection, Mapping
from numbers import Real

from torch import Tensor

from gradserve_curvature._errors import ModelError, listed
from gradserve_curvature._tensors.trees import Tree, describe

_AS_IN = 'as in `return loss, {"accuracy": (output.argmax(1) == y).float().mean()}`'


def loss_and_metrics(returned: Tree) -> tuple[Tree, dict[str, float]]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        return returned, {}
    loss, metrics = returned
    if not isinstance(metrics, Mapping):
        problem = f"The objective returns a pair, whose second item is {describe(metrics)}."
        raise ModelError(problem, f"Return the loss alone, or with a mapping of numbers, {_AS_IN}.")
    return loss, {str(name): _number(name, value) for name, value in metrics.items()}


def require_same_metrics(earlier: Collection[str], now: Collection[str]) -> None:
    if odd := sorted(set(earlier) ^ set(now)):
        raise ModelError(
            f"The objective returns the metrics {listed(odd)} for some batches and not for others.",
            "Return the same names for every batch.",
            names=odd[:100],
        )


def _number(name: object, value: Tree) -> float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return float(value.item())
    if isinstance(value, Real):
        return float(value)
    problem = f"The objective's metric {name!r} is {describe(value)}, and not one real number."
    raise ModelError(problem, f"Reduce it over the batch, {_AS_IN}.", name=str(name))
