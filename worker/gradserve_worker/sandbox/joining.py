"""Joins what each batch gives on axis 0."""

import torch
from torch import Tensor

from gradserve_common.protocol.errors import JobFailure


class Joined:
    """Tensors by flat name, kept off the device. One with no axes counts as a row, among several batches."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._pieces: dict[str, list[Tensor]] = {}

    def rows(self, name: str) -> int:
        return sum(len(piece) if piece.ndim else 1 for piece in self._pieces.get(name, ()))

    def add(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            pieces = self._pieces.setdefault(name, [])
            if pieces and (tensor.ndim, tensor.shape[1:]) != (pieces[0].ndim, pieces[0].shape[1:]):
                raise JobFailure(
                    "invalid_data",
                    f"The batches are joined on axis 0, but {self._what} {name!r} has shape {tuple(tensor.shape)} in "
                    f"one and {tuple(pieces[0].shape)} in an earlier one.",
                    "Pad the batches to one shape, or send them in separate jobs.",
                    key=name,
                )
            pieces.append(tensor.detach().to("cpu", copy=True))

    def tensors(self) -> dict[str, Tensor]:
        return {
            name: pieces[0] if len(pieces) == 1 else (torch.cat if pieces[0].ndim else torch.stack)(pieces)
            for name, pieces in self._pieces.items()
        }
