"""Builds and starts the device `standin`, which standin.cpp describes."""

import hashlib
import os
import subprocess
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

SOURCE = Path(__file__).with_suffix(".cpp")
BUILT = Path(__file__).parents[2] / ".cache/standin"


def build():
    """The library for this torch. Compiling it takes half a minute, so it is kept."""
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(SOURCE.read_bytes() + bytes(home)).hexdigest()[:16]
    library = BUILT / f"{torch.__version__}-{digest}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        compiling = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include"]
        linking = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["c++", *compiling, SOURCE, *linking, "-o", draft], check=True)
        draft.replace(library)
    return library


@cache
def start():
    """For the rest of the process, and before its first backward pass, when autograd counts the devices."""
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend("standin")
    torch._register_device_module("standin", device_module())
    # Off the CPU torch's RNNs call these two, which the CPU lacks.
    torch.library.impl("aten::_thnn_fused_lstm_cell", "AutogradPrivateUse1", lstm_cell)
    torch.library.impl("aten::_thnn_fused_gru_cell", "AutogradPrivateUse1", gru_cell)


def device_module():
    """Its counterpart of `torch.cuda`. It draws from the CPU's generator."""
    module = ModuleType("torch.standin")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=nullcontext,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    return module


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (reset_x, update_x, new_x), (reset_h, update_h, new_h) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return new.lerp(hidden, (update_x + update_h).sigmoid()), input_gates
