"""All that the curvature library uses of torch's private names. A worker tries each as it starts."""

from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

AnyBatchNorm = nn.modules.batchnorm._BatchNorm
AnyDropout = nn.modules.dropout._DropoutNd
SavedTensor = torch._C._autograd.SavedTensor

parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
version_of: Callable[[Tensor], int] = attrgetter("_version")
is_view: Callable[[Tensor], bool] = methodcaller("_is_view")
is_zeros_shorthand: Callable[[Tensor], bool] = methodcaller("_is_zerotensor")
has_storage = torch._C._has_storage
in_func_transform = torch._C._are_functorch_transforms_active

node_class_of: Callable[[Any], type] = attrgetter("_backward_cls")
incoming_gradients: Callable[[Any], tuple[Any, ...]] = attrgetter("_input_metadata")  # their shapes and dtypes

masked_softmax = torch.ops.aten._safe_softmax  # zeros for a row that is all -inf
softmax_backward = torch._softmax_backward_data

# Each is an owner and the name of its attribute, which torch looks up at every call.
BACKWARD_ENTRY = torch.autograd, "_engine_run_backward"  # starts every backward pass from Python
TRANSFORM_ENTRY = eager_transforms, "grad_increment_nesting"  # surrounds the function of `torch.func.grad` or `vjp`
running_node = torch._C._current_autograd_node
below_autograd = torch._C._AutoDispatchBelowAutograd
schema_of: Callable[[Any], Any] = attrgetter("_schema")
unregister: Callable[[torch.library.Library], None] = methodcaller("_destroy")

# The operators that torch's public functions come down to.
HIDDEN_OPERATORS = {
    "batch_norm": ("_native_batch_norm_legit", "_native_batch_norm_legit.no_stats", "_batch_norm_with_update"),
    "rms_norm": ("_fused_rms_norm",),
    "weight_norm": ("_weight_norm_interface",),
    "embedding_bag": ("_embedding_bag", "_embedding_bag_forward_only"),
    "cdist": ("_cdist_forward",),
    "cdist_by_products": ("_euclidean_dist",),
    "pdist": ("_pdist_forward",),
    "ctc_loss": ("_ctc_loss", "_ctc_loss.Tensor"),
    "det": ("_linalg_det",),
    "slogdet": ("_linalg_slogdet",),
    "solve": ("_linalg_solve_ex",),
    "svd": ("_linalg_svd",),
    "softmax": ("_softmax",),
    "log_softmax": ("_log_softmax",),
    "masked_softmax": ("_safe_softmax",),
    "attention": (
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    ),
}

_PACKED_FIELDS: dict[type, list[str]] = {}


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made it, or None."""
    return getattr(node, "_forward_cls", None)


def is_one_of_many(gradient: Tensor) -> bool:
    """Whether vmap, or `is_grads_batched`, is running the backward pass for several cotangents at once."""
    return in_func_transform() or torch._C._functorch.is_legacy_batchedtensor(gradient)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def saved_tensor_hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def will_run(node: Any) -> bool:
    """Whether the running backward pass needs it. True is always safe."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked about
        return True


def saved_by(node: Any, name: str) -> Any:
    """These names change from version to version, so a caller must be ready for `AttributeError`."""
    return getattr(node, f"_saved_{name}")


def packed_fields(node: Any) -> list[str]:
    """The attributes that give its `SavedTensor`s, without running a hook to unpack them."""
    if type(node) not in _PACKED_FIELDS:
        _PACKED_FIELDS[type(node)] = [name for name in dir(type(node)) if name.startswith("_raw_saved_")]
    return _PACKED_FIELDS[type(node)]


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x·weightᵀ. A caller must be ready for a torch that lacks it."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return product
