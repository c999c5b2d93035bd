"""A record's likelihood labels as arrays, and a method's estimate of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import comb
from typing import NamedTuple, Self

import numpy as np

from knot.evaluation.views import Indices
from knot.likelihoods import Likelihoods, build_span_matrix
from knot.records import Floats, Mask, Record

_CHARACTERS_PER_TOKEN = 4


def _to_table_indices(removed: Mask) -> Indices:
    """Return the index of each row of `removed` in a full table."""
    indices: Indices = removed @ (1 << np.arange(removed.shape[1]))
    return indices


@dataclass(frozen=True, eq=False)
class DropTable:
    """The log-probabilities of one record's targets under each stored removal.

    The first target is the whole response. The others are its statements, if the labels have token
    offsets.

    Attributes:
        record: the record, with the scored text as its `response`.
        likelihoods: the labels.
        label_indices: [rows], the index of each row in `likelihoods`.
        removed: [rows, units], distinct and in the order of a `pqeid` table. Row 0 removes nothing.
        log_probs: [rows, targets], in nats.
        texts: the text of each target, without markup and citation markers.
        token_counts: [targets]; estimated from the text's length if the labels have no offsets.
    """

    record: Record
    likelihoods: Likelihoods
    label_indices: Indices
    removed: Mask
    log_probs: Floats
    texts: list[str]
    token_counts: Floats

    @classmethod
    def from_labels(cls, record: Record, likelihoods: Likelihoods) -> Self:
        """Return the table of `likelihoods`, whose removals index the units of `record`."""
        record = record.replace(response=likelihoods.response)
        removed = np.zeros((len(likelihoods.removed), len(record.texts)), dtype=bool)
        row_indices = np.repeat(np.arange(len(removed)), list(map(len, likelihoods.removed)))
        removed[row_indices, np.fromiter(chain.from_iterable(likelihoods.removed), int)] = True
        order = np.unique(removed[:, ::-1], axis=0, return_index=True)[1]
        statements = record.statements
        texts = [" ".join(s.plain_text for s in statements).strip() or likelihoods.response]
        membership = np.ones((len(likelihoods.spans), 1))
        if len(likelihoods.spans) > 1:
            spans = [(statement.start, statement.end) for statement in statements]
            membership = np.hstack([membership, build_span_matrix(likelihoods.spans, spans)])
            texts += [statement.plain_text or statement.text for statement in statements]
            token_counts = membership.sum(0)
        else:
            token_counts = np.array([len(likelihoods.response) / _CHARACTERS_PER_TOKEN])
        log_probs = np.array(likelihoods.log_probs)[order] @ membership
        return cls(
            record, likelihoods, order, removed[order], log_probs, texts, token_counts.clip(1)
        )

    @property
    def unit_count(self) -> int:
        return int(self.removed.shape[1])

    @property
    def is_full(self) -> bool:
        """Whether every subset of the units is stored."""
        return bool(len(self.removed) == 2**self.unit_count)

    @cached_property
    def drops(self) -> Floats:
        """[rows, targets]: the log-probability with all units, minus that of each row."""
        drops: Floats = self.log_probs[0] - self.log_probs
        return drops

    def has_all_removals(self, size: int) -> bool:
        """Return whether every removal of `size` units is stored."""
        return bool((self.removed.sum(1) == size).sum() == comb(self.unit_count, size))

    def get_drops(self, removed: Mask) -> Floats:
        """Return [subsets, targets] for `removed` [subsets, units]. The table must be full."""
        drops: Floats = self.drops[_to_table_indices(removed)]
        return drops

    def get_likelihoods(self, removed: Mask) -> Likelihoods:
        """Return the labels of a full table for `removed`, which must include the empty removal."""
        labels, indices = self.likelihoods, self.label_indices[_to_table_indices(removed)]
        rows = {
            "removed": [labels.removed[i] for i in indices],
            "log_probs": [labels.log_probs[i] for i in indices],
        }
        return labels.model_copy(update=rows)


class DropEstimate(NamedTuple):
    """One method's estimate for a `DropTable`.

    Attributes:
        scores: [targets, units], higher where the target depends more on the unit.
        drops: [rows, targets], the prediction for each row of the table.
        call_count: the number of teacher calls that the method needs.
        has_interactions: whether `drops` is in nats and can have nonzero pair dividends.
    """

    scores: Floats
    drops: Floats
    call_count: int = 0
    has_interactions: bool = False


# Returns one estimate for each table, in order.
DropMethod = Callable[[Sequence[DropTable]], Iterable[DropEstimate]]
