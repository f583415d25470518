"""Takes the tensors out of a structure, and leaves their names in it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from gradserve_common.protocol.tensorfile import ITEM_SIZES
from gradserve_common.wire.modules import rebuild
from gradserve_common.wire.modules.steps import ARRIVAL, Call, Reduced, then
from gradserve_common.wire.torch_internals import hook_table, storage_id
from gradserve_common.wire.trees import Unsendable

_DTYPES = {getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)}
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class HeldTensors:
    def __init__(self, model: nn.Module, describe: Callable[[object], str]) -> None:
        self.by_name: dict[str, Tensor] = {}
        self._parameter_names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._describe = describe

    def reduce(self, tensor: Tensor) -> Reduced:
        _check(tensor)
        made: Reduced
        if tensor.layout in _SPARSE and tensor.is_leaf:
            entries = tensor.detach().to_sparse_coo().coalesce()
            form = tuple(tensor.shape), str(tensor.layout).removeprefix("torch."), type(tensor), tensor.requires_grad
            made = rebuild.sparse_tensor, (entries.indices(), entries.values(), *form)
        else:
            # No parameter's name starts with a dot.
            name = self._parameter_names.get(id(tensor)) or f".{len(self.by_name)}"
            self.by_name[name] = tensor
            if not tensor.is_leaf:
                return rebuild.stale_tensor, (ARRIVAL, name, self._describe(tensor))
            made = rebuild.tensor, (ARRIVAL, name, type(tensor), tensor.requires_grad)
        steps = []
        if vars(tensor):
            steps.append(Call(rebuild.assign, tensor, vars(tensor)))
        if (hooks := hook_table(tensor)) and tensor.requires_grad:
            steps.append(Call(rebuild.hook_tensor, tensor, list(hooks.values())))
        return then(made, steps)

    def sharing_steps(self) -> Iterator[Call]:
        """Make each constant that is a view of another held tensor one again, so that it sees what is written there."""
        groups: dict[tuple[int, torch.dtype], list[Tensor]] = {}
        for tensor in self.by_name.values():
            if tensor.is_leaf and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
                groups.setdefault((storage_id(tensor), tensor.dtype), []).append(tensor)
        for group in groups.values():
            if len(group) == 1:
                continue
            whole = max(group, key=lambda tensor: (tensor.is_contiguous(), tensor.numel(), tensor.requires_grad))
            if whole.is_contiguous() and whole.nbytes == whole.untyped_storage().nbytes():
                for view in group:
                    if view is not whole and not view.requires_grad:
                        yield Call(rebuild.share_memory, view, whole, view.stride(), view.storage_offset())


def _check(tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise Unsendable("it belongs to a lazy module and has no shape yet. Run one batch through the model first.")
    if tensor.is_meta:
        raise Unsendable("it is on the meta device and has no values. Load the model's weights first.")
    if (
        tensor.is_nested
        or tensor.dtype not in _DTYPES
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        raise Unsendable(
            f"it is a special {type(tensor).__name__} of {tensor.dtype}. Make it an ordinary dense tensor."
        )
