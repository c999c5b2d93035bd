"""`knot score --calls` and `knot review` with a server that takes several requests at once."""

import itertools
import signal
import subprocess
import sys
import threading

import pytest
from fake_server import create_completion, find_builder

from knot import FunctionTeacher, Knot
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.records import create_record
from knot.scoring import TeacherScorer

# A background job ignores SIGINT, so the default handler is restored.
MAIN = """
import signal, sys, knot.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(knot.cli.main())
"""


@pytest.mark.parametrize(
    ("command", "is_followup"),
    [
        (["score", "--calls", 4], lambda body: "Fog" not in str(body) or "Voss" not in str(body)),
        (["review"], lambda body: body.get("logprobs")),
    ],
)
def test_concurrent_records_fill_server_and_match_sequential_output(
    command, is_followup, knot, server, bridges, monkeypatch
):
    monkeypatch.setattr("knot.scoring._iter_chunks", lambda rows: itertools.batched(rows, 3))  # noqa: B911
    barrier, followup_counter = threading.Barrier(2, timeout=20), itertools.count(2)

    def create_reply(message, body):
        if is_followup(body) and next(followup_counter) < 2:
            barrier.wait()  # A record sends these one at a time, so two records must overlap.
        token = {"token": find_builder(message), "logprob": -len(message) / 1000}
        return create_completion(token["token"], logprobs={"content": [token]})

    server.reply = create_reply
    file = bridges(4, [{"question": "Who built it?", "units": []}])
    options = [*command[1:], "--json", *server.options, "entailment=null"]
    expected = knot(command[0], file, *options, "teacher.concurrency=1", "cache_dir=sequential")
    call_count, followup_counter = len(server.bodies), itertools.count()
    actual = knot(command[0], file, *options, "teacher.concurrency=2")
    assert actual.out == expected.out and len(server.bodies) == 2 * call_count
    assert next(followup_counter) >= 2 and not barrier.broken


def test_concurrent_likelihoods_match_one_batch(cache_dir):
    model = Knot.load(cache=cache_dir)
    units = ["Fog hid the town.", "Voss built the bridge in 1920.", "It rained."]
    response = "Voss built the bridge in 1920. Fog hid the town."
    records = [create_record(f"What of {n}?", units[n:], response=response) for n in range(3)]

    def score_records(concurrency):
        teacher = FunctionTeacher(
            lambda *_: "unused",
            log_likelihood_function=lambda _, passages, __: -30 / (1 + len(passages)),
            concurrency=concurrency,
        )
        scorer = TeacherScorer(model, teacher, AnswerMatcher(entailment=None), 4)
        return [result.scores.tolist() for result in scorer.score_records(records)], teacher.calls

    scores, call_count = score_records(1)
    assert call_count == 4 + 4 + 2 and score_records(3) == (scores, call_count)


@pytest.mark.slow
def test_interrupt_ends_command_while_calls_hang_and_keeps_finished_calls(knot, server, bridges):
    hanging, released = threading.Event(), threading.Event()

    def hold_after_12_calls(*_):
        if len(server.bodies) > 12:
            hanging.set()
            released.wait(400)

    server.reply = hold_after_12_calls
    command = ["score", str(bridges(6)), "--calls", "4", *server.options, "entailment=null"]
    process = subprocess.Popen([sys.executable, "-c", MAIN, *command, "teacher.concurrency=2"])
    try:
        assert hanging.wait(200)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        released.set()
        process.kill()
    knot(*command)
    assert len(set(server.messages)) == 24 and len(server.bodies) <= 24 + 2
