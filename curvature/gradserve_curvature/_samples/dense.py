"""Each sample's whole gradient, for any model: by the layers' formulas where they are proven, and else one by one."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from gradserve_curvature._samples.gradients import SampleGradients, Seed
from gradserve_curvature._samples.proof import ProvenGradients, UnprovenError
from gradserve_curvature._samples.unit_seeds import seed_for_proof
from gradserve_curvature._samples.uses import Graph
from gradserve_curvature._tensors.flat import columns_by_name, zero_rows


class DenseGradients:
    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        self._model, self._parameters = model, parameters
        self._proven: ProvenGradients | None = ProvenGradients(model, parameters)

    def prepare(self, outputs: Sequence[Tensor], count: int, batch: int) -> None:
        """Before a batch's seeds."""
        self._batch = batch
        self._whole_model = self._model if Graph(outputs).has_custom_nodes else None
        self._by_formulas(seed_for_proof(outputs, count))

    def __call__(self, seed: Seed) -> Tensor:
        """Shaped (samples, size)."""
        rows, gradients = zero_rows(seed.count, self._parameters), self._by_formulas(seed)
        columns = dict(zip(self._parameters.values(), columns_by_name(rows, self._parameters).values(), strict=True))
        if gradients is not None:
            for parameter, column in columns.items():
                for samples, dense in gradients.dense(parameter):
                    column[samples] = dense
            return rows
        for sample in range(seed.count):
            alone = seed.scaled(torch.arange(seed.count, device="cpu") == sample)
            for parameter, gradient in alone.pull_back((), list(columns), self._whole_model).items():
                columns[parameter][sample] = gradient.flatten()
        return rows

    def _by_formulas(self, seed: Seed) -> SampleGradients | None:
        try:
            return None if self._proven is None else self._proven(seed, self._batch)
        except UnprovenError:
            self._proven = None
            return None
