"""Layers y = B(x, w) + b, with B linear in x and in w.

Then ẏ = B(ẋ, w) + B(x, ẇ) + ḃ, and the second derivatives by x and w are the layer's own gradient at (ẋ, ẇ).
"""

from torch import Tensor

from gradserve_curvature._rules.rule import Rule, Tensors, Wanted


class Bilinear(Rule):
    """The inputs are x, w and b, and `gradient` reads the values of x only for w, and of w only for x."""

    crosses = True  # whether a product has the second derivatives by x and w

    def added(self, y: Tensor, x: Tensor, w: Tensor) -> Tensor:
        """y += B(x, w)"""
        return y.add_(self.formula(x, w, None))

    def product(self, tangents: Tensors, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (x, w, _), (dx, dw, db) = inputs, tangents
        dx = None if dx is None else self.prepared(dx)
        dy = None
        if wanted[0]:
            pairs = [(a, b) for a, b in ((dx, w), (x, dw)) if a is not None and b is not None]
            dy = self.formula(*(pairs[0] if pairs else (x, w.new_zeros(w.shape))), db)
            if len(pairs) == 2:
                dy = self.added(dy, x, dw)
        crossed = wanted[1] and dw is not None, wanted[2] and dx is not None, False
        if not (self.crosses and any(crossed)):
            return dy, None, None, None
        by_x, by_w, _ = self.gradient(g, (x if dx is None else dx, w if dw is None else dw, None), (), crossed)
        return dy, by_x if crossed[0] else None, by_w if crossed[1] else None, None
