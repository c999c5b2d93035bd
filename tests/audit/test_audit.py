import json
import math
from pathlib import Path

import pytest
from pytest import approx
from scripted import Scripted

import pqeid
from knot import FunctionTeacher, KnotError, LocalTeacher
from knot.audit.answers import NO_RIVAL, select_answers
from knot.audit.api import audit_record, audit_records
from knot.audit.results import AuditResult, Finding, TeacherAbstention
from knot.config import AuditOptions
from knot.records import Record
from knot.reporting.audit_page import render_audit_page
from knot.reporting.audit_text import format_audit, format_findings

UNITS = [
    "Voss built it.",
    "The plans are hers, says a clerk.",
    "Hale claims the work.",
    "A key.",
    "One lock.",
]
ROW = {"id": "q", "question": "Who?", "choices": ["Voss", "Hale"], "units": UNITS[:3]}
NO_CHANGE = "No passage or set of passages changed the model's preferred answer"
NON_ANSWERS = [
    "",
    "<think>It could be Quill, or",
    "<think>Quill, perhaps.</think>",
    "Here is the answer to your question:",
    "I don't know.",
]


@pytest.fixture
def warnings(monkeypatch):
    """The warnings of `knot.audit`. The command line stops their propagation to caplog."""
    messages = []
    for module in ("api", "answers"):
        monkeypatch.setattr(
            f"knot.audit.{module}.log.warning", lambda text, *args: messages.append(text % args)
        )
    return messages


def score_known_game(message, continuation):
    """Two units are redundant, one opposes them, two are complementary, and A is favored."""
    if continuation not in ("A", "B"):
        return -len(continuation)
    context = message.split("Q:")[0]
    odds = 2 * ("Voss built" in context or "plans" in context) - 3 * ("Hale claims" in context)
    odds += 1.5 * ("key" in context and "lock" in context)
    return odds * (f"{continuation}. Voss" in message) + 5 * (continuation == "A")


def audit_units(units, teacher=None, **fields):
    teacher = teacher or Scripted(score=score_known_game)
    return audit_record(ROW | fields | {"units": units}, teacher)


def get_signs(result):
    return {dividend.units: dividend.sign for dividend in result.dividends if dividend.sign}


def test_audit_record_recovers_known_game(warnings):
    result = audit_units(UNITS)
    certified = {d.units: d.value for d in result.dividends if d.sign}
    assert certified == approx({(0,): 2, (1,): 2, (2,): -3, (0, 1): -2, (3, 4): 1.5})
    assert result.shapley == approx([1, 1, -3, 0.75, 0.75])
    assert (result.exact, result.calls, result.baseline) == (True, 652, 0)
    assert result.has_preference_change and not warnings
    findings = format_findings(result)
    assert list(findings) == [
        "Enough alone",
        "Enough only together",
        "Repeating each other",
        "Opposing each other",
    ]
    assert findings["Enough only together"] == ['U3 + U4 for "Voss" (+1.50)']
    for output in (format_audit(result), render_audit_page([result])):
        assert "log-odds over kept units" in output and "assumes that the true grouping" in output


def test_audit_record_accepts_record_mapping_and_path(write):
    teacher = Scripted(score=score_known_game)
    log_row = {"id": "q", "user_input": "Who?", "retrieved_contexts": UNITS[:3]}
    path = write("one.jsonl", [ROW])
    expected = audit_record(Record(**ROW), teacher, config=AuditOptions(max_order=2))
    assert expected.max_order == 2
    for source in (ROW, log_row | {"choices": ROW["choices"]}, path, str(path)):
        assert audit_record(source, teacher, config={"max_order": 2}) == expected


def test_audit_records_returns_one_result_per_record_up_to_limit(write, warnings):
    rows = [ROW, {"question": "Why?", "units": []}, ROW]
    for source in (rows, write("three.jsonl", rows)):
        first, second = audit_records(
            source, Scripted(score=score_known_game), config={"questions": 2}
        )
        assert get_signs(first) == {(0,): 1, (1,): 1, (2,): -1, (0, 1): -1}
        assert second.to_dict() == {
            "id": "2",
            "question": "Why?",
            "skipped": "has no units and no context",
            "units": [],
            "dividends": [],
            "shapley": [],
            "calls": 0,
            "format_version": 1,
        }
    assert warnings == ["Skipped record 2: it has no units and no context."] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"record": "two.jsonl"}, "has 2 records; use audit_records"),
        ({"record": {"question": "Who?"}}, "has `units` or `context`"),
        ({"config": {"max_cals": 9}}, "max_cals is not a known option"),
        ({"seed": -1}, "seed must be"),
        ({"teacher": "google/flan-t5-small"}, "teacher must be"),
        ({"teacher": FunctionTeacher(pytest.fail)}, "log-probabilities"),
    ],
)
def test_audit_record_rejects_invalid_arguments(arguments, message, write):
    write("two.jsonl", [ROW, ROW])
    with pytest.raises(KnotError, match=message):
        audit_record(**{"record": ROW, "teacher": Scripted()} | arguments)


def test_half_precision_teacher_gets_warning(warnings):
    teacher = Scripted(score=score_known_game)
    teacher.identity["dtype"] = "bfloat16"
    audit_record(ROW, teacher)
    assert len(warnings) == 1 and "Rounding in bfloat16" in warnings[0]


def test_to_dict_has_stored_fields_and_round_trips():
    result = audit_units(UNITS[:2])
    fields = json.loads(json.dumps(result.to_dict()))
    assert fields == result.to_dict() and AuditResult.model_validate(fields) == result
    assert " ".join(fields) == (
        "id question answers game condition passages units links groupings groupings_truncated "
        "exact max_order margin baseline dividends shapley shapley_intervals interaction_mass "
        "interaction_mass_given_order calls teacher format_version"
    )
    assert fields["passages"][0] == {"text": UNITS[0], "source": None}
    assert fields["dividends"][2] == {
        "units": [0, 1],
        "value": -2,
        "sign": -1,
        "reason": None,
        "finding": "repeat",
        "across_groupings": approx([-2, -2]),
        "across_orders": [-2, -2],
    }


def test_results_keep_caller_unit_ids():
    result = audit_units([{"text": UNITS[0], "doc_id": "kb-7"}, {"text": UNITS[2], "id": 12}])
    assert [passage["id"] for passage in result.to_dict()["passages"]] == ["kb-7", "12"]
    assert "kb-7" in format_audit(result) and "kb-7" in render_audit_page([result])


def test_copy_changes_no_answer_and_no_dividend():
    teacher = Scripted(
        lambda m: "Hale" if m.count("Hale") > m.count("Voss") else "Voss", score_known_game
    )
    original = audit_units(UNITS[:3], teacher, choices=None)
    copy = {"text": UNITS[2], "source": "x.example"}
    copied = audit_units([*UNITS[:3], copy], teacher, choices=None)
    assert copied.units[2].passages == (2, 3)
    assert copied.answers == original.answers == ("Voss", "Hale")
    assert copied.dividends == original.dividends


def test_select_answers_returns_most_probable_different_answer():
    def generate_answer(message):
        return {"a": "Mara Voss", "b": "Tobin Hale", "c": "Quill"}.get(message[0], "unanswerable")

    record = Record(question="Who?", units=list("abc"), response="Voss")
    teacher = Scripted(generate_answer, score_known_game)
    assert select_answers(teacher, record).answers == ("Voss", "Quill")
    assert select_answers(Scripted(lambda _: "Voss"), record).answers == ("Voss", NO_RIVAL)
    teacher = Scripted(score=lambda _, letter: "ACBD".index(letter))
    record = record.replace(choices=["x", "y", "Voss", "z"])
    assert select_answers(teacher, record).answers == ("Voss", "z")


def test_select_answers_strips_reasoning_and_markup():
    teacher = Scripted(lambda _: "<think>Not Reed.</think>**Hale** [2]", score_known_game)
    record = Record(question="Who?", units=["a"], response="<think>Quill?</think>\nVoss [1]")
    assert select_answers(teacher, record).answers == ("Voss", "Hale")
    teacher = Scripted(score=lambda _, letter: "ABC".index(letter))
    record = record.replace(choices=["Quill", "Voss", "Reed"], response="<think>A?</think>B")
    assert select_answers(teacher, record).answers == ("Voss", "Reed")


@pytest.mark.parametrize("text", NON_ANSWERS)
def test_select_answers_ignores_non_answers(text, warnings):
    teacher = Scripted(lambda m: "Voss" if m.startswith("a\nb") else text, score_known_game)
    record = Record(id="q", question="Who?", units=["a", "b"], response=text)
    assert select_answers(teacher, record).answers == ("Voss", NO_RIVAL)
    assert len(warnings) == bool(text)


@pytest.mark.parametrize("text", NON_ANSWERS)
def test_record_without_any_answer_is_skipped(text):
    result = audit_units(UNITS[:2], Scripted(lambda _: text, score_known_game), choices=None)
    assert result.skipped and not result.dividends


def test_no_sign_is_certified_when_letters_are_improbable(warnings):
    result = audit_units(UNITS[:3], Scripted(score=lambda *args: score_known_game(*args) - 30))
    assert result.dividends[0].value == approx(2)
    assert {(d.sign, d.finding, d.reason) for d in result.dividends} == {
        (None, None, TeacherAbstention.LOW_LETTER_PROBABILITY)
    }
    [warning] = warnings
    assert "does not reply with an option letter" in warning


def test_only_sets_with_improbable_letters_lose_their_sign():
    def score_letter(message, letter):
        return score_known_game(message, letter) - (30 if "Hale claims" in message else 0)

    result = audit_units(UNITS[:3], Scripted(score=score_letter))
    assert get_signs(result) == {(0,): 1, (1,): 1, (0, 1): -1}
    assert Finding.OPPOSE not in {dividend.finding for dividend in result.dividends}


def test_constant_teacher_is_reported_in_every_output(warnings):
    result = audit_units(UNITS[:2], Scripted(score=lambda *_: math.log(0.5)))
    assert not result.has_preference_change and warnings == [f"q: {NO_CHANGE}."]
    assert NO_CHANGE in format_audit(result)
    assert NO_CHANGE.split("'")[0] in render_audit_page([result])


def test_small_effect_toward_baseline_answer_only_leans():
    teacher = Scripted(score=lambda m, letter: (2 + 0.2 * ("Rain" in m)) * (f"{letter}. Voss" in m))
    result = audit_units(["Rain."], teacher)
    assert result.dividends[0].finding is Finding.LEANS and not result.has_preference_change


@pytest.mark.parametrize(
    ("count", "order", "has_shapley"), [(1, 1, True), (10, 2, True), (18, 2, False), (40, 1, False)]
)
def test_order_is_lowered_to_fit_budget(count, order, has_shapley):
    result = audit_units([f"Note {i}." for i in range(count)])
    assert (result.max_order, result.shapley is not None) == (order, has_shapley)
    assert result.calls <= 800
    assert f"U{count - 1}" in format_audit(result)
    assert f"U{count - 1}<" in render_audit_page([result])


@pytest.mark.parametrize(("count", "certified_count"), [(27, 27), (30, 18)])
def test_same_site_passages_are_audited_within_default_budget(count, certified_count):
    units = [
        {"text": f"Voss built {i}.", "source": f"https://wiki.example/{i}"} for i in range(count)
    ]
    result = audit_units(units)
    assert result.calls <= 800 and result.groupings == 1 + math.comb(count, 2)
    assert [dividend.value for dividend in result.dividends] == approx([2] * count)
    assert get_signs(result) == {(unit,): 1 for unit in range(certified_count)}
    assert all(d.reason is pqeid.Abstention.UNTESTED for d in result.dividends[certified_count:])
    assert format_audit(result).count("may be one unit") == 11


def test_answers_that_differ_by_minus_sign_keep_passages_apart():
    assert len(audit_units(["Ann has type O.", "Ann has type O-."], choices=["O", "O-"]).units) == 2


def test_outputs_escape_markup_and_control_characters():
    text = "<script>alert(1)</script>\x1b[2J"
    result = audit_units([{"text": text, "id": text}], question="<b>Who?</b>", choices=["<i>", "x"])
    html = render_audit_page([result])
    assert "&lt;script&gt;" in html and not any(tag in html for tag in ("<script", "<b>Who", "<i>"))
    assert "\x1b" not in format_audit(result)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"units": [{"id": i, "text": f"{i}", "derived_from": 1 - i} for i in (0, 1)]}, "cycle"),
        ({"units": ["a", "b"], "must_link": [[0, 1]], "cannot_link": [[1, 0]]}, "link"),
        ({"units": ["a", "b"], "must_link": [0, 1]}, "list of pairs"),
        ({"units": [f"Note {i}." for i in range(400)]}, "802 calls, which exceeds audit.max_calls"),
    ],
)
def test_command_rejects_invalid_record_before_loading_model(
    fields, message, knot, write, monkeypatch
):
    monkeypatch.setattr(
        LocalTeacher, "__init__", lambda *_, **__: pytest.fail("a model was loaded")
    )
    write("a.jsonl", [{"question": "Fine?", "units": ["a"]}, {"question": "Q?"} | fields])
    error = knot("audit", "a.jsonl", status=1).err
    assert "a.jsonl, line 2" in error and message in error


def test_command_audits_with_real_model(knot, write):
    units = [
        "Mara Voss built the bridge.",
        "Tobin Hale built the bridge.",
        "Mara Voss built the bridge.",
    ]
    row = {"question": "Who built the bridge?", "units": units, "response": "Mara Voss"}
    write("a.jsonl", [row, row | {"units": []}, row | {"units": ["word " * 3000]}])
    printed = knot("audit", "a.jsonl", "--json", "output_dir=out")
    result, empty, long = map(json.loads, printed.out.splitlines())
    assert result["answers"] == ["Mara Voss", "Tobin Hale"]
    assert result["units"] == [{"passages": [0, 2]}, {"passages": [1]}]
    assert [d["sign"] for d in result["dividends"][:2]] == [1, -1]
    assert "no units" in empty["skipped"] and "window" in long["skipped"]
    assert printed.err.index("takes about") < printed.err.index("2 units, exact")
    assert Path("out/audit.jsonl").read_text(encoding="utf-8") == printed.out
    assert "<svg" in Path("out/audit.html").read_text(encoding="utf-8")
    assert "Opposing each other" in knot("audit", "a.jsonl", "output_dir=out").out


def test_command_reads_qacc_file(knot, public_data):
    [file] = public_data.glob("qacc/*.json")
    options = ["audit.questions=1", "audit.max_order=1", "audit.shapley_rounds=0", "--json"]
    result = json.loads(knot("audit", file, *options).out)
    assert sum(len(unit["passages"]) for unit in result["units"]) == 9
    assert any(dividend["sign"] for dividend in result["dividends"])


def test_manual_python_example_runs(capsys):
    page = (Path(__file__).parents[2] / "docs/audit.md").read_text(encoding="utf-8")
    exec(page.split("```python\n")[1].split("```")[0], {})
    printed = capsys.readouterr().out
    assert printed.startswith("('Mara Voss', 'Tobin Hale')\n(0,) ")
    assert printed.endswith("returns. [(0,)]\nSpare parts are under warranty. [(1,)]\n")
