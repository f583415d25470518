"""Derivatives by the input: each batch has its own rows of one tensor that joins the batches on axis 0."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradserve_curvature._data.batches import Batch
from gradserve_curvature._errors import DataError, listed
from gradserve_curvature._tensors.state import State
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._tensors.trees import Tree, describe, leaves, map_leaves, shaped_like


def track_input(batch: Batch) -> dict[str, Tensor]:
    """The floating-point tensors of the input, by path. The model gets copies, which it may change in place."""
    tracked = {path: x.requires_grad_() for path, x in leaves(batch.input) if x.is_floating_point() or x.is_complex()}
    if not tracked:
        raise DataError(
            f"The input is {describe(batch.input)}, with no floating-point tensor: integers have no derivative.",
            "Use wrt='params', or send floating-point inputs, such as embeddings in place of token ids.",
            expected="floats",
        )
    batch.input = map_leaves(lambda path, tensor: tensor.clone() if path in tracked else tensor, batch.input)
    return tracked


@dataclass(eq=False)
class JoinedInputs(State):
    """Collects each batch's derivative by its input. A tensor with no axes counts as one row, among several batches."""

    nesting: Tree = None
    shapes: dict[str, torch.Size] = field(default_factory=dict)  # of a sample
    pieces: dict[str, list[tuple[Tensor, float]]] = field(default_factory=dict)  # rows, and their scale
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)

    def expect(self, batch: Batch, tracked: dict[str, Tensor]) -> None:
        self._check_shapes({path: tensor.shape[1:] for path, tensor in tracked.items()})
        if self.nesting is None:
            self.nesting = shaped_like(batch.input, dict.fromkeys(tracked, torch.empty(0)))

    def merge(self, later: "JoinedInputs") -> None:
        if later.shapes:
            self._check_shapes(later.shapes)
            self.nesting = later.nesting
        for path, pieces in later.pieces.items():
            self.pieces.setdefault(path, []).extend(pieces)
        self.dtypes |= later.dtypes
        self.reached |= later.reached

    def _check_shapes(self, shapes: dict[str, torch.Size]) -> None:
        if self.shapes and shapes != self.shapes:
            raise DataError(
                f"Derivatives by the input join the batches on axis 0, but a sample has shape {_shown(shapes)} here "
                f"and {_shown(self.shapes)} in the first batch.",
                "Pad the inputs to one shape, or send these batches separately.",
            )
        self.shapes = shapes

    def add(
        self,
        tracked: dict[str, Tensor],
        terms: list[Tensor | None],
        scale: float,
        stack: int | None,
        repeated: frozenset[str],
    ) -> None:
        """The `repeated` inputs are those of the last call again, so their terms add up in the same rows."""
        axes = () if stack is None else (stack,)
        for (path, tensor), term in zip(tracked.items(), terms, strict=True):
            if term is not None:
                self.reached.add(path)
            term = tensor.new_zeros((*axes, *tensor.shape)) if term is None else term
            # Off the device, whose memory then does not grow with the data.
            pieces = self.pieces.setdefault(path, [])
            self.dtypes[path] = term.dtype
            if path in repeated:
                total, factor = pieces.pop()
                pieces.append((widened(total) * factor + widened(term.cpu()) * scale, 1.0))
            else:
                pieces.append((term.cpu(), scale))

    def divided_by(self, divisor: float, stack: int | None) -> dict[str, Tensor]:
        axis, joined = 0 if stack is None else 1, {}
        for path, pieces in self.pieces.items():
            for at, (piece, scale) in enumerate(pieces):
                pieces[at] = (widened(piece) * (scale / divisor)).to(self.dtypes[path]), divisor
            rows = [piece for piece, _ in pieces]
            joined[path] = (
                rows[0] if len(rows) == 1 else (torch.cat if rows[0].ndim > axis else torch.stack)(rows, axis)
            )
        return joined


class InputVector:
    """A vector shaped like the joined inputs, handed out batch by batch."""

    def __init__(self, vector: Tree, first_batch: dict[str, Tensor]) -> None:
        self.parts = {path: tensor.detach() for path, tensor in leaves(vector)}
        if len(self.parts) == len(first_batch) == 1:  # one tensor, whatever it is called
            self.parts = dict(zip(first_batch, self.parts.values(), strict=True))
        if self.parts.keys() != first_batch.keys():
            raise DataError(
                f"input_vector is {describe(vector)}, but the input's float tensors are {listed(first_batch)}.",
                "Nest input_vector as the input is nested, leaving out the integer tensors.",
            )
        if scalars := [path or "input" for path, tensor in first_batch.items() if not tensor.ndim]:
            raise DataError(f"{listed(scalars)} in the input has no axis of samples.", "Give it one, of length 1.")
        path, first = next(iter(first_batch.items()))
        self.stack = self.parts[path].shape[0] if self.parts[path].ndim == first.ndim + 1 else None
        self._axis = 0 if self.stack is None else 1
        self._used = dict.fromkeys(self.parts, 0)

    def take(self, tracked: dict[str, Tensor], recurring: frozenset[str]) -> list[Tensor]:
        """The rows of the `recurring` inputs are handed out again at the next call."""
        taken = []
        for path, tensor in tracked.items():
            part, start = self.parts[path], self._used[path]
            self._used[path] += len(tensor)
            if self.stack is None:
                rows, expected = part[start : self._used[path]] if part.ndim else part, tuple(tensor.shape)
            else:
                rows = part[:, start : self._used[path]] if part.ndim > 1 else part
                expected = (self.stack, *tensor.shape)
            if rows.shape != expected:
                raise self._misfit(path, f"(at least {self._used[path]}, {', '.join(map(str, tensor.shape[1:]))})")
            if path in recurring:
                self._used[path] = start
            taken.append(rows.to(tensor.device, tensor.dtype))
        return taken

    def check_used_up(self) -> None:
        for path, part in self.parts.items():
            if part.shape[self._axis] != self._used[path]:
                raise self._misfit(path, str((self._used[path], *part.shape[self._axis + 1 :])))

    def _misfit(self, path: str, expected: str) -> DataError:
        shape = tuple(self.parts[path].shape)
        return DataError(
            f"input_vector{f'/{path}' if path else ''} has shape {shape}, but the inputs join to shape {expected}.",
            "Shape it like all the batches' inputs, joined on axis 0. Stack several vectors on a new first axis.",
            found=list(shape),
        )


def _shown(shapes: dict[str, torch.Size]) -> str:
    return ", ".join(f"{path} {tuple(shape)}".strip() for path, shape in shapes.items())
