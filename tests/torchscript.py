"""torch 2.16 can make no TorchScript, so a test that needs some is skipped there."""

import pytest
import torch


def script(code):
    _require()
    return torch.jit.script(code)


def trace(code, inputs):
    _require()
    return torch.jit.trace(code, inputs)


def _require():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
