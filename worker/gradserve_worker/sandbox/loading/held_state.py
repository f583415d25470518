"""Undoes what calling a model changes in it."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from gradserve_common.wire.torch_internals import buffer_table


def hold_state(roots: Iterable[nn.Module]) -> Callable[[], None]:
    """Returns a function that puts the modules' buffers, attributes and generators back as they are now."""
    modules = [module for root in roots for module in root.modules()]
    tables = [table for module in modules for table in (vars(module), buffer_table(module)) if type(table) is dict]
    copies = [dict(table) for table in tables]
    buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers(recurse=False)]
    held = [value for table in tables for value in table.values()]
    generators = [(value, value.get_state()) for value in held if isinstance(value, torch.Generator)]

    def restore() -> None:
        for table, entries in zip(tables, copies, strict=True):
            table.update(entries)
        for buffer, values in buffers:
            buffer.data = values.clone()
        for generator, state in generators:
            generator.set_state(state)

    return restore
