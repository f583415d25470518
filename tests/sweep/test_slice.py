"""A seeded slice of `make sweep`, in a process of its own: importing torch's samples changes its global settings."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MENDED = """
    sinc special.i1 linalg.det linalg.slogdet linalg.solve linalg.householder_product cholesky_inverse cdist cumprod
    prod logcumsumexp renorm softmax native_group_norm nn.functional.embedding_bag nn.functional.max_unpool1d
    nn.functional.pdist nn.functional.conv_transpose1d nn.functional.glu nn.CTCLoss polar as_strided_scatter
""".split()  # noqa: SIM905

WITHOUT_THE_FORMULAS = """
import sys
from gradserve_curvature._exact import mending
from tests.sweep.__main__ import main
sys.argv[1:] = ["--samples", "2", "--slice", "8", *sys.argv[1:]]
sound = main()
mending.FAULTS = ()
sys.argv[1:] = ["--samples", "2", "nn.LayerNorm"]
print("exits", sound, main())
"""


def test_a_slice_is_right_and_the_sweep_finds_torchs_own_faults():
    ran = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_FORMULAS, *MENDED], cwd=ROOT, capture_output=True, text=True
    )
    assert ran.stdout.endswith("exits 0 1\n"), ran.stdout + ran.stderr
    assert "WRONG nn.LayerNorm, hvp penalty" in ran.stdout
