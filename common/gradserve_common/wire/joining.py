"""Joins what each batch gives on axis 0."""

import torch
from torch import Tensor

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire.trees import Layout, Tree, flatten, rebuild


class Joined:
    """Tensors by flat name, kept off the device. One with no axes counts as a row, among several batches."""

    def __init__(self, what: str) -> None:
        self._what, self._axis = what, 0
        self._pieces: dict[str, list[Tensor]] = {}

    def rows(self, name: str) -> int:
        return sum(len(piece) if piece.ndim else 1 for piece in self._pieces.get(name, ()))

    def add(self, tensors: dict[str, Tensor], axis: int = 0) -> None:
        """The batches' own axis 0 is `axis` of each tensor: 1 after that of a stack."""
        self._axis = axis
        for name, tensor in tensors.items():
            pieces = self._pieces.setdefault(name, [])
            if pieces and (tensor.ndim, tensor.shape[axis + 1 :]) != (pieces[0].ndim, pieces[0].shape[axis + 1 :]):
                hint = "Pad the batches to one shape, or send them in separate jobs."
                if tensor.ndim != pieces[0].ndim:
                    hint = "Keep the samples' axis in a batch of one, as squeeze() does not; or send separate jobs."
                raise JobFailure(
                    "invalid_data",
                    f"The batches are joined on axis 0, but {self._what} {name!r} has shape {tuple(tensor.shape)} in "
                    f"one and {tuple(pieces[0].shape)} in an earlier one.",
                    hint,
                    key=name,
                )
            pieces.append(tensor.detach().to("cpu", copy=True))

    def tensors(self) -> dict[str, Tensor]:
        def join(pieces: list[Tensor]) -> Tensor:
            return (torch.cat if pieces[0].ndim > self._axis else torch.stack)(pieces, self._axis)

        return {name: pieces[0] if len(pieces) == 1 else join(pieces) for name, pieces in self._pieces.items()}


class JoinedTree:
    """Trees that are nested alike. A plain value that differs among them becomes a list, with an entry for each."""

    def __init__(self, what: str) -> None:
        self._what, self._joined = what, Joined(what)
        self._layouts: list[Layout] = []

    @property
    def count(self) -> int:
        return len(self._layouts)

    def add(self, tree: Tree, axis: int = 0) -> None:
        tensors, layout = flatten(tree)
        if self._layouts and _merged([self._layouts[0], layout]) is None:
            raise JobFailure(
                "invalid_data",
                f"The batches are joined on axis 0, but {self._what} is nested otherwise in batch {self.count} than "
                "in batch 0.",
                "Return the same entries for every batch, or send the batches in separate jobs.",
                batch=self.count,
            )
        self._layouts.append(layout)
        self._joined.add(tensors, axis)

    def tree(self) -> Tree:
        layout = _merged(self._layouts) if self._layouts else None
        return None if layout is None else rebuild(self._joined.tensors(), layout)


def _merged(layouts: list[Layout]) -> Layout | None:
    """None if they are not nested alike."""
    first = layouts[0]
    if all(layout == first for layout in layouts):
        return first
    (form,) = first
    if form == "tensor" or any(form not in layout for layout in layouts):
        return None
    if form == "value":
        return {"list": layouts}
    entries = [dict(layout[form] if form == "dict" else enumerate(layout[form])) for layout in layouts]
    if any(entry.keys() != entries[0].keys() for entry in entries):
        return None
    items = {key: _merged([entry[key] for entry in entries]) for key in entries[0]}
    return None if None in items.values() else {form: list(items.items() if form == "dict" else items.values())}
