"""Networks that rebuild their activations in the backward pass (Gomez et al. 2017, arXiv:1707.04585)."""

from gradserve_layers._reversible.couplings import AdditiveCoupling, AffineCoupling
from gradserve_layers._reversible.invertibility import Invertibility, is_invertible
from gradserve_layers._reversible.multiscale import OnFirst, SplitOff
from gradserve_layers._reversible.network import Reversible, ReversibleReport

__all__ = [
    "AdditiveCoupling",
    "AffineCoupling",
    "Invertibility",
    "OnFirst",
    "Reversible",
    "ReversibleReport",
    "SplitOff",
    "is_invertible",
]
