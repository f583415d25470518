"""Layers whose second derivative is cheaper than the one that torch derives.

A product on a kept graph is two passes. The first runs through the nodes that the gradient made, and carries tangents
ẋ from the input towards the loss. The second runs back through the forward pass's own nodes. So a rule is a pair of
Functions, the layer and its gradient, and the gradient's backward is the tangent pass. In the formulas, g is the
gradient at a layer's output, and a dot marks a tangent.
"""

from gradserve_curvature._rules.crossings import Crossings
from gradserve_curvature._rules.mode import RunAgain, SecondOrderRules, Tuning

__all__ = ["Crossings", "RunAgain", "SecondOrderRules", "Tuning"]
