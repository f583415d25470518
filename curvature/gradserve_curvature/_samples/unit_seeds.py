"""The seeds that give a Jacobian's rows: one backward pass for each entry of a sample's output."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradserve_curvature._data.sample_rows import rows_of_samples
from gradserve_curvature._samples.gradients import Seed


def unit_seeds(output: Tensor, count: int) -> Iterator[Seed]:
    for entry in range(rows_of_samples(output, count).shape[1]):
        unit = output.new_zeros(count, output.numel() // count)
        unit[:, entry] = 1
        yield Seed([output], [unit.view(output.shape)], count)


def seed_for_proof(outputs: Sequence[Tensor], count: int) -> Seed:
    """What is proven for it holds for every other seed. A unit seed would show only the layers behind one entry."""
    return Seed(outputs, [fixed_noise(output) for output in outputs], count)


def fixed_noise(like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(like.shape, generator=generator, device="cpu").to(like.dtype).to(like.device)
