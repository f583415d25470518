"""How much a batch weighs in the mean of a loss that the user's own code computes."""

from torch import Tensor, nn

from gradserve_curvature._batches import Batch, lengths
from gradserve_curvature._errors import DataError, warn
from gradserve_curvature._trees import leaves

IGNORED_LABEL = -100


class BatchWeights:
    """Follows the batches of one pass, and warns when a weight that had to be inferred may be wrong."""

    def __init__(self) -> None:
        self.doubt: str | None = None
        self._explicit: bool | None = None
        self._shapes: list[tuple[int, ...]] | None = None

    def of(self, batch: Batch, count: float | None) -> float:
        is_first, explicit = self._explicit is None, batch.weight is not None
        if not is_first and explicit != self._explicit:
            raise DataError("Some batches have a batch_weight and some have none.", "Give one in every batch.")
        self._explicit = explicit
        if batch.weight is not None:
            return batch.weight
        weight = self._length(batch) if count is None else count
        if self.doubt and not is_first:  # with one batch, any weight gives the same mean
            warn(
                "batch_weight",
                f"The mean over batches may be weighted wrongly: {self.doubt}. Give each batch a batch_weight, "
                "the count that its own mean is taken over.",
            )
        return weight

    def _length(self, batch: Batch) -> float:
        sizes = lengths(batch.input) + lengths(batch.target)
        tensors = [*leaves(batch.sent)]
        shapes = [tuple(tensor.shape[1:]) for _, tensor in tensors]
        if len(set(sizes)) != 1:
            self._doubt_length("its tensors have no common length")
        elif self._shapes not in (None, shapes):
            self._doubt_length("the batches differ in more than their length")
        elif any(_looks_padded(path, tensor) for path, tensor in tensors):
            self._doubt_length("the batches seem to hold padding or a mask")
        self._shapes = shapes
        return sizes[0] if sizes else 1

    def _doubt_length(self, reason: str) -> None:
        self.doubt = self.doubt or f"each batch weighs as much as its first axis is long, but {reason}"


def scored_labels(model: nn.Module, batch: Batch, weights: BatchWeights) -> float | None:
    """How many labels the model's own loss scores. A causal model predicts each from those before it."""
    labels = batch.sent.get("labels", batch.target) if isinstance(batch.sent, dict) else batch.target
    if not isinstance(labels, Tensor):
        return None
    if labels.is_floating_point():
        return labels.numel()
    scored = labels != IGNORED_LABEL
    if labels.ndim == 2 and labels.shape[1] > 1:
        shifts = _shifts_labels(model)
        if shifts is None:
            # Labels that merely repeat the input leave nothing to learn unless they are shifted.
            inputs = [it for _, it in leaves(batch.input) if it.shape == labels.shape and not it.is_floating_point()]
            shifts = any(bool(((it == labels) | ~scored).all()) for it in inputs)
            if shifts and not scored.all():
                weights.doubt = "the labels repeat the input, so each row's first label was taken to be unscored"
        scored = scored[:, 1:] if shifts else scored
    return int(scored.sum())


def _shifts_labels(model: nn.Module) -> bool | None:
    """By the conventions of Hugging Face's models. None for a model that does not follow them."""
    for module in model.modules():
        names = [cls.__name__ for cls in type(module).__mro__]
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            return False
        if any(name.endswith(("CausalLM", "LMHeadModel", "ForConditionalGeneration")) for name in names):
            return True
        if any(name.endswith(("MaskedLM", "Classification", "ForPreTraining")) for name in names):
            return False
    return None


def _looks_padded(path: str, tensor: Tensor) -> bool:
    if "mask" in path.lower():
        return not bool(tensor.all())
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.is_signed() and bool((tensor < 0).any())
