"""Lets a pass over the data go on from the batch that an earlier run had reached."""

import time
from dataclasses import dataclass

from torch import Tensor

from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._model_state.reachable import Reachable
from gradserve_curvature._sweep.totals import Totals
from gradserve_curvature._tensors.journal import Gathering, Journal, ReadOnly
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._torch_internals import version_of

_LONG_SECONDS = 0.1  # a shorter pass is not worth watching its model for


@dataclass
class Bookmark:
    """For one pass. `gathering` is whatever its caller keeps beside the totals."""

    journal: Journal
    name: str
    gathering: Gathering | None = None

    def open(self, of: DataLoss, totals: Totals, *, moves_buffers: bool) -> Totals:
        """The totals to go on from."""
        self._of, self._moves_buffers, self._started = of, moves_buffers, time.monotonic()
        self._watch: _ModelWatch | None = None
        self._buffers: dict[str, Tensor] = {}
        self.unwatched = 1
        """So many first batches may have left a mark on the model, so a later run puts them through it again."""
        if (saved := self.journal.recall(self.name)) is None:
            return totals
        earlier: Totals = saved["totals"]
        earlier.params.sums = {at: widened(total) for at, total in earlier.params.sums.items()}
        earlier.params.owned = set(earlier.params.sums)
        self._buffers, self.unwatched = saved["buffers"], saved["unwatched"]
        if self.gathering is not None:
            self.gathering.merge(saved["gathered"].value)
        return earlier

    def restore_buffers(self) -> None:
        """Within the pass, when the model has its scratch buffers."""
        for name, values in self._buffers.items():
            buffer = self._of.model.get_buffer(name)
            buffer.data = values.to(buffer.device)
        self._watch = _ModelWatch(self._of) if self._moves_buffers else None

    def after_batch(self, totals: Totals) -> None:
        if self._watch is not None or not self._moves_buffers:
            self.journal.offer(self.name, lambda: self._state(totals))
        elif time.monotonic() - self._started > min(_LONG_SECONDS, self.journal.seconds_between_saves):
            self._watch, self.unwatched = _ModelWatch(self._of), totals.batches

    def _state(self, totals: Totals) -> object:
        trains = self._moves_buffers and any(module.training for module in self._of.model.modules())
        if self._watch is not None and (
            self._watch.has_changed() or (not trains and self._watch.buffers_have_changed())
        ):
            return None
        return {
            "totals": totals,
            "unwatched": self.unwatched,
            "buffers": {name: buffer.detach() for name, buffer in self._of.model.named_buffers()} if trains else {},
            "gathered": ReadOnly(self.gathering and self.gathering.value()),
        }


class _ModelWatch:
    """A model that passes anything from batch to batch, other than in the buffers of train mode, cannot be resumed."""

    def __init__(self, of: DataLoss) -> None:
        self._state = Reachable(
            [module for root in of.modules for module in root.modules()], [of.arguments, of.batches]
        )
        buffers = {id(buffer) for buffer in of.model.buffers()}
        versions = [(tensor, version_of(tensor)) for tensor in self._state.tensors if not tensor.is_inference()]
        self._buffers = [pair for pair in versions if id(pair[0]) in buffers]
        self._others = [pair for pair in versions if id(pair[0]) not in buffers]

    def has_changed(self) -> bool:
        return not self._state.is_as_it_was() or any(version_of(tensor) != then for tensor, then in self._others)

    def buffers_have_changed(self) -> bool:
        return any(version_of(tensor) != then for tensor, then in self._buffers)
