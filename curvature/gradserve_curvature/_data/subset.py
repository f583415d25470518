"""Some of a data set's samples, from all over it: data is often sorted by class or by source."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gradserve_curvature._data.cuts import count_samples, possible_cuts
from gradserve_curvature._tensors.trees import Tree


@dataclass(frozen=True)
class Subset:
    """Whole batches, and evenly spaced samples of one more. It reads `batches` again for each pass."""

    batches: Iterable[Tree]
    taken: dict[int, int]  # how many samples, by the batch's number
    of_samples: int

    @classmethod
    def of(cls, batches: Iterable[Tree], most: int, seed: int) -> "Subset":
        counts = [count_samples(batch) for batch in batches]
        taken = {}
        for number in random.Random(seed).sample(range(len(counts)), len(counts)):
            if most > 0:
                taken[number] = min(most, counts[number])
                most -= counts[number]
        return cls(batches, taken, sum(counts))

    def __len__(self) -> int:
        return len(self.taken)

    def __iter__(self) -> Iterator[Tree]:
        for number, batch in enumerate(self.batches):
            if number in self.taken:
                yield _thinned(batch, self.taken[number])


def _thinned(batch: Tree, count: int) -> Tree:
    cut = next(possible_cuts(batch), None)
    if cut is None or count >= cut.samples:
        return batch
    step = cut.samples // count
    return cut.take(batch, range(0, step * count, step))
