"""A prefill schedule that runs each shared prefix once and forks its cache at branch points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from knot.inference.prefix_tree import get_common_prefix_length
from knot.inference.protocol import TokenIds

# A fork that saves fewer tokens than this costs more in cache copies than it saves.
_MIN_SAVED_TOKENS = 16


@dataclass(frozen=True, eq=False)
class Segment:
    """A range of tokens that several sequences share, run as one batch row.

    Attributes:
        parent: the segment whose cache this one continues, or None at position 0.
        sequence_indices: the sequences that contain the segment.
        start: the position of its first token.
        stop: the position after its last token.
    """

    parent: Segment | None
    sequence_indices: list[int]
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def _find_child_segments(
    sequences: Sequence[TokenIds], indices: Sequence[int], parent: Segment | None
) -> Iterator[Segment]:
    """Yield the segments that continue the sorted sequences `indices` after `parent`."""
    start = parent.stop if parent else 0
    stack = [[i for i in indices if len(sequences[i]) > start]]
    while stack:
        if not (group := stack.pop()):
            continue
        stop = get_common_prefix_length(sequences[group[0]], sequences[group[-1]])
        next_tokens = {i: sequences[i][stop : stop + 1] for i in group}
        branches = [list(branch) for _, branch in groupby(group, next_tokens.get)]
        if len(branches) == 1 or (stop - start) * (len(branches) - 1) >= _MIN_SAVED_TOKENS:
            yield Segment(parent, group, start, stop)
        else:
            stack += branches


def schedule_prefill(sequences: Sequence[TokenIds], batch_tokens: int) -> list[list[Segment]]:
    """Return the prefill batches in execution order. Each is the largest that is possible.

    The segments of a batch have equal length, because padding would corrupt a recurrent state.

    Args:
        sequences: token ids, in lexicographic order.
        batch_tokens: the maximum number of tokens in a batch.
    """
    ready = list(_find_child_segments(sequences, range(len(sequences)), None))
    batches = []
    while ready:
        # A root segment has no cache, so it cannot be batched with segments that have one.
        eligible = [segment for segment in ready if segment.parent is None] or ready
        eligible = sorted(eligible, key=lambda segment: -segment.length)[:batch_tokens]
        shapes = [
            (row_count, min(segment.length, batch_tokens // row_count))
            for row_count, segment in enumerate(eligible, 1)
        ]
        row_count, length = max(shapes, key=lambda shape: shape[0] * shape[1])
        selected = eligible[:row_count]
        batch = [Segment(s.parent, s.sequence_indices, s.start, s.start + length) for s in selected]
        batches.append(batch)
        scheduled = set(selected)
        ready = [segment for segment in ready if segment not in scheduled]
        for segment in batch:
            ready += _find_child_segments(sequences, segment.sequence_indices, segment)
    return batches
