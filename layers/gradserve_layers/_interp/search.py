"""Where queries lie among sorted knots.

On the CPU `searchsorted` spends its time on mispredicted branches. For large inputs a table of equal buckets finds
each query's neighbourhood, and a few steps of bisection, taken by all queries together, find the knot.
"""

import torch
from torch import Tensor

from gradserve_layers._interp.blocks import row_blocks
from gradserve_layers._torch_internals import in_func_transform

BUCKETS_PER_KNOT = 2
# Below these, the table costs more than it saves.
FEWEST_QUERIES = 2**14
FEWEST_KNOTS = 8
MOST_KNOTS_PER_QUERY = 4
MOST_KNOTS = 2**22  # float32 counts buckets exactly


def find_segments(x: Tensor, queries: Tensor) -> Tensor:
    """For each query, how many inner knots are at most it. `x` has one row, or as many as `queries`."""
    shared = len(x) == 1
    per_row = queries.numel() if shared else queries.shape[1]
    if (
        x.device.type == "cpu"
        and queries.numel() >= FEWEST_QUERIES
        and FEWEST_KNOTS <= x.shape[1] <= min(MOST_KNOTS, MOST_KNOTS_PER_QUERY * per_row)
        and not in_func_transform()
    ):
        index = torch.empty(queries.shape, dtype=torch.int64, device=x.device)
        if shared:
            _by_table(x, queries, index)
        else:
            for rows in row_blocks(len(x), per_row):
                _by_table(x[rows], queries[rows], index[rows])
        return index
    inner = x[0, 1:-1] if shared else x[:, 1:-1]
    return torch.searchsorted(inner.contiguous(), queries.contiguous(), right=True)


def _by_table(x: Tensor, queries: Tensor, index: Tensor) -> None:
    rows, knots = x.shape
    buckets = BUCKETS_PER_KNOT * knots
    low, inner = x[:, :1], x[:, 1:-1]
    scale = (buckets / (x[:, -1:] - low)).clamp_(max=torch.finfo(x.dtype).max)

    # Rounding keeps this monotone, so a knot in an earlier bucket is below the query, and one in a later above it.
    def bucket_of(values: Tensor) -> Tensor:
        return (values - low).mul_(scale).clamp_(0, buckets)

    counts = x.new_zeros(rows, buckets + 2, dtype=torch.int32)
    counts[:, 1:].scatter_add_(1, bucket_of(inner).long(), counts.new_ones(()).expand(inner.shape))
    steps = int(counts.amax()).bit_length()
    earlier = counts.cumsum_(1).expand(len(queries), -1)
    index.copy_(earlier.gather(1, bucket_of(queries).nan_to_num_().long()))

    # No query is at or above NaN, not even infinity.
    padded = torch.cat([inner, x.new_full((rows, 2**steps), torch.nan)], 1).expand(len(queries), -1)
    probe, passed = torch.empty_like(index, dtype=x.dtype), torch.empty_like(index)
    for stride in (2**step for step in reversed(range(steps))):
        torch.gather(padded[:, stride - 1 :], 1, index, out=probe)
        # A comparison is vectorised only when its result has the dtype of its operands.
        index.add_(passed.copy_(probe.le_(queries)), alpha=stride)
