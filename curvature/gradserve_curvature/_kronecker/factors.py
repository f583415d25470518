"""Fitted factors, as a value that can be stored."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._errors import DataError
from gradserve_curvature._kronecker.basis import Basis
from gradserve_curvature._kronecker.blocks import Block
from gradserve_curvature._kronecker.origin import Origin
from gradserve_curvature._samples.gradients import SampleGradients
from gradserve_curvature._samples.terms import Form
from gradserve_curvature._tensors.flat import flat_dtype
from gradserve_curvature._tensors.shelf import Shelf

VERSION = 1


@dataclass(frozen=True)
class BlockFactors:
    block: Block
    basis: Basis
    eigenvalues: Tensor
    """Λ, in the block's shape."""

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.basis.left, self.basis.right, self.eigenvalues]

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "BlockFactors":
        left, right, eigenvalues = (None if tensor is None else change(tensor) for tensor in self.tensors)
        assert eigenvalues is not None
        return BlockFactors(self.block, Basis(left, right), eigenvalues)


@dataclass(frozen=True, repr=False)
class Factors:
    """What `factors` gives: EKFAC's bases and eigenvalues, on the CPU.

    Examples:
        >>> loss = DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse")
        >>> saved = factors(loss).state_dict()
        >>> Factors.from_state_dict(saved).samples
        8
    """

    blocks: list[BlockFactors]
    origin: Origin
    samples: int
    """How many they were fitted on."""
    loss: float
    """Over those samples."""
    traces: dict[str, float]
    """Of each block, by its weight's name."""

    @property
    def mean_eigenvalue(self) -> float:
        return sum(self.traces.values()) / sum(fitted.eigenvalues.numel() for fitted in self.blocks)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, which `torch.load` reads with `weights_only=True`. The tensors are not copied."""
        blocks = {
            fitted.block.weight: {"bias": fitted.block.bias, "form": list(fitted.block.form)}
            | dict(zip(("left", "right", "eigenvalues"), fitted.tensors, strict=True))
            for fitted in self.blocks
        }
        figures = {"samples": self.samples, "loss": self.loss, "traces": self.traces}
        return {"version": VERSION, "origin": asdict(self.origin), **figures, "blocks": blocks}

    @classmethod
    def from_state_dict(cls, saved: Mapping[str, Any]) -> "Factors":
        """The inverse of `state_dict`."""
        require_version(saved, VERSION, "The factors")
        blocks = [
            BlockFactors(
                Block(name, held["bias"], Form(*held["form"]), (held["left"] is not None, held["right"] is not None)),
                Basis(held["left"], held["right"]),
                held["eigenvalues"],
            )
            for name, held in saved["blocks"].items()
        ]
        return cls(blocks, Origin(**saved["origin"]), saved["samples"], saved["loss"], dict(saved["traces"]))

    def __repr__(self) -> str:
        return f"<Factors of {len(self.blocks)} blocks, fitted on {self.samples:,} samples>"


def require_version(saved: Mapping[str, Any], version: int, what: str) -> None:
    if saved.get("version") != version:
        raise DataError(
            f"{what} have the format's version {saved.get('version')}, and this gradserve reads {version}.",
            "Upgrade gradserve, or fit them again.",
        )


class Residents:
    """The blocks beside their parameters. Those that do not fit `budget` are brought in each time, and let go."""

    def __init__(self, factors: Factors, parameters: Mapping[str, Tensor], budget: int, shelf: Shelf) -> None:
        self._blocks, self._parameters, self._room, self._shelf = factors.blocks, parameters, budget, shelf
        self._kept: dict[int, BlockFactors] = {}

    def __iter__(self) -> Iterator[BlockFactors]:
        for number, stored in enumerate(self._blocks):
            if number in self._kept:
                yield self._kept[number]
                continue
            placed = self._placed(stored)
            size = sum(tensor.nbytes for tensor in placed.tensors if tensor is not None)
            if size <= self._room:
                self._kept[number], self._room = placed, self._room - size
            yield placed
            for tensor, copy in zip(stored.tensors, placed.tensors, strict=True):
                if tensor is not None and (number not in self._kept or copy is not tensor):
                    self._shelf.release(tensor)

    def inverse_squares(self, gradients: SampleGradients, damping: float) -> Tensor:
        """gᵀ·(EKFAC + damping·I)⁻¹·g = Σ (Vᵀ·G·U)² / (Λ + damping), for each sample's gradient."""
        device = next(iter(self._parameters.values())).device
        total = torch.zeros(gradients.count, dtype=flat_dtype(self._parameters.values()), device=device)
        for fitted in self:
            weights = (fitted.eigenvalues + damping).reciprocal_()
            for samples, parts in fitted.block.parts(gradients, self._parameters):
                if sides := fitted.basis.squared_sides(parts):
                    part = ((sides[0] @ weights) * sides[1]).sum((0, 2))
                else:
                    part = fitted.basis.gradients(parts).square_().flatten(1) @ weights.flatten()
                total[samples] += part.to(total)
        return total

    def _placed(self, stored: BlockFactors) -> BlockFactors:
        weight = self._parameters[stored.block.weight]
        dtype = flat_dtype([weight])
        return stored.with_tensors(lambda tensor: tensor.to(weight.device, dtype))
