"""A multi-scale deep equilibrium classifier learns scikit-learn's digits."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from gradserve_layers import DEQ


class TwoScales(nn.Module):
    """A fine 8 × 8 map and a coarse 4 × 4 map, each updated from both."""

    def __init__(self, fine, coarse):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(fine, fine, 3, padding=1), nn.Conv2d(coarse, coarse, 3, padding=1)
        self.down, self.up = nn.Conv2d(fine, coarse, 2, stride=2), nn.Conv2d(coarse, 4 * fine, 1)

    def forward(self, z, x):
        fine, coarse = z
        return (
            torch.tanh(x[0] + 0.3 * (self.fine(fine) + F.pixel_shuffle(self.up(coarse), 2))),
            torch.tanh(x[1] + 0.3 * (self.coarse(coarse) + self.down(fine))),
        )


class Classifier(nn.Module):
    def __init__(self, fine=4, coarse=16):
        super().__init__()
        self.inject = nn.ModuleList([nn.Conv2d(1, fine, 3, padding=1), nn.Conv2d(1, coarse, 4, stride=2, padding=1)])
        self.deq = DEQ(TwoScales(fine, coarse), tol=1e-3)
        self.head = nn.Linear(coarse * 4 * 4, 10)

    def forward(self, images):
        _, coarse = self.deq(tuple(inject(images) for inject in self.inject))
        return self.head(coarse.flatten(1))


def main(epochs=3):
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 0.6
    labels = torch.tensor(digits.target)
    train, test = torch.randperm(len(labels)).split(1408)

    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for epoch in range(1, epochs + 1):
        for batch in train[torch.randperm(len(train))].split(64):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            # The penalty keeps the cell contracting, and so the solves short.
            (loss + 2 * model.deq.jacobian_penalty(probes=1)).backward()
            optimizer.step()
        report = model.deq.report
        print(
            f"epoch {epoch}: loss {loss.item():.3f}, "
            f"{report.forward.evaluations} evaluations forward and {report.backward.evaluations} backward"
        )

    with torch.no_grad():
        accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean().item()
    print(f"accuracy on {len(test)} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
