from pathlib import Path

import pytest
from chromium import open_chromium
from conftest import lines

from knot.labeling.summary import NO_CHANGE_WARNING
from knot.reporting.evaluation_text import format_evaluation
from knot.reporting.tables import build_view_table
from knot.runtime.storage import read_json

STORED_RUN = Path(__file__).parents[1] / "stored" / "v1" / "run"
MARKUP = "<script>document.title='x'</script><b>$bold$</b> <img src=x> {{ 1 + 1 }}"


@pytest.fixture
def page():
    with open_chromium() as browser:
        yield browser.new_page()


@pytest.mark.slow
def test_report_in_browser_compares_checkpoints_offline_and_escapes_markup(
    knot, server, write, page
):
    records = [
        {
            "question": f"Who built bridge {n}? {MARKUP}",
            "units": [MARKUP, f"Voss{n} built it.", "It rained."],
            "answer": f"Voss{n}" if n % 3 else "Lee",
            "dataset": MARKUP if n % 2 else "plain",
        }
        for n in range(6)
    ]
    options = [
        "live.questions=6",
        "live.dev=1",
        "oracle.units=3",
        "baselines=[BM25]",
        "output_dir=e",
    ]
    path = write("q.jsonl", records)
    checkpoints = f"checkpoint=[{STORED_RUN},bundled]"
    output = knot("evaluate", checkpoints, f"data.path={path}", *server.options, *options)
    metrics = read_json(Path("e/metrics.json"))
    live = metrics["live"]["methods"]
    assert [live[m]["calls"] for m in ("LOO", "MC-S4", "MC-S16", "LLM-Rank")] == [4, 13, 49, 3]
    assert live["LLM-Rank"]["failed"] == live["LOO"]["drop@1"] == 1 > live["Random"]["drop@1"]
    assert metrics["risk"]["error"] == 1 / 3 and "Risk@2, by agreement" in output.out

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url := Path("e/report.html").resolve().as_uri())
    assert requests == [url] and page.title() == "Knot evaluation"
    assert page.locator("script, img, .example td b").count() == 0
    cells = page.locator(".example").first.locator("td.text")
    assert cells.all_inner_texts()[0] == MARKUP
    shades = [float(cell.get_attribute("style").split()[-1][:-1]) for cell in cells.all()]
    assert shades[1] == max(shades) > 0
    text = page.inner_text("body")
    for part in ("Knot (run)", "Knot (bundled)", "Calibration", "Oracle from", "Table 7"):
        assert part in text
    assert all(f"Figure {number}:" in text for number in (2, 3, 4, 5, 6, 8))
    assert page.locator("figure svg").count() >= 7 and page.locator("td small").count() > 50
    widths = page.locator(".scroll").first.evaluate("e => [e.scrollWidth, e.clientWidth]")
    assert widths[0] == widths[1]
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_train_and_report_warn_when_all_labels_are_zero(knot, server, write, no_baselines):
    write("q.jsonl", [{"question": f"Q{n}?", "units": ["Fog.", "Rain."]} for n in range(6)])
    output = knot("train", "data.path=q.jsonl", *server.options, "model.epochs=1", "output_dir=r")
    assert NO_CHANGE_WARNING in output.out
    assert not any(s["sensitivity"] for r in lines("r/labels.jsonl") for s in r["subsets"])
    knot("evaluate", "checkpoint=r", "output_dir=e")
    assert NO_CHANGE_WARNING[:30] in Path("e/report.html").read_text()


def test_version_1_metrics_are_printed():
    metrics = read_json(STORED_RUN / "metrics.json")
    text = format_evaluation(metrics)
    assert text.startswith("All test rows") and f"{metrics['methods']['Knot']['mse']:.3f}" in text


def test_view_table_marks_ties_at_display_precision_and_drops_undefined_columns():
    errors = {"a": 0.1001, "b": 0.1002, "-": 0.3}
    methods = {name: {"mse": mse, "pearson": None, "lift": 1.0} for name, mse in errors.items()}
    table = build_view_table("Title", {"methods": methods, "questions": 1200})
    assert (table.title, table.headings) == ("Title (1,200 questions)", ["Method", "MSE", "Lift"])
    assert [row[1].is_best for row in table.rows] == [True, True, False]
    assert not any(row[2].is_best for row in table.rows)
