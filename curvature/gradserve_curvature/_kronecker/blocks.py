"""Which parameters share a block, and their gradients as that block's matrices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._samples.gradients import SampleGradients
from gradserve_curvature._samples.terms import Convolved, Form, Lookup, Outer, Term
from gradserve_curvature._samples.uses import Use

WIDEST_BASIS = 16_384  # a wider side, such as a vocabulary, stays diagonal: 50,257² floats are 10 GB

Part = Outer | Lookup | Tensor
"""Of some samples' gradients, with δ's side first and the bias as a last column. A tensor is the matrices."""


@dataclass(frozen=True)
class Block:
    weight: str
    bias: str | None
    form: Form
    rotates: tuple[bool, bool]
    """Whether δ's side and a's side have a basis of their own."""

    @property
    def names(self) -> list[str]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    @property
    def shape(self) -> tuple[int, int, int]:
        left, right = self.form.sides
        return self.form.groups, left, right + (self.bias is not None)

    def described(self) -> tuple[Any, ...]:
        """As plain values."""
        return self.weight, self.bias, tuple(self.form), self.rotates

    @classmethod
    def from_described(
        cls, weight: str, bias: str | None, form: tuple[Any, ...], rotates: tuple[bool, bool]
    ) -> "Block":
        return cls(weight, bias, Form(*form), rotates)

    def joined(self, stacks: Mapping[str, Tensor]) -> Tensor:
        """From (k, entries) for each of its parameters to (k, *shape)."""
        matrices = self.form.matrices(stacks[self.weight])
        if self.bias is None:
            return matrices
        return torch.cat([matrices, stacks[self.bias].reshape(*matrices.shape[:-1], 1)], -1)

    def split(self, matrices: Tensor) -> dict[str, Tensor]:
        """The inverse of `joined`."""
        if self.bias is None:
            return {self.weight: self.form.flat(matrices)}
        return {self.weight: self.form.flat(matrices[..., :-1]), self.bias: matrices[..., -1].flatten(1)}

    def parts(
        self, gradients: SampleGradients, parameters: Mapping[str, Tensor], *, sides_apart: bool = False
    ) -> Iterator[tuple[slice, list[Part]]]:
        """Some samples at a time, and what their gradients are the sum of. Nothing if the block is not reached.

        Unless its `sides_apart` are needed, a convolution with many positions comes as its matrices.
        """
        weight, bias = parameters[self.weight], None if self.bias is None else parameters[self.bias]
        uses, shifts = gradients.live_uses(weight), [] if bias is None else gradients.live_uses(bias)
        if not uses and not shifts:
            return
        for samples in gradients.chunks(weight, as_patches=sides_apart):
            parts, lone_shifts = [], {shift.place: shift for shift in shifts if shift.is_direct}
            for use in uses:
                term = gradients.term(weight, use, samples)
                if isinstance(term, Convolved) and (sides_apart or term.left.shape[2] < term.form.rows):
                    term = term.outer()
                is_own_form = isinstance(term, Outer | Convolved) and term.form == self.form
                places = [place for place in gradients.graph.shifts_of(use) if is_own_form and place in lone_shifts]
                parts.append(self._part(term, has_bias=bool(places and lone_shifts.pop(places[0]))))
            for shift in [*lone_shifts.values(), *(shift for shift in shifts if not shift.is_direct)]:
                assert bias is not None
                column = gradients.term(bias, shift, samples).dense().reshape(-1, *self.shape[:2], 1)
                parts.append(F.pad(column, (self.shape[2] - 1, 0)))
            yield samples, _with_outers_joined(parts)

    def _part(self, term: Term, *, has_bias: bool) -> Part:
        def with_column(tensor: Tensor) -> Tensor:
            return tensor if self.bias is None else _with_last_column(tensor, float(has_bias))

        if isinstance(term, Convolved) and has_bias:
            return torch.cat([self.form.matrices(term.dense()), term.left.sum(2)[..., None]], -1)
        if isinstance(term, Outer) and term.form == self.form._replace(is_transposed=not self.form.is_transposed):
            term = Outer(term.right, term.left, self.form)  # the decoder of a tied autoencoder
        is_usable = isinstance(term, Outer) or (isinstance(term, Lookup) and not self.rotates[0])
        if is_usable and isinstance(term, Outer | Lookup) and term.form == self.form:
            return replace(term, right=with_column(term.right))
        return with_column(self.form.matrices(term.dense()))


def _with_last_column(tensor: Tensor, value: float) -> Tensor:
    """In the tensor's own order in memory, in which copying is quickest."""
    column = tensor.new_full((*tensor.shape[:-1], 1), value)
    return torch.cat([tensor, column], -1) if tensor.stride(-1) == 1 else torch.cat([tensor.mT, column.mT], -2).mT


def _with_outers_joined(parts: list[Part]) -> list[Part]:
    """The uses of a layer that runs several times are only more positions."""
    outers = [part for part in parts if isinstance(part, Outer)]
    if len(outers) < 2:
        return parts
    left, right = torch.cat([outer.left for outer in outers], 2), torch.cat([outer.right for outer in outers], 2)
    return [Outer(left, right, outers[0].form), *(part for part in parts if not isinstance(part, Outer))]


def find_blocks(gradients: SampleGradients, parameters: Mapping[str, Tensor]) -> list[Block]:
    """As this batch uses the parameters. A block suits any other use too, only less closely."""
    shifts = {
        use.place: name
        for name, parameter in parameters.items()
        for use in gradients.live_uses(parameter)
        if use.is_direct and parameter.ndim == 1
    }
    blocks: dict[str, Block] = {}
    joined: set[str] = set()
    for name, parameter in parameters.items():
        uses = [use for use in gradients.live_uses(parameter) if use.is_direct and parameter.ndim > 1]
        block = _block_of(name, parameter, gradients, uses)
        biases = [shifts[place] for use in uses for place in gradients.graph.shifts_of(use) if place in shifts]
        if biases and biases[0] not in joined and parameters[biases[0]].numel() == block.shape[0] * block.shape[1]:
            block = replace(block, bias=biases[0])
            joined.add(biases[0])
        blocks[name] = block
    return [block for name, block in blocks.items() if name not in joined]


def _block_of(name: str, parameter: Tensor, gradients: SampleGradients, uses: Sequence[Use]) -> Block:
    terms = [gradients.term(parameter, use, slice(0, 1)) for use in uses]
    sizes = [size for size in parameter.shape if size > 1]
    forms = [term.form for term in terms if isinstance(term, Outer | Convolved | Lookup)]
    if not forms and len(sizes) < 2:
        return Block(name, None, Form(1, 1, parameter.numel()), (False, False))
    form = forms[0] if forms else Form(1, sizes[0], parameter.numel() // sizes[0])
    left, right = form.sides
    is_table = any(isinstance(term, Lookup) for term in terms)
    return Block(name, None, form, (1 < left <= WIDEST_BASIS and not is_table, right <= WIDEST_BASIS))
