"""Render audits as one HTML page that needs no network and runs no script."""

from collections.abc import Sequence
from typing import NamedTuple

from knot.audit.results import AuditResult, Dividend, Finding, Game, GameAudit
from knot.reporting import audit_text
from knot.reporting.escaping import render_template

# In pixels.
_LABEL_WIDTH, _COLUMN_WIDTH = 168, 46
_HEADER_HEIGHT, _ROW_HEIGHT = 66, 24
_MIN_NODE_RADIUS, _MAX_NODE_RADIUS = 14, 21
_MIN_EDGE_WIDTH, _MAX_EDGE_WIDTH = 1.5, 7
# With more units, the diagram omits those that have no finding and are in no relation.
_MAX_UNFILTERED_UNITS = 12
_FINDING_RANKS = {finding: rank for rank, finding in enumerate([*Finding, None])}


class _Mark(NamedTuple):
    """A dividend with the x of each of its units. `size` is a node's radius or an edge's width."""

    dividend: Dividend
    xs: list[int]
    y: int
    size: float


class _Diagram(NamedTuple):
    nodes: list[_Mark]
    edges: list[_Mark]
    width: int
    height: int
    omitted_unit_count: int


def render_audit_page(results: Sequence[AuditResult]) -> str:
    """Return an HTML page with a section for each of `results`."""
    return render_template(
        "audit.html", results=results, text=audit_text, build_diagram=_build_diagram
    )


def _list_relations(audit: GameAudit) -> list[Dividend]:
    """Return the sets with a finding and, for two answers, all others beyond the margin."""
    relations = [
        dividend
        for dividend in audit.dividends
        if len(dividend.units) > 1
        and (
            dividend.finding or (audit.game == Game.ANSWERS and abs(dividend.value) > audit.margin)
        )
    ]
    return sorted(relations, key=lambda d: (_FINDING_RANKS[d.finding], -abs(d.value)))


def _build_diagram(audit: GameAudit) -> _Diagram:
    """Give each unit a column and each relation its own row, so no two edges can meet."""
    relations = _list_relations(audit)
    related_units = {*relation.units for relation in relations}
    singles = [dividend for dividend in audit.dividends if len(dividend.units) == 1]
    columns = [
        single
        for single in singles
        if len(singles) <= _MAX_UNFILTERED_UNITS
        or single.finding
        or single.units[0] in related_units
    ]
    label_width = _LABEL_WIDTH if relations else _COLUMN_WIDTH
    x_by_unit = {
        single.units[0]: label_width + index * _COLUMN_WIDTH + _COLUMN_WIDTH // 2
        for index, single in enumerate(columns)
    }
    max_value = max(audit.margin, *(abs(dividend.value) for dividend in audit.dividends))

    def create_mark(dividend: Dividend, y: int, min_size: float, max_size: float) -> _Mark:
        size = min_size + (max_size - min_size) * abs(dividend.value) / max_value
        return _Mark(dividend, [x_by_unit[unit] for unit in dividend.units], y, round(size, 1))

    height = _HEADER_HEIGHT + len(relations) * _ROW_HEIGHT
    rows = zip(
        relations, range(_HEADER_HEIGHT + _ROW_HEIGHT // 2, height, _ROW_HEIGHT), strict=True
    )
    return _Diagram(
        [create_mark(d, _COLUMN_WIDTH // 2, _MIN_NODE_RADIUS, _MAX_NODE_RADIUS) for d in columns],
        [create_mark(d, y, _MIN_EDGE_WIDTH, _MAX_EDGE_WIDTH) for d, y in rows],
        width=label_width + len(columns) * _COLUMN_WIDTH,
        height=height,
        omitted_unit_count=len(singles) - len(columns),
    )
