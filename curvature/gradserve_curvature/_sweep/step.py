"""What a pass over the data hands to the rule that computes from each batch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from gradserve_curvature._autograd.whole_trial import Moved
from gradserve_curvature._data.batches import Batch
from gradserve_curvature._tensors.trees import Tree

Around = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Step:
    """One batch's loss, with its graph."""

    index: int  # of the batch in the data, which seeds its random numbers
    loss: Tensor
    variables: list[Tensor]  # the chosen parameters, then `inputs`
    inputs: dict[str, Tensor]
    rerun: Callable[[], object]  # computes the same loss again
    scale: float  # what the loss is multiplied by in the sum over batches
    batch: Batch
    output: Tree = None  # `Term.output`, if the rule `reads_output`. A gradient lets it go, to save its memory.
    recurring: frozenset[str] = frozenset()  # the inputs that the next piece of this batch has too
    is_trial: bool = False  # its result is compared and dropped, so it must use nothing up
    retain_graph: bool = True  # False if only one vector is multiplied, which may free the graph as it goes
    moved: Moved | None = None  # computes the loss again beside this point
    metrics: Mapping[str, float] = field(default_factory=dict)


class Rule(Protocol):
    """What to compute from each batch."""

    title: str  # for messages
    order: int
    reads_output: bool

    @property
    def stack(self) -> int | None:
        """The length of the results' extra first axis, if they have one. Known after the first batch."""

    def __call__(self, step: Step) -> list[Tensor | None]:
        """A tensor for each of the step's variables, or None for one that the loss does not reach."""
