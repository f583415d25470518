"""The loss of one batch, when the model returns it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from gradserve_common.batches.reading import TARGET_ALIASES, dropped_second
from gradserve_curvature._data.batches import Batch
from gradserve_curvature._data.calling import call, entry
from gradserve_curvature._data.labels import scored_labels, shifts_labels
from gradserve_curvature._errors import DataError, ModelError, warn
from gradserve_curvature._loss.named import no_target
from gradserve_curvature._loss.own import OwnLoss
from gradserve_curvature._loss.trial import Basis
from gradserve_curvature._loss.weights import Sighting, UnknownWeight, length_of
from gradserve_curvature._tensors.trees import Tree, describe


class ModelLoss(OwnLoss):
    """The model returns its loss, or something with a `loss`."""

    def labels_scored(self, batch: Batch) -> int | None:
        labelled = batch.target_key == "labels" or (batch.target is not None and "labels" in self.reader.named)
        return scored_labels(self.reader.model, batch) if labelled else None

    def _stated_weight(self, batch: Batch) -> float:
        labels = self.labels_scored(batch)
        return length_of(batch) if labels is None else labels

    def _weight_alone(self, batch: Batch, now: Sighting) -> float:
        is_counted = now.counts_labels or self.is_one_sample or self.labels_scored(batch) is not None
        return super()._weight_alone(batch, now) if is_counted and now.count is not None else self._stated_weight(batch)

    def _found_weight(self, batch: Batch, now: Sighting) -> float:
        counts, labels = {term.count for term in now.terms} - {None}, self.labels_scored(batch)
        if now.terms and not counts and all(term.is_sum for term in now.terms):
            if not all(term.is_certain for term in now.terms) or (self._done and self.is_mean):
                raise UnknownWeight("the model's loss ends in a sum, whose entries may or may not be shares of a mean")
            self.weighing.basis = Basis.SUM
            return 1.0
        if not self.is_mean:
            raise UnknownWeight("the model's loss was a sum in the first batch, and here it is not")
        # Hugging Face's models score their labels, and may add a term that balances experts, which couples samples.
        is_conventional = shifts_labels(self.reader.model) is not None
        if labels is not None and len(counts) <= 1 and is_conventional:
            return labels if now.count is None else now.count
        return self.weighing.by_graph(replace(now, is_labelled=labels is not None))

    def _is_weighed_by_first(self, batch: Batch) -> bool:
        return self.labels_scored(batch) is None or shifts_labels(self.reader.model) is None

    def _evaluate(self, batch: Batch) -> tuple[Tree, Tree]:
        output = call(self.reader, *self.arguments(batch))
        if isinstance(output, Tensor):
            return output, None
        loss = entry(output, "loss")
        if loss is None and isinstance(output, tuple | list):
            scalars = [item for item in output if isinstance(item, Tensor) and item.ndim == 0]
            loss = scalars[0] if len(scalars) == 1 else None
        if loss is None and batch.target is None and self.reader.named.keys() & TARGET_ALIASES:
            raise no_target(batch)
        if loss is None:
            raise ModelError(
                f"With loss='model' the model must return its loss, but it returns {describe(output)}.",
                "Return a scalar, or something with a `loss`; or name a loss such as 'cross_entropy'.",
            )
        return loss, None

    def arguments(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The input, and the target under whichever name `forward` has for it."""
        args, kwargs = batch.arguments()
        if isinstance(batch.sent, Mapping) and "labels" in batch.sent and batch.target_key != "labels":
            kwargs["labels"] = batch.sent["labels"]
        if batch.target is None or batch.target_key in kwargs:
            return args, kwargs
        free = [name for name in list(self.reader.named)[len(args) :] if name not in kwargs]
        takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in self.reader.signature.parameters.values())
        names = [name for name in free if name == batch.target_key]
        names += [name for name in free if name.lower() in TARGET_ALIASES]
        names += [name for name in free if self.reader.named[name]]
        names += [batch.target_key] if takes_any and isinstance(batch.target_key, str) else []
        if not names:
            if batch.target_key == 1 and self.is_alone() and (unclear := dropped_second(batch.input, batch.target)):
                raise DataError(f"It is {unclear.found}.", unclear.hint.replace("[(a, b)] or ", ""))
            warn("ignored_data", "Ignored the batches' target: with loss='model', forward has no argument for it.")
            return args, kwargs
        return args, {**kwargs, names[0]: batch.target}
