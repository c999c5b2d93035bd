"""Table 10: the cost of exact and third-order decomposition."""

from collections.abc import Callable
from functools import partial

import numpy as np

import pqeid
from pqeid.reproduce.report import SEED, Report, measure_best_times

PAPER_TABLE_10 = {
    "10": (1024, 176, 5.8, 1.5, 0.7),
    "14": (16384, 470, 34.9, 36.5, 2.1),
    "16": (65536, 697, 94.0, 172.0, 3.3),
    "18": (262144, 988, 265.3, 755.9, 4.7),
    "20": (1048576, 1351, 776.1, 3325.1, 6.6),
}


def compute_table10(*, trials: int = 5, seed: int = SEED) -> list[Report]:
    """Time the transforms, once the scores are known."""
    rng = np.random.default_rng(seed)
    rows = {}
    for name in PAPER_TABLE_10:
        units = int(name)
        values = rng.normal(size=1 << units)
        jobs: dict[str, Callable[[], object]] = {
            "exact": partial(pqeid.mobius, values),
            "truncated": partial(pqeid.dividends, values, units, 3),
        }
        exact, truncated = pqeid.count_coalitions(units), pqeid.count_coalitions(units, 3)
        times = [1000 * seconds for seconds in measure_best_times(jobs, trials).values()]
        rows[name] = (exact, truncated, exact / truncated, *times)
    columns = ("coalitions", "at order 3", "reduction", "exact, ms", "order 3, ms")
    formats = (",.0f", ",.0f", ".1f", ".2f", ".2f")
    return [Report("Table 10: scaling with the units", columns, rows, PAPER_TABLE_10, formats)]
