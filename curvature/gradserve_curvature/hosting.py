"""For a program that runs this work as jobs: where vectors spill, what is saved, who has which batches, and how."""

from gradserve_curvature._kronecker.exact_trace import exact_trace
from gradserve_curvature._kronecker.ggn_diagonal import ggn_diagonal_if_better
from gradserve_curvature._loss.metrics import require_same_metrics
from gradserve_curvature._matrices.together import lead
from gradserve_curvature._sweep.outputs import can_outlast_the_pass
from gradserve_curvature._sweep.totals import mean_over_nothing, warn_of_unreached
from gradserve_curvature._sweep.widening import Widened, widening_of
from gradserve_curvature._tensors.dtypes import dtype_name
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
    "Widened",
    "can_outlast_the_pass",
    "dtype_name",
    "exact_trace",
    "ggn_diagonal_if_better",
    "lead",
    "mean_over_nothing",
    "require_same_metrics",
    "warn_of_unreached",
    "widening_of",
]
