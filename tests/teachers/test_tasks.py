"""Concurrent tasks: their order, the limit on calls, failures and cancellation."""

import pickle
import threading
import time

import pytest

from knot import FunctionTeacher
from knot.teachers.concurrency import WorkerPool
from knot.teachers.protocol import Request
from knot.teachers.tasks import Task, run_tasks


def create_task(teacher, question, round_count=1):
    def run_rounds():
        return [teacher.answer(question, [str(n)], [[]])[0] for n in range(round_count)]

    return Task(question, run_rounds)


def test_sequential_rounds_of_tasks_fill_but_do_not_exceed_concurrency():
    lock, active, counts, is_full = threading.Lock(), [], [], threading.Event()

    def answer_when_full(question, passages):
        with lock:
            active.append(question)
            counts.append(len(active))
            if len(active) == 3:
                is_full.set()
        assert is_full.wait(20)
        time.sleep(0.005)
        active.remove(question)
        return f"{question} {passages[0]}"

    teacher = FunctionTeacher(answer_when_full, concurrency=3)
    results = run_tasks((create_task(teacher, f"q{n}", 2) for n in range(12)), 3, 4)
    assert list(results) == [[f"q{n} 0", f"q{n} 1"] for n in range(12)]
    assert max(counts) == 3 and teacher.calls == 24


def test_tasks_with_equal_keys_use_cache():
    def answer_slowly(question, _):
        time.sleep(0.02)
        return question

    teacher = FunctionTeacher(answer_slowly, name="slow", cache="cache", concurrency=4)
    results = run_tasks((create_task(teacher, question) for question in "aabab"), 4, 8)
    assert [answer for [answer] in results] == list("aabab")
    assert (teacher.calls, teacher.cached) == (2, 3)


def test_tasks_are_consumed_only_up_to_buffer_size():
    started, released = [], threading.Event()

    def iter_tasks():
        for number in range(100):
            started.append(number)
            yield Task(number, lambda: released.wait(20))

    threading.Timer(0.1, released.set).start()
    assert next(run_tasks(iter_tasks(), 2, 5)) and len(started) <= 2 * 2 + 5 + 1


def test_failure_is_raised_in_order_and_cancels_tasks_with_hanging_calls():
    released, questions = threading.Event(), []

    def answer_or_hang(question, _):
        questions.append(question)
        return question if question == "first" or released.wait(20) else "timeout"

    teacher = FunctionTeacher(answer_or_hang, concurrency=2)
    tasks = [create_task(teacher, "first"), Task("failing", lambda: 1 / 0)]
    tasks += [create_task(teacher, "later", 5)] * 3
    results, start = run_tasks(tasks, 2, 8), time.monotonic()
    assert next(results) == ["first"]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert time.monotonic() - start < 10
    released.set()
    assert questions.count("later") <= 1


def test_single_worker_uses_calling_thread_and_pool_can_be_pickled():
    thread_id = threading.get_ident()
    assert list(run_tasks([Task(0, threading.get_ident)], 1, 8)) == [thread_id]
    pool = pickle.loads(pickle.dumps(WorkerPool(1)))
    results = pool.call_concurrently(lambda _: threading.get_ident(), [Request("q", "m")])
    assert list(results) == [{0: thread_id}]
