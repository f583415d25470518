import pytest


@pytest.fixture(autouse=True)
def on_each_device(device):
    """Every test here runs on the CPU, on the stand-in and on a GPU."""
