"""`python -m benchmarks [--device cuda] [NAME …]` prints each figure beside its target."""

import argparse
import importlib
import os
import platform
import sys
from pathlib import Path

from gradserve_worker.supervisor.machine.environment import ALLOCATOR

SUITES = (
    "service",
    "large",
    "load",
    "team",
    "curvature",
    "estimators",
    "per_sample",
    "rules",
    "deq",
    "reversible",
    "interp",
    "everyday",
    "busy",
    "large_jobs",
    "attribution",
    "attribution_quality",
    "research",
    "laplace",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="NAME", help=", ".join(SUITES))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no benchmark {min(unknown)}")
    if not ALLOCATOR.items() <= os.environ.items():  # the baselines get the allocator settings that a sandbox has
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks", *sys.argv[1:]], os.environ | ALLOCATOR)

    sys.path.append(str(Path(__file__).parents[1] / ".peers"))
    import torch

    torch.set_num_threads(2)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores, {arguments.device}")
    for suite in arguments.suites or SUITES:
        for figure in importlib.import_module(f"benchmarks.{suite}").figures(arguments.device):
            print(figure, flush=True)


if __name__ == "__main__":
    main()
