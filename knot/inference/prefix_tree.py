"""Token sequences packed into prefix trees, in which each shared prefix appears once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]


class PrefixTree(NamedTuple):
    """A trie with one node for each token, numbered in depth-first order.

    Attributes:
        token_ids: [nodes], the token of each node.
        positions: [nodes], the depth of each node, which is its position in its sequences.
        first_rows: [nodes], the first sequence that contains each node. A sequence's row is its
            rank in `paths`.
        stop_rows: [nodes], the row after the last sequence that contains each node.
        paths: the nodes of each packed sequence in lexicographic order, keyed by its index.
    """

    token_ids: IntArray
    positions: IntArray
    first_rows: IntArray
    stop_rows: IntArray
    paths: dict[int, IntArray]

    @property
    def node_count(self) -> int:
        return len(self.token_ids)

    @property
    def reused_token_count(self) -> int:
        """The total length of the distinct sequences, minus the number of nodes."""
        lengths_by_last_node = {path[-1]: len(path) for path in self.paths.values()}
        return sum(lengths_by_last_node.values()) - self.node_count


class _Insertion(NamedTuple):
    """A sequence to insert, and the length of the prefix that it shares with the previous one."""

    sequence_index: int
    token_ids: IntArray
    prefix_length: int


def get_common_prefix_length(first: IntArray | list[int], second: IntArray | list[int]) -> int:
    length = min(len(first), len(second))
    mismatches = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(mismatches[0]) if len(mismatches) else length


def _build_tree(insertions: Sequence[_Insertion], node_count: int) -> PrefixTree:
    arrays = np.empty((4, node_count), dtype=np.int64)
    tree = PrefixTree(arrays[0], arrays[1], arrays[2], arrays[3], {})
    path, next_node = np.arange(0), 0
    for row, (sequence_index, token_ids, prefix_length) in enumerate(insertions):
        new_nodes = np.arange(next_node, next_node + len(token_ids) - prefix_length)
        next_node += len(new_nodes)
        path = np.concatenate([path[:prefix_length], new_nodes])
        tree.token_ids[new_nodes] = token_ids[prefix_length:]
        tree.positions[new_nodes] = np.arange(prefix_length, len(token_ids))
        tree.first_rows[new_nodes] = row
        tree.stop_rows[path] = row + 1
        tree.paths[sequence_index] = path
    return tree


def pack_sequences(
    sequences: Sequence[list[int]], max_slots: int, reserved_slots: int = 0
) -> Iterator[PrefixTree]:
    """Sort token sequences and pack them into prefix trees that each fit in the KV cache.

    Args:
        sequences: the token ids of each sequence.
        max_slots: the capacity of the KV cache. A longer sequence gets a tree to itself.
        reserved_slots: the slots to reserve for each sequence's generated tokens.
    """
    insertions: list[_Insertion] = []
    node_count = 0
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        token_ids = np.fromiter(sequences[index], np.int64, len(sequences[index]))
        prefix_length = 0
        if insertions:
            prefix_length = get_common_prefix_length(insertions[-1].token_ids, token_ids)
            reserved_total = reserved_slots * (len(insertions) + 1)
            if node_count + len(token_ids) - prefix_length + reserved_total > max_slots:
                yield _build_tree(insertions, node_count)
                insertions, node_count, prefix_length = [], 0, 0
        insertions.append(_Insertion(index, token_ids, prefix_length))
        node_count += len(token_ids) - prefix_length
    if insertions:
        yield _build_tree(insertions, node_count)
