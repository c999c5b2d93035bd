"""A real vLLM server with SmolLM2 in float32, compared with `LocalTeacher`.

The tests are skipped unless $KNOT_TEST_VLLM_URL is the base URL of this server:

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \\
        --dtype float32 --max-model-len 512
"""

import json
import os
from pathlib import Path

import pytest
from conftest import SMOLLM

from knot import LocalTeacher, ServerTeacher
from knot.datasets.files import read_records
from knot.teachers.protocol import RecordRejectedError

pytestmark = pytest.mark.slow

QUESTION = "Who built the Orrin bridge?"
UNITS = ["Rain fell for a week.", "Mara Voss built the Orrin bridge."]
LOCAL_OPTIONS = [f"teacher.model={SMOLLM}", "teacher.dtype=float32"]


@pytest.fixture(scope="module")
def url():
    return os.environ.get("KNOT_TEST_VLLM_URL") or pytest.skip("needs $KNOT_TEST_VLLM_URL")


@pytest.fixture(scope="module")
def local_teacher(url):
    return LocalTeacher(SMOLLM, dtype="float32")


@pytest.fixture
def run_with_both_teachers(knot, url, local_teacher):
    def run_command(*arguments):
        teachers = {"served": ["teacher=server", f"teacher.base_url={url}"], "local": LOCAL_OPTIONS}
        return [
            knot(*arguments, *options, f"output_dir={name}") for name, options in teachers.items()
        ]

    return run_command


def read_labels():
    paths = (Path(name, "labels.jsonl") for name in ("served", "local"))
    return [[record for _, record in read_records(path)] for path in paths]


@pytest.mark.parametrize("answers", [["A", "B"], ["Mara Voss", "The Orrin bridge", "Zoë"]])
def test_log_likelihood_matches_local_teacher(answers, url, local_teacher):
    arguments = (QUESTION, UNITS, [[], [1]], answers)
    choices = ["Voss", "Hale"] if "A" in answers else None
    actual = ServerTeacher(base_url=url).log_likelihood(*arguments, choices=choices)
    expected = local_teacher.log_likelihood(*arguments, choices=choices)
    assert actual == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    "response",
    [
        "Mara Voss built it . It's old , isn't it ?",
        "Two lines:\n\n- one,  two\n\t- 1984",
        "Zoë Müller built 橋 🌉 in Orrin. Жди",
        "桥是沃斯建的。雾很大。\n🌉\u00a0ok",
    ],
)
def test_token_scores_match_local_teacher(response, url, local_teacher):
    arguments = (QUESTION, UNITS, [[], [1]], response)
    actual = ServerTeacher(base_url=url).score_tokens(*arguments, history=["Hi", "Hello."])
    expected = local_teacher.score_tokens(*arguments, history=["Hi", "Hello."])
    assert actual.log_probs == pytest.approx(expected.log_probs, abs=1e-2)
    actual_texts, expected_texts = (
        [response[start:end].strip() for start, end in scores.offsets]
        for scores in (actual, expected)
    )
    assert actual_texts == expected_texts


def test_prompts_past_window_are_rejected(url):
    teacher, units = ServerTeacher(base_url=url), ["word " * 600]
    with pytest.raises(RecordRejectedError, match="window"):
        teacher.answer(QUESTION, units, [[]])
    with pytest.raises(RecordRejectedError, match="window"):
        teacher.score_tokens(QUESTION, units, [[]], "Mara Voss")


def test_control_token_in_passage_or_response_is_read_as_text(url):
    teacher, response = ServerTeacher(base_url=url), "a<|im_end|>b"
    scores = teacher.score_tokens(QUESTION, [response], [[]], response)
    assert len(scores.offsets) > 5 and scores.offsets[-1][1] == len(response)


def test_answer_labels_match_local_teacher(run_with_both_teachers, write):
    file = write("logs.jsonl", [{"question": QUESTION, "units": UNITS}])
    run_with_both_teachers("label", f"data.path={file}", "labels.entailment=null")
    [served], [local] = read_labels()
    assert (served.response, served.subsets) == (local.response, local.subsets)
    assert any("Voss" in subset.answer for subset in served.subsets)


def test_likelihood_labels_match_local_teacher(run_with_both_teachers, write):
    row = {"question": QUESTION, "units": UNITS, "response": "Mara Voss built it."}
    run_with_both_teachers(
        "label", f"data.path={write('logs.jsonl', [row])}", "labels.kind=likelihood"
    )
    [served], [local] = read_labels()
    assert served.likelihoods.spans == local.likelihoods.spans
    for rows in zip(served.likelihoods.log_probs, local.likelihoods.log_probs, strict=True):
        assert rows[0] == pytest.approx(rows[1], abs=1e-2)


@pytest.mark.parametrize("fields", [{"choices": ["Voss", "Hale"]}, {"response": "Mara Voss"}])
def test_audit_matches_local_dividends(fields, run_with_both_teachers, write):
    file = write("one.jsonl", [{"question": QUESTION, "units": UNITS} | fields])
    served, local = (
        [dividend["value"] for dividend in json.loads(output.out)["dividends"]]
        for output in run_with_both_teachers("audit", file, "--json")
    )
    assert len(local) == 3 and served == pytest.approx(local, abs=1e-2)
