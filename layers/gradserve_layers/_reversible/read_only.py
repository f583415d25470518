"""Which modules are known to leave their input or their weights alone, and so need no copy of them."""

from torch import nn

from gradserve_layers._torch_internals import child_table, forward_hooks, forward_pre_hooks

# Each returns a new tensor, so nothing after it in a Sequential can reach the input either.
FRESH_OUTPUT = frozenset(
    {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d}
    | {nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm}
    | {nn.ELU, nn.GELU, nn.LeakyReLU, nn.ReLU, nn.SiLU, nn.Tanh}
)


def only_reads(module: nn.Module | None) -> bool:
    if module is None or forward_pre_hooks(module) or forward_hooks(module) or "forward" in vars(module):
        return False
    if type(module) is nn.Sequential:
        return only_reads(next(iter(child_table(module).values()), None))
    return type(module) in FRESH_OUTPUT and not vars(module).get("inplace")


def is_stock(module: nn.Module) -> bool:
    """Its own code is torch's, which writes no weight and draws only from torch's generators."""
    attributes = vars(module)
    return (
        type(module).__module__.startswith("torch.nn.modules.")
        and not (forward_pre_hooks(module) or forward_hooks(module) or "forward" in attributes)
        and attributes.get("max_norm") is None
    )
