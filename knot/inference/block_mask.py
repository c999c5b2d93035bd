"""The attention rule of a prefix tree as a FlexAttention block mask, built on the device."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from knot.inference.kv_cache import is_visible

BLOCK_SIZE = 128


def get_padded_length(length: int) -> int:
    """Round up to whole blocks. There are two or more, since a size of 1 is compiled separately."""
    return max(2, -(-length // BLOCK_SIZE)) * BLOCK_SIZE


def _list_blocks(is_selected: Tensor) -> tuple[Tensor, Tensor]:
    """Convert [query blocks, key blocks] to the counts and indices of a `BlockMask`."""
    indices = is_selected.int().argsort(dim=1, descending=True, stable=True)
    return is_selected.sum(1, dtype=torch.int32)[None, None], indices.int()[None, None]


def build_block_mask(queries: Tensor, keys: Tensor) -> BlockMask:
    """Return the mask of `is_visible`, in time proportional to the number of block pairs.

    The bounds of each block's attributes show whether the kernel can skip a pair of blocks, or
    compute it without a mask.

    Args:
        queries: [3, padded queries], the query attributes of `is_visible`.
        keys: [3, padded slots], its key attributes.
    """
    query_min, query_max = queries.view(3, -1, 1, BLOCK_SIZE).aminmax(dim=-1)
    key_min, key_max = keys.view(3, -1, BLOCK_SIZE).aminmax(dim=-1)

    def compare_bounds(q_low: Tensor, q_high: Tensor, k_low: Tensor, k_high: Tensor) -> Tensor:
        is_in_sequence = (k_low[0] <= q_high[0]) & (q_low[0] < k_high[1])
        return is_in_sequence & (q_low[1] <= k_high[2]) & (k_low[2] <= q_high[2])

    may_be_visible = compare_bounds(query_min, query_max, key_min, key_max)
    is_unmasked = compare_bounds(query_max, query_min, key_max, key_min)
    # Separate tensors, because the compiled kernel cannot capture views of one tensor.
    rows, window_starts, positions = (each.clone() for each in queries)
    first_rows, stop_rows, key_positions = (each.clone() for each in keys)

    def is_key_visible(_batch: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        query = rows[q], window_starts[q], positions[q]
        result: Tensor = is_visible(query, (first_rows[k], stop_rows[k], key_positions[k]))
        return result

    return BlockMask.from_kv_blocks(
        *_list_blocks(may_be_visible & ~is_unmasked),
        *_list_blocks(is_unmasked),
        BLOCK_SIZE=BLOCK_SIZE,
        mask_mod=is_key_visible,
        compute_q_blocks=False,
    )
