"""The likelihood oracle: the teacher scores a fixed response under every removal of a few units."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from knot.attribution.shapley import enumerate_subsets
from knot.labeling.collection import remove_labels
from knot.records import Record
from knot.runtime.distributed import DistributedContext
from knot.runtime.progress import iter_with_progress
from knot.teachers.base import RecordRejectedError, Teacher
from knot.teachers.responses import is_long_response

log = logging.getLogger(__name__)


def get_scored_response(record: Record) -> str | None:
    """Return the text that the labels of `record` score, or else its response if that is long."""
    if record.likelihoods:
        return record.likelihoods.response
    response = record.logged_response or record.response
    return response if response and is_long_response(response) else None


def label_full_tables(
    records: Sequence[Record], teacher: Teacher, distributed_context: DistributedContext
) -> list[Record]:
    """Return `records` on every rank, with the likelihoods of all removals as their only labels.

    Args:
        records: each has a `get_scored_response`. One that `teacher` rejects is marked as skipped.
        teacher: a teacher that can score text.
        distributed_context: the ranks that share the calls.
    """

    def label_shard(shard: Sequence[Record]) -> Iterator[Record]:
        for source in shard:
            record = remove_labels(source).replace(
                response=get_scored_response(source), teacher=teacher.describe()
            )
            [result] = teacher.compute_likelihoods([(record, enumerate_subsets(len(record.texts)))])
            if isinstance(result, RecordRejectedError):
                log.warning("Skipped record %s: it %s.", record.id, result)
                yield record.replace(skipped=str(result))
            else:
                yield record.replace(likelihoods=result)

    results = distributed_context.map(label_shard, records, block=4)
    with redirect_stdout(sys.stderr):
        return list(iter_with_progress("likelihood oracle", results, len(records)))
