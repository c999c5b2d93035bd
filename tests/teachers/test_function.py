import asyncio
import json
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from knot import FunctionTeacher, KnotError
from knot.datasets.files import read_records

PIPELINE = """
from pipeline_parts import WORD

def answer(question, passages):
    return next((p.split()[0] for p in passages if WORD in p), "nobody")
"""


@pytest.fixture
def pipeline(monkeypatch):
    def remove_modules():
        for name in ("pipeline", "pipeline_parts"):
            sys.modules.pop(name, None)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("pipeline.py").write_text(PIPELINE)
    Path("pipeline_parts.py").write_text("WORD = 'built'")
    yield remove_modules
    remove_modules()


def test_function_receives_question_and_kept_passages():
    calls = []

    def answer_question(question, passages):
        calls.append((question, passages, threading.current_thread()))
        return f" {len(passages)}\nof them "

    teacher = FunctionTeacher(answer_question)
    units = ['a\n"b" {context}', {"text": "橋"}]
    assert teacher.answer("Why?", units, [[], [0], [0]]) == [f"{n}\nof them" for n in (2, 1, 1)]
    current_thread = threading.current_thread()
    assert calls == [("Why?", [units[0], "橋"], current_thread), ("Why?", ["橋"], current_thread)]


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize(
    ("fail", "message"), [(lambda: 1 / 0, "ZeroDiv"), (dict, "not str"), (sys.exit, "SystemExit")]
)
def test_failed_call_raises_and_other_answers_are_cached(fail, message, concurrency):
    options = {"name": "mine", "cache": "cache", "concurrency": concurrency}
    arguments = ("Why?", ["a", "b"], [[0], [1]])
    done = threading.Event()

    def answer_or_fail(_, passages):
        return (done.set() or "a") if passages == ["a"] else done.wait(9) and fail()

    with pytest.raises(KnotError, match=message):
        FunctionTeacher(answer_or_fail, **options).answer(*arguments)
    fixed = FunctionTeacher(lambda _, passages: passages[0], **options)
    assert (fixed.answer(*arguments), fixed.calls) == (["b", "a"], 1)


def test_async_function_runs_on_one_event_loop():
    async def answer_question(question, passages):
        await asyncio.sleep(0)
        return str(id(asyncio.get_running_loop())) if passages else sys.exit()

    teacher = FunctionTeacher(answer_question)
    with pytest.raises(KnotError, match=r"sys\.exit"):
        teacher.answer("Why?", [], [[]])
    assert len(set(teacher.answer("Why?", ["a", "b"], [[0], [1]]))) == 1


def test_function_side_effects_do_not_affect_labeling(knot, pipeline, bridges, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "very-secret")
    Path("elsewhere").mkdir()
    Path("pipeline.py").write_text("""
import argparse, os
argparse.ArgumentParser().parse_args()
os.chdir("elsewhere")
class Rag:
    def answer(self, question, passages):
        print("working")
        assert "bridge 1" not in question, os.environ["SEARCH_KEY"]
        return "half \\ud83d"
rag = Rag()
""")
    options = ["teacher=function", "teacher.function=pipeline.py:rag.answer", "cache_dir=c"]
    printed = knot("label", f"data.path={bridges()}", *options, "teacher.on_failure=skip")
    [path] = printed.out.splitlines()
    assert [r.response for _, r in read_records(path)] == ["half ?", None, "half ?"]
    assert "secret" not in printed.err + Path(path).read_text()
    assert not any(Path("elsewhere").iterdir())


def test_cache_without_name_and_log_likelihood_raise():
    with pytest.raises(KnotError, match="needs name="):
        FunctionTeacher(lambda *_: "a", cache="cache")
    with pytest.raises(KnotError, match="no log-probabilities"):
        FunctionTeacher(lambda *_: "a").log_likelihood("Why?", ["a"], [[]], ["a"])


def test_edit_to_imported_module_invalidates_cache(knot, pipeline, bridges):
    def get_first_response():
        pipeline()
        options = ["-m", "teacher=function", "teacher.function=pipeline:answer,pipeline.py:answer"]
        _, path = knot("label", *options, f"data.path={bridges()}").out.splitlines()
        return next(read_records(path))[1].response

    assert get_first_response() == "Voss0"
    Path("pipeline_parts.py").write_text("WORD = 'hid'")
    assert get_first_response() == "Fog"


def test_evaluate_does_not_import_function_named_in_checkpoint(
    knot, pipeline, bridges, no_baselines
):
    function_option = "teacher.function=pipeline:answer"
    options = ["teacher=function", function_option, "model.epochs=1", "output_dir=run"]
    knot("train", f"data.path={bridges(10)}", "labels.entailment=null", *options)
    knot("evaluate", "checkpoint=run")
    oracle = ["evaluate", "checkpoint=run", "oracle.units=3", "output_dir=e"]
    assert "needs teacher.function=" in knot(*oracle, status=1).err
    knot(*oracle, function_option)
    metrics = json.loads(Path("e/metrics.json").read_text())
    assert metrics["oracle"]["teacher"] == metrics["teacher"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("teacher=function", "needs teacher.function="),
        ("teacher=server", "needs teacher.base_url="),
        ("teacher=server teacher.base_url=localhost:8000", "must be a URL"),
        ("teacher.base_url=http://127.0.0.1/v1", "needs teacher=server"),
        ("teacher.function=pipeline:answer", "needs teacher=function"),
        ("teacher=function teacher.function=pipeline.py", "FILE.py:NAME"),
        ("teacher=function teacher.function=absent.py:answer", "no file absent.py"),
        ("teacher=function teacher.function=pipeline:absent", "no attribute 'absent'"),
        ("teacher=function teacher.function=pipeline:WORD", "must be callable"),
    ],
)
def test_invalid_teacher_option_prints_one_line_error(options, message, knot, pipeline):
    assert message in knot("label", *options.split(), status=1).err.splitlines()[-1]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_sigint_on_worker_thread_interrupts_caller(asynchronous):
    released = threading.Event()

    def send_sigint(question, passages):
        time.sleep(0.1)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        completions.append(released.wait(20))
        return "a"

    async def send_sigint_async(*arguments):
        return send_sigint(*arguments)

    completions, previous_handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    function, workers = (send_sigint_async, 1) if asynchronous else (send_sigint, 2)
    try:
        with pytest.raises(KeyboardInterrupt):
            FunctionTeacher(function, concurrency=workers).answer("Q?", ["a"], [[]])
        assert completions == []
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous_handler)
