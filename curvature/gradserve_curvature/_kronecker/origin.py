"""What factors were fitted to, so that they are never used with other weights, parameters or loss."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import CodeType

import torch
import xxhash
from torch import Tensor, nn

from gradserve_curvature._errors import ModelError, listed
from gradserve_curvature._loss.criteria import Criterion
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.named import CriterionLoss

_ENTRIES_AT_ONCE = 2**22
_PLAIN = bool | int | float | str | bytes | None


@dataclass(frozen=True)
class Origin:
    weights: str
    parameters: list[str]
    loss: str
    loss_name: str

    @classmethod
    def of(cls, of: DataLoss) -> "Origin":
        weights = xxhash.xxh3_128()
        for tensor in of.model.state_dict().values():
            if isinstance(tensor, Tensor):
                weights.update(_digest(tensor))
        chosen = of.batch_loss()
        loss = _without_defaults(chosen.criterion) if isinstance(chosen, CriterionLoss) else of.loss
        facts = "\n".join(_facts([loss, of.output_key, of.reduction], set()))
        name = of.loss if isinstance(of.loss, str) else getattr(of.loss, "__name__", type(of.loss).__name__)
        return cls(weights.hexdigest(), list(of.parameters), xxhash.xxh3_128_hexdigest(facts.encode()), name)

    def require(self, of: DataLoss, what: str) -> None:
        now = Origin.of(of)
        again = f"Give what {what} had, or fit again."
        if now.weights != self.weights:
            raise ModelError(f"The model's weights are not those of {what}.", again, differs="weights")
        if now.parameters != self.parameters:
            odd = sorted(set(now.parameters) ^ set(self.parameters))
            raise ModelError(
                f"The chosen parameters are not those of {what}: they differ in {listed(odd)}.",
                again,
                differs="parameters",
            )
        if now.loss != self.loss:
            other = "other arguments or code" if now.loss_name == self.loss_name else repr(self.loss_name)
            raise ModelError(
                f"The loss, {now.loss_name!r}, is not that of {what}, which had {other}.", again, differs="loss"
            )


def _without_defaults(criterion: Criterion) -> dict[str, object]:
    """So that "cross_entropy" and `nn.CrossEntropyLoss()` are one loss."""
    arguments = inspect.signature(criterion.function).parameters
    defaults = {name: argument.default for name, argument in arguments.items()}
    options = {
        name: value
        for name, value in criterion.options.items()
        if not (isinstance(value, _PLAIN) and name in defaults and value == defaults[name])
    }
    return vars(criterion) | {"options": options}


def _digest(tensor: Tensor) -> bytes:
    """Of its values in float32, so that a job in float64 has the same weights."""
    digest = xxhash.xxh3_128(str(tuple(tensor.shape)).encode())
    for part in tensor.detach().to_dense().reshape(-1).split(_ENTRIES_AT_ONCE):
        values = part.float() if part.is_floating_point() else part
        digest.update(values.cpu().contiguous().view(torch.uint8).numpy())
    return digest.digest()


def _facts(value: object, seen: set[int]) -> Iterator[str]:
    """What decides a loss: its code, and the numbers that it holds or reads. Not its name, file or line."""
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield _digest(value).hex()
    elif id(value) not in seen:
        seen.add(id(value))
        for part in _held_by(value):
            yield from _facts(part, seen)


def _held_by(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if inspect.ismethod(value):
        return [value.__func__]
    if str(getattr(value, "__module__", "")).startswith("torch.") and not isinstance(value, nn.Module):
        return [getattr(value, "__name__", None)]
    if inspect.isfunction(value):
        read = inspect.getclosurevars(value)
        return [
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            *read.nonlocals.values(),
            *read.globals.values(),
        ]
    if isinstance(value, nn.Module):
        own = {name: held for name, held in vars(value).items() if not name.startswith("_") and name != "training"}
        return [
            type(value).__name__,
            type(value).forward,
            *_held_by(own),
            *value.buffers(False),
            *value.parameters(False),
            *value.children(),
        ]
    if callable(value) and not isinstance(value, type) and inspect.isfunction(type(value).__call__):
        return [type(value).__call__, getattr(value, "__dict__", None)]
    return []
