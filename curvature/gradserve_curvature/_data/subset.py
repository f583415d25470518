"""Some of a data set's samples, from all over it: data is often sorted by class or by source."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gradserve_curvature._data.cuts import count_samples, possible_cuts
from gradserve_curvature._tensors.journal import Division
from gradserve_curvature._tensors.trees import Tree


@dataclass(frozen=True)
class Subset:
    """Whole batches, and evenly spaced samples of one more. It reads `batches` again for each pass."""

    batches: Iterable[Tree]
    taken: dict[int, int]  # how many samples, by the batch's number
    of_samples: int
    first_batch: int  # the number of its first among those of all the shares

    @classmethod
    def of(
        cls, batches: Iterable[Tree], most: int, seed: int, first_batch: int = 0, division: Division | None = None
    ) -> "Subset":
        """With a `division`, these are a share of the data set, and this is their part of its subset."""
        gathered = _Counts()

        def count() -> None:
            gathered.merge({first_batch: [count_samples(batch) for batch in batches]})

        division = division or Division()
        by_share = division.total(f"counts {division.layout}", gathered, count, gathered.value)
        places = [(start, number) for start in sorted(by_share) for number in range(len(by_share[start]))]
        taken = {}
        for start, number in random.Random(seed).sample(places, len(places)):
            if most > 0:
                taken[start, number] = min(most, by_share[start][number])
                most -= by_share[start][number]
        own = {number: samples for (start, number), samples in taken.items() if start == first_batch}
        before = sum(start < first_batch for start, _ in taken)
        return cls(batches, own, sum(map(sum, by_share.values())), min(by_share) + before)

    def __len__(self) -> int:
        return len(self.taken)

    def __iter__(self) -> Iterator[Tree]:
        for number, batch in enumerate(self.batches):
            if number in self.taken:
                yield _thinned(batch, self.taken[number])


class _Counts:
    """Of each batch's samples, by the number of its share's first batch."""

    def __init__(self) -> None:
        self._by_share: dict[int, list[int]] = {}

    def value(self) -> dict[int, list[int]]:
        return self._by_share

    def merge(self, later: dict[int, list[int]], /) -> None:
        self._by_share |= later


def _thinned(batch: Tree, count: int) -> Tree:
    cut = next(possible_cuts(batch), None)
    if cut is None or count >= cut.samples:
        return batch
    step = cut.samples // count
    return cut.take(batch, range(0, step * count, step))
