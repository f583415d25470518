"""Reads a model's structure. This runs the sender's code, so only a sandbox may call it."""

import pickle
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from gradserve_common.wire.modules.rebuild import ARRIVING, Arrival, apply_patches


def unpack(structure: bytes, arrival: Arrival) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and the functions that were packed with it."""
    token = ARRIVING.set(arrival)
    try:
        model, functions, next_hook_id = pickle.loads(structure)
    finally:
        ARRIVING.reset(token)
    apply_patches(arrival)
    # Hooks are kept by number, so one added here must not take the number of one that arrived.
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook_id)
    return model, functions
