"""What a fit or a scoring may use, none of which changes its answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._sweep.visiting import Stages
from gradserve_curvature._tensors.free_memory import free_memory
from gradserve_curvature._tensors.journal import Division, Gathering
from gradserve_curvature._tensors.shelf import Shelf

T = TypeVar("T")
_SHARE_OF_FREE_MEMORY = 0.4


@dataclass(frozen=True)
class Resources:
    """What `factors`, `attribution`, `self_influence` and `index` may use.

    Args:
        memory_budget: The bytes to hold in factors and queries, beside the model and one batch's graph. What does not
            fit is done in groups, with more passes over the data. By default a share of the device's free memory.
        shelf: Where finished factors and an index's rows are kept.
        progress: Is told what is being counted, how many are done, and how many there are.
        division: How a job saves the work, and shares it among processes.

    Examples:
        >>> loss = DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse")
        >>> fitted = factors(loss, resources=Resources(memory_budget=2**30, progress=print))
        batches for the bases 1 1
        bases 1 1
        batches for the eigenvalues 1 1
    """

    memory_budget: int | None = None
    shelf: Shelf = field(default_factory=Shelf)
    progress: Stages | None = None
    division: Division = field(default_factory=Division)

    def total(
        self,
        name: str,
        gathering: Gathering,
        add: Callable[[Bookmark], object],
        finish: Callable[[], T],
        *,
        is_last: bool = False,
    ) -> T:
        """As `Division.total`, for a pass that keeps its place with the bookmark."""

        def add_own() -> None:
            add(Bookmark(self.division.journal, self.division.of_share(name), gathering))

        return self.division.total(name, gathering, add_own, finish, is_last=is_last)

    def budget(self, of: DataLoss) -> int:
        if self.memory_budget is not None:
            return self.memory_budget
        return int(_SHARE_OF_FREE_MEMORY * free_memory(next(iter(of.parameters.values())).device))

    def report(self, stage: str, done: int, total: int) -> None:
        if self.progress is not None:
            self.progress(stage, done, total)
