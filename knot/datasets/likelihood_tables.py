"""Read a log's `log_probs` as likelihood labels, if it has a value for every subset of units."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from knot.datasets.cells import parse_list
from knot.errors import KnotError
from knot.likelihoods import Likelihoods

log = logging.getLogger(__name__)


def _get_list(value: Any) -> list[Any]:
    items = parse_list(value) if isinstance(value, str) else value
    return items if isinstance(items, list) else []


def _is_table(row: Mapping[str, Any], values: list[Any]) -> bool:
    """Return whether `values` are 2^n numbers, and `row` has a list of n items but no tokens."""
    if len(values).bit_count() != 1 or not all(isinstance(v, int | float | None) for v in values):
        return False
    lengths = {name: len(_get_list(value)) for name, value in row.items() if name != "log_probs"}
    has_tokens = any("token" in str(name) and n == len(values) for name, n in lengths.items())
    return len(values) > 1 and len(values).bit_length() - 1 in lengths.values() and not has_tokens


class TableDetector:
    """Decides for a whole source, since a list of token values can have 2^units items by chance."""

    def __init__(self) -> None:
        self._row_counts: Counter[bool] = Counter()

    def observe_row(self, row: Mapping[str, Any]) -> None:
        """Count whether the `log_probs` of `row`, if it has any, have the shape of a table."""
        if values := _get_list(row.get("log_probs")):
            self._row_counts[_is_table(row, values)] += 1

    def read_table(self, fields: Mapping[str, Any]) -> dict[str, Likelihoods]:
        """Return the field to add to a record's `fields`: its table as `likelihoods`, or none."""
        if self._row_counts[False] or "likelihoods" in fields:
            return {}
        table, response = _get_list(fields.get("log_probs")), fields.get("response")
        unit_count = len(_get_list(fields.get("units")))
        if not (unit_count and len(table) == 2**unit_count and response):
            return {}
        try:
            return {"likelihoods": Likelihoods.from_table(str(response), table)}
        except ValidationError:
            raise KnotError("log_probs needs a finite last value, which keeps all units") from None

    def log_result(self) -> None:
        """Warn if a minority of the rows prevents reading the others as tables."""
        if 0 < self._row_counts[False] < self._row_counts[True]:
            log.warning(
                "`log_probs` is not read as labels: in %d records it does not have 2^units values.",
                self._row_counts[False],
            )
