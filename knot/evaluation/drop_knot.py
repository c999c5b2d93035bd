"""Knot's estimates for likelihood labels, with no calls or with a full table as the teacher."""

from collections.abc import Iterator, Sequence

import numpy as np

from knot.api import Knot
from knot.evaluation.drop_table import DropEstimate, DropTable


def estimate_with_knot(
    model: Knot, calls: int, tables: Sequence[DropTable]
) -> Iterator[DropEstimate]:
    """Yield the result of `attribute_response` for each of `tables`.

    Args:
        model: the estimator.
        calls: the number of rows to read from each table, which must be full unless this is 0.
        tables: the labels.
    """
    estimates = model.estimate_records(table.record for table in tables)
    for table, estimate in zip(tables, estimates, strict=True):
        if calls:
            likelihoods = table.get_likelihoods(estimate.select_removals(calls))
            result = estimate.correct_statements(likelihoods)
        else:
            result = estimate.attribute_statements()
        scores = np.array([result.scores, *(statement.scores for statement in result.statements)])
        statement_drops = result.predict_log_prob_drop(table.removed)
        drops = np.column_stack([statement_drops.sum(1), statement_drops])
        targets = slice(len(table.texts))
        yield DropEstimate(
            scores[targets], drops[:, targets], result.call_count, has_interactions=True
        )
