"""For a program that runs this work as jobs: where vectors spill, what is saved, who has which batches, and how."""

from gradserve_curvature._kronecker.exact_trace import exact_trace
from gradserve_curvature._kronecker.ggn_diagonal import suits_ggn_diagonal
from gradserve_curvature._loss.metrics import require_same_metrics
from gradserve_curvature._matrices.together import lead
from gradserve_curvature._sweep.totals import mean_over_nothing, warn_of_unreached
from gradserve_curvature._tensors.journal import NO_JOURNAL, Division, Gathering, Group, Journal, ReadOnly
from gradserve_curvature._tensors.spilling import Spill, SpilledRows
from gradserve_curvature._tensors.state import State

__all__ = [
    "NO_JOURNAL",
    "Division",
    "Gathering",
    "Group",
    "Journal",
    "ReadOnly",
    "Spill",
    "SpilledRows",
    "State",
    "exact_trace",
    "lead",
    "mean_over_nothing",
    "require_same_metrics",
    "suits_ggn_diagonal",
    "warn_of_unreached",
]
