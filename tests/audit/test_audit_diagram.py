import re
from itertools import combinations
from xml.etree import ElementTree

import pytest
from scripted import Scripted

from knot import FunctionTeacher, audit_record
from knot.reporting.audit_page import render_audit_page


def get_bounds(group):
    """Return (left, top, right, bottom) of the lines and circles in the SVG `group`."""
    discs = [[float(c.get(name)) for name in ("cx", "cy", "r")] for c in group.iter("circle")]
    radius = float(group.get("stroke-width")) / 2
    for line in group.iter("line"):
        discs += [[float(line.get(f"x{end}")), float(line.get(f"y{end}")), radius] for end in "12"]
    lefts, tops, rights, bottoms = zip(
        *((x - r, y - r, x + r, y + r) for x, y, r in discs), strict=True
    )
    return min(lefts), min(tops), max(rights), max(bottoms)


def read_relations(svg_text):
    """Check that no two marks overlap, and return the units under the dots of each edge."""
    svg = ElementTree.fromstring(svg_text)
    groups = svg.findall("g")
    bounds = list(map(get_bounds, groups))
    for a, b in combinations(bounds, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    width, height = float(svg.get("width")), float(svg.get("height"))
    assert all(min(b) >= 0 and b[2] <= width and b[3] <= height for b in bounds)
    nodes = [group for group in groups if group.find("line") is None]
    unit_by_x = {node.find("circle").get("cx"): int(node.find("text").text[1:]) for node in nodes}
    edges = [group for group in groups if group not in nodes]
    return {tuple(unit_by_x[dot.get("cx")] for dot in edge.iter("circle")) for edge in edges}


def read_diagrams(result):
    return list(map(read_relations, re.findall("(?s)<svg.*?</svg>", render_audit_page([result]))))


@pytest.mark.parametrize(
    ("unit_count", "compute_log_odds", "relation_count"),
    [
        (1, len, 0),
        (5, bool, 26),  # Every set of redundant units has a dividend.
        (6, lambda kept: sum((-1) ** unit for unit in kept), 9),  # Opposing pairs have none.
        (14, lambda kept: {0, 13} <= kept, 1),
    ],
)
def test_diagram_draws_every_relation_without_overlap(unit_count, compute_log_odds, relation_count):
    def score_letter(message, letter):
        kept = set(map(int, re.findall(r"\d+", message)))
        return float(compute_log_odds(kept) * (f"{letter}. Voss" in message))

    row = {"question": "Who?", "choices": ["Voss", "Hale"], "units": list(range(unit_count))}
    result = audit_record(row, Scripted(score=score_letter), config={"shapley_rounds": 0})
    [relations] = read_diagrams(result)
    assert len(relations) == relation_count
    assert relations == {d.units for d in result.dividends[unit_count:] if d.finding}


def test_each_statement_has_its_own_diagram_and_markup_stays_text():
    def score_response(question, passages, response):
        return -10 * sum(
            word in response for word in ("red", "tan", "oak", "elm") if word not in passages
        )

    row = {
        "question": "Which?",
        "units": ["red", "tan", "oak", "elm"],
        "response": "It is red, tan and `<script>` oak. The other one is <img src=x> elm.",
    }
    result = audit_record(row, FunctionTeacher(pytest.fail, log_likelihood_function=score_response))
    assert read_diagrams(result) == [{(0, 1, 2)}, set()]
    html = render_audit_page([result])
    assert "&lt;script&gt;" in html and "<script" not in html and "<img" not in html
