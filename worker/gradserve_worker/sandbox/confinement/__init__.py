"""Keeps a job from the network, from other processes, and from files not its own."""

from gradserve_worker.sandbox.confinement.applying import confine, confine_nursery, confining_a_rank, prepare
from gradserve_worker.sandbox.confinement.violations import violation

__all__ = ["confine", "confine_nursery", "confining_a_rank", "prepare", "violation"]
