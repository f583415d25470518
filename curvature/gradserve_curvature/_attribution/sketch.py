"""Whitened gradients in a few thousand numbers, whose products estimate the scores without bias.

Both sides of a score are divided by √(Λ + damping) in the block's basis. Projecting first, or whitening only the query,
would leave the estimate's noise with the largest directions of the gradient. Entry (r, c) is then added, with the sign
s(r)·s′(c), to the number h(r) + h′(c) (Pham and Pagh, 2013). That costs one addition for each entry.
"""

import numpy as np
import torch
from torch import Tensor

from gradserve_curvature._kronecker.ekfac import EKFAC
from gradserve_curvature._kronecker.factors import BlockFactors
from gradserve_curvature._samples.gradients import SampleGradients
from gradserve_curvature._tensors.flat import columns_by_name, rows_at_once


class Sketch:
    def __init__(self, ekfac: EKFAC, dimensions: int, seed: int) -> None:
        self._ekfac, self._dimensions, self._seed = ekfac, dimensions, seed

    def of_samples(self, gradients: SampleGradients) -> Tensor:
        sketches = self._zeros(gradients.count)
        for number, fitted in enumerate(self._ekfac.blocks):
            places, weights = self._hashed(number, fitted)
            for samples, parts in fitted.block.parts(gradients, self._ekfac.parameters):
                sketches[samples].index_add_(
                    1, places, fitted.basis.gradients(parts).mul_(weights).flatten(1).to(sketches)
                )
        return self._folded(sketches)

    def of_rows(self, rows: Tensor) -> Tensor:
        sketches, columns = self._zeros(len(rows)), columns_by_name(rows, self._ekfac.parameters)
        for number, fitted in enumerate(self._ekfac.blocks):
            places, weights = self._hashed(number, fitted)
            for some in rows_at_once(len(rows), len(places)):
                matrices = fitted.block.joined({name: columns[name][some] for name in fitted.block.names}).to(weights)
                sketches[some].index_add_(1, places, (fitted.basis.into(matrices) * weights).flatten(1).to(sketches))
        return self._folded(sketches)

    def _hashed(self, number: int, fitted: BlockFactors) -> tuple[Tensor, Tensor]:
        """Stored indexes rest on these numbers. NumPy promises that PCG64's raw stream never changes."""
        groups, rows, columns = fitted.block.shape
        raw = np.random.PCG64([self._seed, number]).random_raw(groups * rows + columns)
        drawn = torch.from_numpy((raw >> np.uint64(1)).astype(np.int64)).to(fitted.eigenvalues.device)
        places, signs = drawn // 2 % self._dimensions, 1 - 2 * (drawn % 2)
        weights = (fitted.eigenvalues + self._ekfac.damping).rsqrt_()
        weights.mul_(signs[columns:].view(groups, rows, 1).to(weights)).mul_(signs[:columns].to(weights))
        return (places[columns:, None] + places[:columns]).flatten().to(self._ekfac.device), weights

    def _zeros(self, count: int) -> Tensor:
        """Twice as long, so that no entry's place needs a remainder."""
        return torch.zeros(count, 2 * self._dimensions, dtype=self._ekfac.dtype, device=self._ekfac.device)

    def _folded(self, sketches: Tensor) -> Tensor:
        return sketches[:, : self._dimensions] + sketches[:, self._dimensions :]
