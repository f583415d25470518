"""A result with a row for each sample is in the data set's order, even if the loader shuffles."""

import copy
import sys
from typing import Any

from gradserve_common.batches.reading import UnclearData


def shuffles(data: Any) -> bool:
    """Whether this is a DataLoader, or a progress bar around one, that deals its samples in a random order."""
    loader, sampler = _loader_and_sampler(data)
    return loader is not None and _is_random(sampler)


def in_data_set_order(data: Any) -> Any:
    """The same samples, unshuffled. The caller's loader is left as it is."""
    if not shuffles(data):
        return data
    loader, sampler = _loader_and_sampler(data)
    torch_data = sys.modules["torch.utils.data"]
    indices = _each_once(sampler, torch_data)
    if indices is None or type(loader.batch_sampler) not in (torch_data.BatchSampler, type(None)):
        raise UnclearData(
            f"a loader that shuffles or draws its samples with {type(sampler).__name__}, so the result's rows could "
            "not be matched to them",
            "Give a DataLoader with shuffle=False and no random sampler; for some of the samples, one over a Subset.",
        )
    ordered = copy.copy(loader)
    # A loader refuses these assignments once it is built, and its running workers keep their old sampler.
    vars(ordered).update(sampler=indices, persistent_workers=False)
    if (batcher := loader.batch_sampler) is not None:
        vars(ordered)["batch_sampler"] = torch_data.BatchSampler(indices, batcher.batch_size, batcher.drop_last)
    return ordered


def _loader_and_sampler(data: Any) -> tuple[Any, Any]:
    torch_data, loader = sys.modules.get("torch.utils.data"), getattr(data, "iterable", data)
    if torch_data is None or not isinstance(loader, torch_data.DataLoader):
        return None, None
    if isinstance(loader.dataset, torch_data.IterableDataset):  # whose order is its own
        return None, None
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return loader, sampler.sampler if type(sampler) is torch_data.BatchSampler else sampler


def _is_random(sampler: Any) -> bool:
    torch_data = sys.modules["torch.utils.data"]
    if isinstance(sampler, torch_data.SequentialSampler | list | tuple | range) or iter(sampler) is sampler:
        return False
    drawing = torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler
    if isinstance(sampler, drawing) or getattr(sampler, "shuffle", False) is True:
        return True
    return _dealt(sampler) != _dealt(sampler)


def _dealt(sampler: Any) -> list[Any]:
    return [index.tolist() if hasattr(index, "tolist") else index for index in sampler]


def _each_once(sampler: Any, torch_data: Any) -> Any:
    """The indices of a sampler that only permutes them, or None."""
    if type(sampler) is torch_data.SubsetRandomSampler:
        return sorted(_dealt(sampler.indices))
    if type(sampler) is torch_data.RandomSampler and not sampler.replacement:
        return range(len(sampler)) if len(sampler) == len(sampler.data_source) else None
    return None
