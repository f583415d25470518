"""kronfluence's factors and scores, for a model with cross-entropy."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.workloads import Batch


class Classifying(Task):
    def __init__(self, layers: Sequence[str] | None, by_margin: bool) -> None:
        self._layers, self._by_margin = layers, by_margin

    def compute_train_loss(self, batch: Batch, model: nn.Module, sample: bool = False) -> Tensor:
        logits, labels = model(batch[0]), batch[1].flatten()
        if sample:
            labels = torch.multinomial(logits.detach().softmax(-1), 1).flatten()
        return F.cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch: Batch, model: nn.Module) -> Tensor:
        if not self._by_margin:
            return self.compute_train_loss(batch, model)
        logits = model(batch[0])
        is_right = F.one_hot(batch[1], logits.shape[1]).bool()
        return (logits.masked_fill(is_right, -torch.inf).logsumexp(1) - logits[is_right]).sum()

    def get_influence_tracked_modules(self) -> list[str] | None:
        return None if self._layers is None else list(self._layers)


def scores(
    model: nn.Module,
    data: Batch,
    queries: Batch,
    batch_size: int,
    *,
    layers: Sequence[str] | None = None,
    by_margin: bool = False,
    damping: float | None = None,
) -> Tensor:
    """With no `damping`, it takes a tenth of each layer's mean eigenvalue."""
    task, samples, asked = Classifying(layers, by_margin), TensorDataset(*data), TensorDataset(*queries)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=FutureWarning):
        analyzer = Analyzer(
            "peer",
            prepare_model(copy.deepcopy(model), task),
            task,
            cpu=not data[0].is_cuda,
            log_level=logging.ERROR,
            disable_tqdm=True,
            output_dir=folder,
        )
        analyzer.fit_all_factors("factors", samples, batch_size, factor_args=FactorArguments())
        analyzer.compute_pairwise_scores(
            "scores", "factors", asked, samples, len(asked), batch_size, score_args=ScoreArguments(damping)
        )
        return analyzer.load_pairwise_scores("scores")["all_modules"].cpu()
