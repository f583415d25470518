"""Layers whose derivatives are right, or an error that says why not. They need only torch."""

from gradserve_layers._deq import DEQ, DEQReport, SolveReport
from gradserve_layers._errors import (
    ConvergenceError,
    ConvergenceWarning,
    InputError,
    InversionError,
    LayerError,
    NonFiniteError,
)
from gradserve_layers._interp import interp1d
from gradserve_layers._reversible import (
    AdditiveCoupling,
    AffineCoupling,
    Invertibility,
    OnFirst,
    Reversible,
    ReversibleReport,
    SplitOff,
    is_invertible,
)
from gradserve_layers._reversible.fixed_point import awaits_exact_replay
from gradserve_layers._taps import Taps

__all__ = [
    "DEQ",
    "AdditiveCoupling",
    "AffineCoupling",
    "ConvergenceError",
    "ConvergenceWarning",
    "DEQReport",
    "InputError",
    "InversionError",
    "Invertibility",
    "LayerError",
    "NonFiniteError",
    "OnFirst",
    "Reversible",
    "ReversibleReport",
    "SolveReport",
    "SplitOff",
    "Taps",
    "awaits_exact_replay",
    "interp1d",
    "is_invertible",
]

# Pickles and tracebacks name them by this package, whatever file they are in.
for _name in __all__:
    globals()[_name].__module__ = __name__
