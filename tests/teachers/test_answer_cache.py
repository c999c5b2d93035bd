"""The answer cache with damaged, read-only and version 1 files."""

import errno
import json
import os
from pathlib import Path

import pytest
from fake_server import FakeServer, create_completion
from xxhash import xxh3_64_hexdigest

from knot import FunctionTeacher, ServerTeacher
from knot.records import create_record
from knot.runtime.storage import hash_values, write_json
from knot.teachers.cache import AnswerCache

QUESTION, UNITS = "Who made the Orrin bridge?", ["Fog.", "Voss built it."]
ARGUMENTS = (QUESTION, UNITS, [[]])


def write_v1_entry(teacher, value):
    """Store `value` for the full-context prompt as Knot's first release did."""
    [request] = teacher.build_requests(create_record(QUESTION, UNITS), [[]])
    get_question_key = hash_values(QUESTION)
    directory = Path("cache/answers/v1", hash_values(teacher.identity), get_question_key[:2])
    entries = {hash_values(teacher.render_prompt(request.message), None): value}
    write_json(directory / get_question_key / f"{'f' * 32}.json", entries)


def get_answer_and_calls(server, **options):
    teacher = ServerTeacher("fake", base_url=server.url, cache="cache", retries=0, **options)
    return *teacher.answer(*ARGUMENTS), teacher.calls


def make_read_only(monkeypatch):
    """Permission bits do not bind root, so the write functions are replaced."""

    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    for name in ("mkdir", "write_bytes", "unlink"):
        monkeypatch.setattr(Path, name, raise_read_only)


@pytest.mark.parametrize(
    ("value", "is_valid"),
    [
        (["Hale", False], True),
        (["Hale, an engineer from", True], True),
        (["I don't know", False], True),
        (["[3]", False], True),
        (["", False], False),
        (["Sure!", False], False),
        (["- oak", False], False),
        (["Based on the context:", False], False),
        (["The Orrin bridge was made by", True], False),
        (["<thinking>", False], False),
        (["Okay, so I need to find the builder.", False], False),
        (["Hale"], False),
        ([7, False], False),
        ("Hale", False),
        (-1.5, False),
    ],
)
def test_v1_entry_is_used_unless_damaged_or_without_answer(value, is_valid, server):
    write_v1_entry(ServerTeacher("fake", base_url=server.url, cache="cache"), value)
    expected = value[0] if is_valid else "Voss"
    assert get_answer_and_calls(server) == (expected, 0 if is_valid else 1)
    assert get_answer_and_calls(server) == (expected, 0)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-5],
        lambda content: content.replace(b"Voss", b"Boss"),
        lambda content: b"[1, 2]",
        lambda content: b"null",
        lambda content: b"\xff\xfe\x00",
        lambda content: b"[" * 200_000,
    ],
)
def test_damaged_files_are_recomputed_once(corrupt, server):
    assert get_answer_and_calls(server) == ("Voss", 1)
    for path in filter(Path.is_file, Path("cache").rglob("*")):
        path.write_bytes(corrupt(path.read_bytes()))
    assert [get_answer_and_calls(server) for _ in range(2)] == [("Voss", 1), ("Voss", 0)]


def test_latest_value_of_key_wins():
    cache = AnswerCache(Path("cache"), {})
    for value in range(20):
        cache.add("question", {"key": value})
        assert cache.read("question") == {"key": value}


def test_v1_files_are_merged_in_order_checked_and_left_unchanged():
    key = hash_values(QUESTION)
    directory = Path("cache/answers/v1", hash_values({}), key[:2], key)
    write_json(directory / f"{'f' * 32}.json", dict.fromkeys("abcd", 0))
    for timestamp, entries in enumerate([dict.fromkeys("bcd", 1), {"c": 2}]):
        content = json.dumps(entries).encode()
        (directory / f"{timestamp:016x}-{xxh3_64_hexdigest(content)}.json").write_bytes(content)
    write_json(directory / f"{'f' * 16}-{'0' * 16}.json", {"a": "wrong checksum"})
    stored = {path: path.read_bytes() for path in directory.iterdir()}
    cache = AnswerCache(Path("cache"), {})
    for _ in range(10):
        cache.add(QUESTION, {"d": 3})
    assert cache.read(QUESTION) == {"a": 0, "b": 1, "c": 2, "d": 3}
    assert {path: path.read_bytes() for path in directory.iterdir()} == stored


def test_cache_keeps_line_breaks_and_lone_surrogates():
    text = "a\nb\r\u2028\ud800"
    AnswerCache(Path("cache"), {}).add(text, {"key": [text, False]})
    assert AnswerCache(Path("cache"), {}).read(text) == {"key": [text, False]}


def test_read_only_cache_serves_server_teacher_online_and_offline(monkeypatch, caplog):
    with FakeServer() as server:
        get_answer_and_calls(server)
        server.listing["data"][0]["max_model_len"] = 8192
        make_read_only(monkeypatch)
        assert get_answer_and_calls(server) == ("Voss", 0)
    assert get_answer_and_calls(server) == ("Voss", 0) and not caplog.text


def test_incomplete_read_only_cache_warns_once(monkeypatch, caplog):
    make_read_only(monkeypatch)
    teacher = FunctionTeacher(lambda _, units: units[0], name="first", cache="cache")
    assert teacher.answer(QUESTION, UNITS, [[], [0]]) == UNITS
    assert caplog.text.count("read-only") == 1


@pytest.mark.parametrize(
    ("entry", "expected_calls"),
    [
        ({"id": "fake:latest", "owned_by": "library"}, 1),
        ({"id": "fake", "owned_by": "vllm"}, 0),
        ({"id": "fake", "owned_by": "llamacpp"}, 0),
    ],
)
def test_created_time_invalidates_cache_only_for_ollama(entry, expected_calls, server):
    for created, calls in ((100, 1), (100, 0), (200, expected_calls)):
        server.listing = {"data": [entry | {"created": created}]}
        assert get_answer_and_calls(server) == ("Voss", calls)


@pytest.mark.parametrize("is_modified_after_v1", [False, True])
def test_v1_ollama_cache_is_valid_until_model_changes(is_modified_after_v1, server):
    entry = {"id": "fake:latest", "owned_by": "library"}
    server.listing = {"data": [entry]}
    v1_teacher = ServerTeacher("fake", base_url=server.url, cache="other")
    write_v1_entry(v1_teacher, ["Hale", False])
    path = Path("cache/servers/v1", f"{hash_values(server.url, 'fake')}.json")
    write_json(path, ["fake", "library", None, v1_teacher.identity["served"]])
    os.utime(path, (1000, 1000))
    entry["created"] = 1100 if is_modified_after_v1 else 500
    assert get_answer_and_calls(server) == (("Voss", 1) if is_modified_after_v1 else ("Hale", 0))
    entry["created"] = 600
    assert get_answer_and_calls(server) == ("Voss", 1)


def test_cache_stores_raw_reply(server):
    raw = "<think>Hale?</think>Voss\nBecause."
    server.reply = lambda *_: create_completion(raw)
    assert get_answer_and_calls(server) == ("Voss", 1)
    identity = ServerTeacher("fake", base_url=server.url, cache="cache").identity
    assert list(AnswerCache(Path("cache"), identity).read(QUESTION).values()) == [[raw, False]]
