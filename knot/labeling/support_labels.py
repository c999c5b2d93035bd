"""The labels of the support head: spans of a logged response that are marked as supported."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from knot.errors import KnotError
from knot.records import Record


class SupportLabel(NamedTuple):
    """Character offsets in a response, and whether the units support all that is between them."""

    start: int
    end: int
    is_supported: bool


def get_labeled_response(record: Record) -> str:
    """Return the response that the labels refer to, which a teacher's answer may have replaced."""
    return record.logged_response or record.response or ""


def get_support_labels(record: Record) -> list[SupportLabel]:
    """Return the entries of the field `statements` whose `start` and `supported` are not null."""
    entries, labels = (record.model_extra or {}).get("statements"), []
    length = len(get_labeled_response(record))
    for index, entry in enumerate(entries if isinstance(entries, list) else []):
        if not isinstance(entry, Mapping) or None in map(entry.get, ("start", "supported")):
            continue
        start, end, supported = (entry.get(name) for name in ("start", "end", "supported"))
        location = f"record {record.id}: statements.{index}"
        if supported not in (True, False):
            raise KnotError(
                f"{location}.supported must be true, false or null; got {supported!r:.40}"
            )
        if not (type(start) is int and type(end) is int and 0 <= start < end <= length):
            raise KnotError(
                f"{location} needs integers 0 <= start < end <= {length}, the number of characters "
                f"in the response; got {start!r:.20} and {end!r:.20}"
            )
        labels.append(SupportLabel(start, end, bool(supported)))
    return labels


def get_support_weight(record: Record) -> float:
    """Return the field `support_weight`: how much each label of `record` counts in training."""
    weight = (record.model_extra or {}).get("support_weight", 1)
    if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
        raise KnotError(f"record {record.id}: support_weight must be 0 or more; got {weight!r:.40}")
    return weight


def select_support_records(records: Iterable[Record], split: str | None = None) -> list[Record]:
    """Return the `records` that have support labels; only those of `split` if it is given."""
    return [r for r in records if split in (None, r.split) and get_support_labels(r)]
