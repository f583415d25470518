"""Small models, and what retraining them on random halves of their data does to each query.

The linear datamodeling score (Park et al., 2023) is how well a half's summed scores rank that.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from sklearn.datasets import load_digits
from torch import Tensor, nn

from benchmarks.workloads import Batch

SAMPLES, BATCH = 1000, 50


@dataclass(frozen=True)
class Truth:
    members: Tensor  # (halves, samples of each)
    helped: Tensor  # (halves, queries): the mean over retrainings of what a helpful sample raises

    def datamodeling_score(self, scores: Tensor) -> float:
        predicted = scores.cpu().double().T[self.members].sum(1)
        a, b = (torch.tensor(rankdata(values.numpy(), axis=0)) for values in (predicted, self.helped))
        return float(F.cosine_similarity(a - a.mean(0), b - b.mean(0), dim=0).mean())


def halves(count: int) -> Tensor:
    return torch.rand(count, SAMPLES, generator=torch.Generator().manual_seed(1)).argsort(1)[:, : SAMPLES // 2]


def train_together(
    optimizer: torch.optim.Optimizer,
    loss_of_rows: Callable[[Tensor], Tensor],
    members: Tensor,
    epochs: int,
    random: torch.Generator,
) -> None:
    """One model for each row of `members`, each in its own order. The rate falls to zero in the second half."""
    rate = optimizer.param_groups[0]["lr"]
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - epoch / epochs))
        for rows in members.gather(1, torch.rand(members.shape, generator=random).argsort(1)).split(BATCH, 1):
            optimizer.zero_grad()
            loss_of_rows(rows).backward()
            optimizer.step()


class Digits:
    """scikit-learn's digits, and a 64-32-32-10 ReLU network. A helpful sample raises a query's margin."""

    def __init__(self, share_flipped: float = 0.0) -> None:
        digits, random = load_digits(), torch.Generator().manual_seed(0)
        order = torch.randperm(len(digits.data), generator=random)
        images, labels = torch.tensor(digits.data / 8 - 0.6).float()[order], torch.tensor(digits.target)[order]
        self.flipped = torch.randperm(SAMPLES, generator=random) < share_flipped * SAMPLES
        wrong = (labels[:SAMPLES] + torch.randint(1, 10, (SAMPLES,), generator=random)) % 10
        self.data: Batch = images[:SAMPLES], torch.where(self.flipped, wrong, labels[:SAMPLES])
        self.queries: Batch = images[-100:], labels[-100:]

    def model(self, seed: int) -> nn.Module:
        body: list[nn.Module] = []
        for weight, bias in self._trained(torch.arange(SAMPLES)[None], seed):
            layer = nn.Linear(*weight.shape[1:])
            layer.load_state_dict({"weight": weight[0].T, "bias": bias[0, 0]})
            body += [layer, nn.ReLU()]
        return nn.Sequential(*body[:-1]).eval()

    def truth(self) -> Truth:
        members, (x, y) = halves(128), self.queries
        x = x.expand(len(members), -1, -1)
        logits = torch.stack([self._logits(self._trained(members, 1000 + repeat), x) for repeat in range(10)]).detach()
        is_right = y[:, None] == torch.arange(10)
        margins = (logits * is_right).sum(-1) - logits.masked_fill(is_right, -torch.inf).logsumexp(-1)
        return Truth(members, margins.mean(0))

    def _trained(self, members: Tensor, seed: int) -> list[tuple[Tensor, Tensor]]:
        random, (x, y) = torch.Generator().manual_seed(seed), self.data

        def start(*shape: int, inputs: int) -> Tensor:
            return ((2 * torch.rand(len(members), *shape, generator=random) - 1) * inputs**-0.5).requires_grad_()

        def loss(rows: Tensor) -> Tensor:
            logits = self._logits(layers, x[rows]).flatten(0, 1)
            return F.cross_entropy(logits, y[rows].flatten(), reduction="sum") / rows.shape[1]

        layers = [(start(a, b, inputs=a), start(1, b, inputs=a)) for a, b in pairwise((64, 32, 32, 10))]
        optimizer = torch.optim.SGD([part for layer in layers for part in layer], 0.05, 0.9, weight_decay=1e-3)
        train_together(optimizer, loss, members, 30, random)
        return layers

    @staticmethod
    def _logits(layers: list[tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        for number, (weight, bias) in enumerate(layers):
            x = torch.baddbmm(bias, x.relu() if number else x, weight)
        return x


class SmallLanguageModel(nn.Module):
    """One block of causal attention, with its table of words tied to its head."""

    def __init__(self, words: int, length: int, width: int = 24) -> None:
        super().__init__()
        self.words = nn.Parameter(0.1 * torch.randn(words, width))
        self.positions = nn.Parameter(0.1 * torch.randn(length, width))
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.norm = nn.LayerNorm(width)
        self.register_buffer("mask", torch.full((length, length), -torch.inf).triu(1), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = F.embedding(ids, self.words) + self.positions
        query, key, value = self.attend(x).chunk(3, -1)
        x = x + self.project((query @ key.mT * x.shape[-1] ** -0.5 + self.mask).softmax(-1) @ value)
        return F.linear(self.norm(x + self.mlp(x)), self.words)


class Words:
    """Runs of 12 words from the language reference that comes with Python. A helpful one lowers a query's loss."""

    VOCABULARY, LENGTH = 128, 12

    def __init__(self) -> None:
        words = re.findall(r"[a-z]+|[.,]", " ".join(topics.values()).lower())
        numbers = {word: at + 1 for at, (word, _) in enumerate(Counter(words).most_common(self.VOCABULARY - 1))}
        runs = torch.tensor([numbers.get(word, 0) for word in words]).unfold(0, self.LENGTH, self.LENGTH).unique(dim=0)
        runs = runs[torch.randperm(len(runs), generator=torch.Generator().manual_seed(0))]
        self.data, self.queries = runs[:SAMPLES], runs[-40:]

    def model(self, seed: int) -> nn.Module:
        model = SmallLanguageModel(self.VOCABULARY, self.LENGTH).eval()
        weights = self._trained(torch.arange(SAMPLES)[None], seed)
        model.load_state_dict({name: weight[0] for name, weight in weights.items()})
        return model

    def truth(self) -> Truth:
        members = halves(64)
        queries = self.queries.expand(len(members), -1, -1)
        losses = [self._losses(self._trained(members, 1000 + repeat), queries).detach() for repeat in range(3)]
        return Truth(members, -torch.stack(losses).mean(0))

    def _trained(self, members: Tensor, seed: int) -> dict[str, Tensor]:
        """All start from the same weights, as in fine-tuning."""
        torch.manual_seed(0)
        start = SmallLanguageModel(self.VOCABULARY, self.LENGTH).state_dict()
        weights = {name: torch.stack([part] * len(members)).requires_grad_() for name, part in start.items()}
        optimizer = torch.optim.AdamW(weights.values(), 0.005, weight_decay=0.1)
        random = torch.Generator().manual_seed(seed)
        train_together(
            optimizer, lambda rows: self._losses(weights, self.data[rows]).mean(1).sum(), members, 12, random
        )
        return weights

    def _losses(self, weights: dict[str, Tensor], ids: Tensor) -> Tensor:
        """From (models, samples, length) to (models, samples)."""
        model = SmallLanguageModel(self.VOCABULARY, self.LENGTH)
        logits = torch.vmap(lambda own, ids: torch.func.functional_call(model, own, ids))(weights, ids)
        labels = F.pad(ids[..., 1:], (0, 1), value=-100)
        terms = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="none")
        return terms.view_as(ids).sum(2) / (self.LENGTH - 1)
