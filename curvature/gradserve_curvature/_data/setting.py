"""How a model is run over a data set, with or without a loss."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from gradserve_curvature._data.batches import BatchReader
from gradserve_curvature._tensors.randomness import reseed
from gradserve_curvature._tensors.trees import Tree


@dataclass(frozen=True, eq=False, repr=False)
class Setting:
    model: nn.Module
    batches: Iterable[Tree]
    parameters: dict[str, Tensor]
    """The chosen ones, by their names in `named_parameters()`."""
    reader: BatchReader
    seed: int
    first_batch: int
    keep_generators: bool
    device: torch.device | None
    dtype: torch.dtype | None
    autocast: torch.dtype | None

    def reseed(self, index: int) -> None:
        """Start the random numbers of the batch at `index`."""
        reseed(self.device, self.seed, self.first_batch + index)


def placement(
    model: nn.Module, device: torch.device | str | None, dtype: torch.dtype | None
) -> tuple[torch.device | None, torch.dtype | None]:
    """Where batches go, and what their floats become: as asked, or else as the model's first weight."""
    weight = next((tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()), None)
    if weight is not None:
        device, dtype = weight.device if device is None else device, dtype or weight.dtype
    return None if device is None else torch.device(device), dtype
