"""Learn a curve's knots and values through interp1d: the share of malignant tumours by cell radius.

The data are the 569 cases of the Wisconsin breast cancer set, which comes with scikit-learn.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn

from gradserve_layers import interp1d


class Curve(nn.Module):
    def __init__(self, knots: Tensor) -> None:
        super().__init__()
        self.low, self.high = knots[0].item(), knots[-1].item()
        self.widths = nn.Parameter(knots.diff().log())
        self.values = nn.Parameter(torch.zeros_like(knots))

    def knots(self) -> Tensor:
        """Sums of positive widths, so that no step of training can unsort them."""
        return self.low + (self.high - self.low) * F.pad(self.widths.softmax(0).cumsum(0), (1, 0))

    def forward(self, x: Tensor) -> Tensor:
        return interp1d(self.knots(), self.values, x, extrapolate="clamp")


def fit(x: Tensor, y: Tensor, knots: int) -> Curve:
    curve = Curve(x.quantile(torch.linspace(0, 1, knots)))
    optimizer = torch.optim.Adam(curve.parameters(), lr=0.02)
    for _ in range(300):
        optimizer.zero_grad()
        F.mse_loss(curve(x), y).backward()
        optimizer.step()
    return curve


def main() -> tuple[float, float]:
    cases = load_breast_cancer()
    x = torch.tensor(cases.data[:, list(cases.feature_names).index("worst radius")], dtype=torch.float32)
    y = torch.tensor(cases.target_names[cases.target] == "malignant", dtype=torch.float32)
    held_out = torch.arange(len(x)) % 3 == 0
    curve, line = (fit(x[~held_out], y[~held_out], knots) for knots in (5, 2))
    for knot, value in zip(curve.knots().tolist(), curve.values.tolist(), strict=True):
        print(f"knot at radius {knot:5.2f}: {value:5.2f}")
    curve_error, line_error = (F.mse_loss(it(x[held_out]), y[held_out]).item() for it in (curve, line))
    print(f"Mean squared error on held-out cases: {curve_error:.3f}, and {line_error:.3f} for a straight line")
    return curve_error, line_error


if __name__ == "__main__":
    main()
