"""How many labels a model's own loss scores, going by the conventions of Hugging Face's models."""

from torch import Tensor, nn

from gradserve_curvature._data.batches import Batch
from gradserve_curvature._tensors.trees import leaves

IGNORED_LABEL = -100


def scored_labels(model: nn.Module, batch: Batch) -> int | None:
    """A causal model predicts each label from those before it, so the first of each row is not scored."""
    labels = batch.sent.get("labels", batch.target) if isinstance(batch.sent, dict) else batch.target
    if not isinstance(labels, Tensor):
        return None
    if labels.is_floating_point():
        return labels.numel()
    scored = labels != IGNORED_LABEL
    if labels.ndim == 2 and labels.shape[1] > 1:
        shifts = shifts_labels(model)
        if shifts is None:
            # Labels that merely repeat the input leave nothing to learn unless they are shifted.
            inputs = [
                ids for _, ids in leaves(batch.input) if ids.shape == labels.shape and not ids.is_floating_point()
            ]
            shifts = any(bool(((tensor == labels) | ~scored).all()) for tensor in inputs)
        scored = scored[:, 1:] if shifts else scored
    return int(scored.sum())


def shifts_labels(model: nn.Module) -> bool | None:
    """None for a model that is not named as Hugging Face names them."""
    for module in model.modules():
        names = [cls.__name__ for cls in type(module).__mro__]
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            return False
        if any(name.endswith(("CausalLM", "LMHeadModel", "ForConditionalGeneration")) for name in names):
            return True
        if any(name.endswith(("MaskedLM", "Classification", "ForPreTraining")) for name in names):
            return False
    return None
