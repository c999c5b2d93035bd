"""A table of measured and published figures, and the timer for the experiments."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

SEED = 20260925


@dataclass(frozen=True)
class Report:
    """Rows of measured figures, with the paper's for comparison. NaN marks an undefined one."""

    title: str
    columns: Sequence[str]
    rows: Mapping[str, Sequence[float]]
    paper: Mapping[str, Sequence[float | None]] = field(default_factory=dict)
    formats: Sequence[str] | None = None

    def __str__(self) -> str:
        formats = self.formats or [".3f"] * len(self.columns)
        body = [
            [
                name,
                *map(
                    _format_cell, row, self.paper.get(name, [None] * len(row)), formats, strict=True
                ),
            ]
            for name, row in self.rows.items()
        ]
        table = tabulate(body, ["", *self.columns], tablefmt="github", disable_numparse=True)
        note = " The paper's figures are in brackets." if self.paper else ""
        return f"{self.title}.{note}\n\n{table}"


def compute_rate(count: float, total: float) -> float:
    """Return ``count / total``, or NaN if ``total`` is 0."""
    return count / total if total else math.nan


def measure_best_times(
    functions: Mapping[str, Callable[[], object]], repeats: int
) -> dict[str, float]:
    """Return each function's minimum CPU seconds over ``repeats`` interleaved runs."""
    # The first run is a warm-up. Fast functions are looped to exceed the clock's resolution.
    loops = {
        name: max(1, int(0.01 / max(_measure_seconds(function, 1), 1e-6)))
        for name, function in functions.items()
    }
    runs = [
        {name: _measure_seconds(function, loops[name]) for name, function in functions.items()}
        for _ in range(repeats)
    ]
    return {name: min(run[name] for run in runs) for name in functions}


def _measure_seconds(function: Callable[[], object], loops: int) -> float:
    start = time.process_time()
    for _ in range(loops):
        function()
    return (time.process_time() - start) / loops


def _format_cell(measured: float, published: float | None, spec: str) -> str:
    def format_value(value: float) -> str:
        return "-" if math.isnan(value) else format(value, spec)

    return (
        format_value(measured)
        if published is None
        else f"{format_value(measured)} [{format_value(published)}]"
    )
