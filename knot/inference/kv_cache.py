"""Key and value storage with one slot for each token, its attention rule and its memory budget."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from knot.inference.prefix_tree import IntArray, PrefixTree


def get_kv_cache_budget(model: Any) -> int:
    """Return the number of bytes that an engine may allocate for keys and values."""
    if (device := model.device).type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        unused_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (free_bytes + unused_bytes) // 4
    return max(2**30, int(model.get_memory_footprint()) // 4)


def _get_slot_shapes(model: Any) -> dict[int, tuple[int, int, int]]:
    """Return [key and value, KV heads, head_dim] for each index of a layer that has attention."""
    return {
        index: (2, model.config.num_key_value_heads, layer.self_attn.head_dim)
        for index, layer in enumerate(model.model.layers)
        if hasattr(layer, "self_attn")
    }


def compute_slot_bytes(model: Any) -> int:
    """Return the size of one token's keys and values."""
    itemsize: int = model.dtype.itemsize
    return max(1, sum(map(prod, _get_slot_shapes(model).values())) * itemsize)


def compute_max_slots(model: Any) -> int:
    """Return the number of slots in the largest `KVCache` within the memory budget."""
    return get_kv_cache_budget(model) // compute_slot_bytes(model)


class SlotLayout(NamedTuple):
    """The token that each slot will hold.

    Attributes:
        attributes: [3, slots], the first row, the stop row and the position, as in `PrefixTree`.
        paths: the slots of each row's tokens.
    """

    attributes: NDArray[np.int32]
    paths: list[IntArray]

    @property
    def positions(self) -> NDArray[np.int32]:
        return self.attributes[2, :]

    def get_query_attributes(self, slots: IntArray, window: int | None) -> NDArray[np.int32]:
        """Return [3, slots], the queries of `is_visible` for a layer with this sliding `window`."""
        attributes = self.attributes[:, slots]
        attributes[1] = 0 if window is None else attributes[2] - (window - 1)
        return attributes

    def find_keys(self, queries: NDArray[np.int32]) -> tuple[IntArray, int]:
        """Return the sorted slots of the queries and of the earlier tokens of their sequences.

        The second result is a number of leading slots that all queries attend to.

        Args:
            queries: from `get_query_attributes`, ordered by row and then by position.
        """
        rows, window_starts, positions = queries.tolist()
        last_positions = dict(zip(rows, positions, strict=True))
        contexts = [self.paths[row][: position + 1] for row, position in last_positions.items()]
        slots, shared_slots = contexts[0], contexts[0][: min(positions) + 1]
        if len(contexts) > 1:
            slots = np.sort(np.concatenate(contexts), kind="stable")
            slots = slots[np.concatenate([[True], slots[1:] != slots[:-1]])]
            # A slot that is in the first and the last sequence is in all those between them.
            shared_slots = shared_slots[self.attributes[1][shared_slots] > rows[-1]]
        return slots, 0 if max(window_starts) > 0 else len(shared_slots)


def build_slot_layout(tree: PrefixTree, output_count: int = 0) -> SlotLayout:
    """Return slots for the nodes of `tree`, then `output_count` more slots for each sequence."""
    paths = list(tree.paths.values())
    rows, offsets = np.indices((len(paths), output_count)).reshape(2, -1)
    positions = np.array([len(path) for path in paths])[rows] + offsets
    parts = [[tree.first_rows, tree.stop_rows, tree.positions], [rows, rows + 1, positions]]
    output_slots = tree.node_count + np.arange(len(rows)).reshape(len(paths), output_count)
    return SlotLayout(
        np.concatenate(parts, 1, dtype=np.int32),
        [np.concatenate(each) for each in zip(paths, output_slots, strict=True)],
    )


def is_visible(queries: Any, keys: Any) -> Any:
    """Return whether each query attends to each key. The arrays or tensors broadcast.

    Args:
        queries: the row, the first position of the attention window, and the position.
        keys: the first row, the stop row and the position.
    """
    (row, window_start, position), (first_row, stop_row, key_position) = queries, keys
    is_in_sequence = (first_row <= row) & (row < stop_row)
    return is_in_sequence & (window_start <= key_position) & (key_position <= position)


class KVCache:
    """The keys and values of a decoder. Sequences with a common prefix share its slots.

    Args:
        model: determines the shape, dtype and device.
        layout: the slots.

    Attributes:
        layers: by layer index, [slots, key and value, KV heads, head_dim], uninitialized.
    """

    def __init__(self, model: Any, layout: SlotLayout) -> None:
        self.layout = layout
        self.device: torch.device = model.device
        self.layers = {
            index: torch.empty(len(layout.positions), *shape, dtype=model.dtype, device=self.device)
            for index, shape in _get_slot_shapes(model).items()
        }

    def write_slots(self, layer_index: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store `keys` and `values`, each [tokens, KV heads * head_dim], in `slots`."""
        if keys.stride(0) == 1:
            # Concatenating the transposes is a contiguous copy when the inputs are column-major.
            rows = torch.cat([keys.T, values.T]).T.contiguous()
        else:
            rows = torch.cat([keys, values], 1)
        self.layers[layer_index].flatten(1)[slots] = rows

    def gather_slots(self, layer_index: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values in `slots`, each [1, KV heads, slots, head_dim]."""
        keys, values = self.layers[layer_index].index_select(0, slots).permute(1, 2, 0, 3)[:, None]
        return keys, values
