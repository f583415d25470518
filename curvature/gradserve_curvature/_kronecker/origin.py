"""What factors were fitted to, so that they are never used with another model, other parameters or another loss."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass

import xxhash
from torch import Tensor, nn

from gradserve_curvature._errors import ModelError, listed
from gradserve_curvature._kronecker.bytecode import attributes_written
from gradserve_curvature._kronecker.fingerprints import loss_fingerprint, tensor_fingerprint
from gradserve_curvature._loss.data_loss import DataLoss


@dataclass(frozen=True)
class Origin:
    weights: str
    layers: dict[str, str]
    """By name, what decides a layer's function beside its weights."""
    parameters: list[str]
    loss: str
    loss_name: str

    @classmethod
    def of(cls, of: DataLoss) -> "Origin":
        weights = xxhash.xxh3_128()
        for tensor in of.model.state_dict().values():
            if isinstance(tensor, Tensor):
                weights.update(tensor_fingerprint(tensor))
        layers = {name: described for name, layer in of.model.named_modules() if (described := _described(layer))}
        name = of.loss if isinstance(of.loss, str) else getattr(of.loss, "__name__", type(of.loss).__name__)
        return cls(weights.hexdigest(), layers, list(of.parameters), loss_fingerprint(of), name)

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
        if changed := [name for name in self.layers | now.layers if now.layers.get(name) != self.layers.get(name)]:
            name = changed[0]
            raise ModelError(
                f"The model is not that of {what}: {f'its layer {name!r}' if name else 'it'} is "
                f"{now.layers.get(name, 'without those settings')}, and was {self.layers.get(name, 'without them')}.",
                again,
                differs="layers",
            )
        if now.loss != self.loss:
            other = "other arguments or code" if now.loss_name == self.loss_name else repr(self.loss_name)
            raise ModelError(
                f"The loss, {now.loss_name!r}, is not that of {what}, which had {other}.", again, differs="loss"
            )


def _described(layer: nn.Module) -> str:
    """Its class if it has no layers of its own, its real numbers, such as LoRA's scale, and its mode if that counts.

    Names, flags and counts are left out, since they vary with how one and the same model was loaded. So is
    what its `forward` writes.
    """
    kind = "" if next(layer.children(), None) is not None else type(layer).__name__
    own = sorted((name, held) for name, held in vars(layer).items() if not name.startswith("_") and _are_reals(held))
    forward = inspect.unwrap(layer.forward) if own else None
    records = attributes_written(code) if (code := getattr(forward, "__code__", None)) else set()
    settings = [f"{name}={held}" for name, held in own if name not in records]
    if ("Dropout" in kind and vars(layer).get("p")) or vars(layer).get("track_running_stats"):
        settings.append(f"training={layer.training}")
    return f"{kind or 'Module'}({', '.join(settings)})" if kind or settings else ""


def _are_reals(held: object) -> bool:
    values = list(held.values()) if isinstance(held, Mapping) else [held]
    return bool(values) and all(type(value) is float for value in values)
