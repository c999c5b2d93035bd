import json
import os
import re
import shlex
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from test_docs import ROOT, extract_code_blocks

from knot import Knot
from knot.cli import main
from knot.datasets.files import read_records

UNITS = [
    {"id": "returns", "source": "help.md", "text": "Hello. Tents can be returned within 30 days."},
    {"id": "fog", "text": "Fog is common in Orrin. </script><!-- <b>"},
]
QUOTE = "Tents can be returned within 30 days."
SUPPORTED = "Tents can be returned within 30 days [2]."
UNSUPPORTED = "Every buyer also receives a free lobster dinner in Paris."
RECORD = {"question": "What is the policy?", "units": UNITS}
LOG = [
    RECORD | {"id": "supported", "response": f"{SUPPORTED} Fog is very common in Orrin."},
    RECORD
    | {
        "id": "unsupported",
        "response": f"{SUPPORTED} {UNSUPPORTED}",
        "chat_history": [{"role": "user", "content": "Hi"}],
    },
]


@pytest.fixture(scope="module", autouse=True)
def model():
    """The commands share one estimator, so that its models are loaded once."""
    model = Knot.load()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Knot, "load", lambda *_, **__: model)
        yield model


@pytest.fixture
def log(write):
    return write("logs.jsonl", LOG)


def read_entries(path):
    html = Path(path).read_text("utf-8")
    return list(map(json.loads, re.findall(r'class="entry">(.*?)</script>', html)))


def list_tags(html):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(html)
    return tags


def test_score_with_html_writes_support_to_page_only(knot, log):
    plain = knot("score", log, "--json", "--explain").out
    assert knot("score", log, "--json", "--explain", "--html", "new/page.html").out == plain
    assert "support" not in json.loads(plain.splitlines()[0])["statements"][0]
    first, second = read_entries("new/page.html")
    assert (first["id"], first["units"][0], first["risk"]) == ("supported", UNITS[0], None)
    assert [bool(statement["reason"]) for statement in second["statements"]] == [False, True]
    assert (second["sufficient"], second["turns"][0]["text"]) == ([0], "Hi")


def test_score_without_support_prints_quotes_and_never_computes_support(knot, log, monkeypatch):
    fail = property(lambda _: pytest.fail("support was computed"))
    monkeypatch.setattr("knot.attribution.evidence.ResponseEvidence.supports", fail)
    text = knot("score", log).out
    assert f'      [0] (returns) "{QUOTE}"\n      wrong marker [2]: it names unit [1]\n' in text
    assert f"{UNSUPPORTED}  <- no unit\n" in text and "UNSUPPORTED" not in text
    assert len(knot("score", log, "--json").out.splitlines()) == 2


def test_score_with_support_prints_reason(knot, log):
    line = knot("score", log, "--support", "--json").out.splitlines()[1]
    supported, unsupported = json.loads(line)["statements"]
    assert supported["support"] > 0.5 > unsupported["support"] and unsupported["is_claim"]
    text = knot("score", log, "--support").out
    assert text.count("UNSUPPORTED") == 1 and f"): {unsupported['reason']}\n" in text


def test_review_with_html_writes_queue_order_and_honors_top(knot, write):
    log = write("logs.jsonl", [*LOG, RECORD | {"id": "unanswered"}])
    output = knot("review", log, "--json", "--html", "page.html").out
    queue = list(map(json.loads, output.splitlines()))
    assert [line["id"] for line in queue] == ["unanswered", "unsupported", "supported"]
    assert [(entry["id"], entry["risk"]) for entry in read_entries("page.html")] == [
        (line["id"], line["risk"]) for line in queue
    ]
    Path("queue.jsonl").write_text(output)
    assert [len(record.turns) for _, record in read_records("queue.jsonl")] == [0, 1, 0]
    text = knot("review", log, "--top", "2", "--html", "page.html").out
    assert [entry["id"] for entry in read_entries("page.html")] == ["unanswered", "unsupported"]
    assert queue[1]["statement"] == UNSUPPORTED and f"riskiest sentence: {UNSUPPORTED}" in text
    assert f"): {queue[1]['reason']}\n" in text


def test_score_with_teacher_shows_both_responses_on_page(knot, write, server):
    record = {"question": "Who built it?", "units": ["Voss built it."], "response": "voss"}
    knot("score", write("a.jsonl", [record]), "--html", "page.html", "--calls", 1, *server.options)
    [entry] = read_entries("page.html")
    assert (entry["response"], *entry["other_responses"].values()) == ("Voss", "voss")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("logs.jsonl", "the input file"),
        ("link.html", "the input file"),
        ("other.jsonl", "not HTML"),
        ("logs.jsonl/page.html", "cannot be written"),
        *[(path, "a regular file") for path in (".", "", "-", "new/")],
    ],
)
def test_invalid_html_path_fails_before_records_are_read(knot, path, message):
    for name in ("logs.jsonl", "other.jsonl"):
        Path(name).write_text("invalid")
    Path("link.html").symlink_to("logs.jsonl")
    assert message in knot("score", "logs.jsonl", "--html", path, status=1).err
    assert [file.read_text() for file in Path().iterdir()] == ["invalid"] * 3


def test_interrupted_command_keeps_previous_page(knot, log, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    Path("page.html").write_text("previous")
    monkeypatch.setattr("knot.cli.score.create_page_entry", raise_interrupt)
    knot("score", log, "--html", "page.html", status=130)
    assert sorted(os.listdir()) == ["logs.jsonl", "page.html"]  # noqa: PTH208
    assert Path("page.html").read_text() == "previous"


def test_closed_pipe_does_not_truncate_page(log, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["score", str(log), "--html", "page.html"]) == 0
    assert len(read_entries("page.html")) == 2


def test_notebook_output_has_static_fallback_and_escapes_markup(model):
    result = model.attribute_response("<b>Policy?", UNITS, f"{LOG[0]['response']} {UNSUPPORTED}")
    output = result._repr_html_()
    assert {"script", "b"}.isdisjoint(list_tags(output)) and "b" not in list_tags(result.to_html())
    fallback = output.partition("</iframe>")[2]
    for text in (QUOTE, "help.md", "Wrong marker", "Unsupported"):
        assert text in fallback


def test_documented_page_examples_run(knot, log):
    page = ROOT / "docs" / "page.md"
    exec("\n".join(extract_code_blocks(page, "python")), {})
    for line in extract_code_blocks(page, "sh")[0].splitlines():
        knot(*shlex.split(line, comments=True)[1:])
    pages = sorted(Path().glob("*.html"))
    assert [len(read_entries(path)) for path in pages] == [1, 2, 2]
