"""The ways in which a batch's tensors may hold its samples. Only a trial can tell which is right."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, pairwise

import torch
from torch import Tensor

from gradserve_common.batches.reading import TARGET_ALIASES
from gradserve_curvature._data.batches import Batch, lengths
from gradserve_curvature._tensors.trees import Tree, leaves, map_leaves


@dataclass(frozen=True)
class Cut:
    samples: int
    paths: frozenset[str]
    """The tensors whose first axis runs over the samples, with equally many rows for each. The rest go whole."""

    def take(self, sent: Tree, chosen: range) -> Tree:
        """A batch of the chosen samples. Neighbours are a view, and cost no memory."""

        def rows(path: str, tensor: Tensor) -> Tensor:
            if path not in self.paths:
                return tensor
            by_sample = torch.unflatten(tensor, 0, (self.samples, len(tensor) // self.samples))
            return by_sample[chosen.start : chosen.stop : chosen.step].flatten(0, 1)

        return map_leaves(rows, sent)

    def pieces(self, count: int) -> list[range]:
        count = min(count, self.samples)
        return [range(a, b) for a, b in pairwise(at * self.samples // count for at in range(count + 1))]

    def dealt(self, count: int) -> list[range]:
        """Pieces dealt like cards, in which samples have other neighbours."""
        return [range(at, self.samples, count) for at in range(min(count, self.samples))]

    def whole_inputs(self, batch: Batch) -> frozenset[str]:
        """The paths within the input of the tensors that every piece gets whole."""
        in_sent = leaves(batch.input, "" if batch.input_key is None else str(batch.input_key))
        pairs = zip(leaves(batch.input), in_sent, strict=True)
        return frozenset(path for (path, _), (full, _) in pairs if full not in self.paths)


def count_samples(sent: Tree) -> int:
    """The likeliest number of samples in a batch.

    Args:
        sent: A tensor, a mapping or `(input, target)`.

    Examples:
        >>> count_samples((torch.zeros(8, 3), torch.zeros(8)))
        8
    """
    return next(iter(_sample_counts(sent)), 1)


def may_be_one_sample(sent: Tree) -> bool:
    return 1 in _sample_counts(sent)


def possible_cuts(sent: Tree) -> Iterator[Cut]:
    """The likeliest first. A length may fit by chance, as that of a square attention mask does."""
    sizes = {path: len(tensor) for path, tensor in leaves(sent) if tensor.ndim and len(tensor)}
    counts = [count for count in _sample_counts(sent) if count > 1]
    for left_whole in range(3):
        for count in counts:
            fitting = [path for path, size in sizes.items() if size % count == 0]
            if left_whole < len(fitting):
                for whole in combinations(reversed(fitting), left_whole):
                    yield Cut(count, frozenset(fitting).difference(whole))


def _sample_counts(sent: Tree) -> list[int]:
    """The lengths of the inputs: first those that the target's is a multiple of, then the commonest."""
    inputs: Tree = sent
    target: Tree = None
    if isinstance(sent, Mapping):
        target = {key: item for key, item in sent.items() if str(key).lower() in TARGET_ALIASES}
        inputs = {key: item for key, item in sent.items() if key not in target}
    elif isinstance(sent, tuple | list):
        inputs, target = sent[:1], sent[1:]
    counts, rows = Counter(size for size in lengths(inputs) if size), lengths(target)
    return sorted(
        counts, key=lambda count: (any(size % count for size in rows), count == 1, count not in rows, -counts[count])
    )
