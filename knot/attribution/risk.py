"""Risk@k (Eq. 42): high if the top k units are necessary for the answer but not sufficient."""

from collections.abc import Sequence

import numpy as np

from knot.records import Floats, Mask, Record, build_removal_mask
from knot.text.bm25 import compute_bm25


def select_top_units(record: Record, scores: Floats, k_values: Sequence[int]) -> Mask:
    """Return [k_values, units]: the k units with the highest `scores`. BM25 breaks ties."""
    relevance = np.array(compute_bm25(record.formatted_question, record.texts))
    order = np.lexsort([-relevance, -scores.round(9)])
    return build_removal_mask([order[:k] for k in k_values], len(order))


def compute_risk_at_k(drop: float, sufficiency: float) -> float:
    """Combine Drop@k and Suff@k, both in [0, 1]."""
    return (drop + 1 - sufficiency) / 2
