"""Deep equilibrium layers (Bai, Kolter and Koltun, 2019)."""

from gradserve_layers._deq.layer import DEQ
from gradserve_layers._deq.report import DEQReport, SolveReport

__all__ = ["DEQ", "DEQReport", "SolveReport"]
