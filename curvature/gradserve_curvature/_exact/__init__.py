"""Right derivatives for the operators whose own are wrong, or missing, in torch.

Each has a formula in plain operations (`table.py`), which takes its place in one of two ways. In reverse mode the
kernel has already run, and its node in the graph is mended just before a backward pass (`mending.py`). Inside forward
mode and `torch.func` the dispatcher calls the formula (`overriding.py`). `watch.py` notices when either is due. So no
batch runs twice, and a model with none of these operators runs as it does in torch.
"""

from gradserve_curvature._exact.engine import unwatched_grad
from gradserve_curvature._exact.inner import take_inner_derivatives
from gradserve_curvature._exact.mending import mend, mend_once
from gradserve_curvature._exact.nodes import is_custom, needs_audit, nodes_behind
from gradserve_curvature._exact.watch import use_exact_derivatives

__all__ = [
    "is_custom",
    "mend",
    "mend_once",
    "needs_audit",
    "nodes_behind",
    "take_inner_derivatives",
    "unwatched_grad",
    "use_exact_derivatives",
]
