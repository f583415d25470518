"""For a program that runs this work as jobs: where vectors spill, what is saved, and who has which batches."""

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
    "lead",
    "mean_over_nothing",
    "warn_of_unreached",
]
