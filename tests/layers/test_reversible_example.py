import re
import runpy
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def test_the_deep_network_learns_the_digits():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert runpy.run_path(str(ROOT / "examples/reversible_digits.py"))["main"]() > 0.93
    finally:
        torch.set_num_threads(threads)


def test_the_manuals_first_example_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/how-to/reversible.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(code, names)
    assert names["net"].report.reconstruction_error < 1e-5
