"""Tables of metrics, for the terminal and for HTML pages."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from tabulate import tabulate

from knot.reporting.escaping import escape_terminal_text
from knot.results import GroupStatistics, Interval, View

MISSING_VALUE = "-"

_HEADINGS = {
    "spearman_within": "Spearman/q",
    "shapley_spearman": "Shapley Spearman",
    "statement_lds": "Statement LDS",
    "calls": "Calls/Q",
    "error@10%": "Error in top 10%",
    "auroc_within": "AUROC/benchmark",
    "subquestion": "Subquestions",
    "retained_share": "Share retained",
    "retained_sensitivity": "Sensitivity, retained",
    "full_correct": "Right, all units",
    "perturbed_correct": "Right, after removal",
    "no_knowledge_correct": "Right, no units",
}
_ACRONYMS = {"mse", "mae", "rmse", "ece", "ndcg", "auroc", "auprc", "lds"}
_LOWER_IS_BETTER = {"mse", "mae", "rmse", "ece"}
_UNRANKED = {"calls", "failed", "error", "predicted", "survives", "tokens_saved", "units_kept"}
_ONE_DECIMAL = {"calls", "units", "words", "units_kept", "removals", "statements", "total_drop"}
_ONE_DECIMAL |= {"context", "retrieval", "subquestion", "reasoning", "given"}
_DECIMALS = 3
_COUNT_KEYS: Final = ("questions", "rows", "responses", "statements", "pairs")


class Cell(NamedTuple):
    text: str
    interval: str = ""
    is_best: bool = False


class Table(NamedTuple):
    """`str(table)` is its Markdown form, without `note` and intervals."""

    title: str
    headings: list[str]
    rows: list[list[Cell]]
    note: str = ""

    def __str__(self) -> str:
        rows = [[escape_terminal_text(cell.text) for cell in row] for row in self.rows]
        headings = list(map(escape_terminal_text, self.headings))
        body = tabulate(rows, headings, "github", disable_numparse=True)
        return f"{escape_terminal_text(self.title)}\n{body}"


def format_heading(key: str) -> str:
    """Return the column heading of the metric `key`."""
    if key.split("@")[0] in _ACRONYMS:
        return key.upper()
    return _HEADINGS.get(key, key.replace("_", " ").capitalize())


def _format_value(value: float | None, key: str) -> str:
    if value is None:
        return MISSING_VALUE
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:z.{1 if key in _ONE_DECIMAL else _DECIMALS}f}"


def _format_interval(interval: Interval, format_spec: str = "z.3f") -> str:
    return " to ".join(format(bound, format_spec) for bound in interval or [])


def _build_column(
    key: str, values: Sequence[float | None], intervals: Sequence[Interval] = ()
) -> list[Cell]:
    """Mark the best values at display precision, unless all values tie."""
    if key in _UNRANKED:
        return [Cell(_format_value(value, key)) for value in values]
    distinct = {round(value, _DECIMALS) for value in values if value is not None}
    best = (min if key in _LOWER_IS_BETTER else max)(distinct) if len(distinct) > 1 else None
    return [
        Cell(
            _format_value(value, key),
            _format_interval(interval),
            value is not None and round(value, _DECIMALS) == best,
        )
        for value, interval in zip(values, intervals or [None] * len(values), strict=True)
    ]


def _transpose_metrics(metrics: GroupStatistics) -> dict[str, list[float | None]]:
    """Return the values of each metric that is defined in at least one row."""
    rows = list(metrics.values())
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    return {key: values for key, values in columns.items() if set(values) != {None}}


def _build_table(title: str, columns: Sequence[tuple[str, Sequence[Cell]]], note: str) -> Table:
    headings, cells = zip(*columns, strict=True)
    return Table(title, list(headings), [list(row) for row in zip(*cells, strict=True)], note)


def build_view_table(title: str, view: View, note: str = "") -> Table:
    """Return a table with a row for each method of `view` and a column for each metric."""
    methods, intervals = view["methods"], view.get("intervals", {}).values()
    columns = [("Method", list(map(Cell, methods)))]
    for key, values in _transpose_metrics(methods).items():
        if key != "failed" or any(values):
            cells = _build_column(key, values, [by_metric[key] for by_metric in intervals])
            columns.append((format_heading(key), cells))
    if (differences := view.get("differences")) and any(differences["intervals"].values()):
        texts = [_format_interval(differences["intervals"].get(name), "+z.3f") for name in methods]
        heading = f"{format_heading(differences['metric'])} minus {differences['from']}'s"
        columns.append((heading, [Cell(text or MISSING_VALUE) for text in texts]))
    size = ", ".join(f"{view[name]:,} {name}" for name in _COUNT_KEYS if name in view)
    return _build_table(f"{title} ({size})", columns, note)


def build_metric_table(title: str, views: Mapping[str, View], key: str) -> Table:
    """Return a table with a row for each method and a column of `key` for each of `views`."""
    methods = next(iter(views.values()))["methods"]
    columns = [
        (name, _build_column(key, [view["methods"][method][key] for method in methods]))
        for name, view in views.items()
    ]
    return _build_table(title, [("Method", list(map(Cell, methods))), *columns], "")


def build_statistics_table(
    title: str, group_heading: str, statistics: GroupStatistics, note: str = ""
) -> Table:
    """Return a table with a row for each group of `statistics`, under `group_heading`."""
    columns = [
        (format_heading(key), [Cell(_format_value(value, key)) for value in values])
        for key, values in _transpose_metrics(statistics).items()
    ]
    return _build_table(title, [(group_heading, list(map(Cell, statistics))), *columns], note)
