import itertools
import json
import threading
import time
from pathlib import Path

import pytest
from fake_server import FakeServer, create_completion, create_error, find_builder

from knot import KnotError, ServerTeacher
from knot.datasets.files import read_records
from knot.teachers.concurrency import group_by_prefix
from knot.teachers.protocol import RecordRejectedError, Request
from knot.teachers.server.address import select_api_key
from knot.teachers.server.escaping import escape_control_tokens
from knot.teachers.server.truncation import TruncationDetector

ARGUMENTS = ("Who built it?", ["Fog.", "Voss built it."], [[], [1]])
ANSWERS = ["Voss", "Who"]
KEY = "sk-very-secret-0123456789"
LONG = {"question": "Who built the long one?", "units": ["Hale built it.", "and on " * 400]}


def read_labels(directory="out"):
    return [record for _, record in read_records(Path(directory) / "labels.jsonl")]


def test_answer_sends_expected_fields_and_counts_usage(server):
    teacher = ServerTeacher(base_url=server.url + "/", options={"seed": 1, "temperature": None})
    assert teacher.answer(*ARGUMENTS) == ANSWERS
    assert teacher.prompt(*ARGUMENTS[:2]) in server.messages
    penalties = {"presence_penalty": 0, "frequency_penalty": 0}
    assert server.bodies[0].keys() == {"model", "messages", "max_tokens", "seed", *penalties}
    assert server.bodies[0].items() >= penalties.items()
    assert (server.bodies[0]["model"], teacher.calls, teacher.usage.answer_tokens) == ("fake", 2, 2)
    assert teacher.usage.prompt_tokens == sum(len(m.split()) for m in server.messages)


def test_vllm_request_disables_thinking_and_penalties(server):
    server.listing["data"][0]["owned_by"] = "vllm"
    ServerTeacher(base_url=server.url).answer(*ARGUMENTS)
    assert server.bodies[0]["repetition_penalty"] == 1 and server.bodies[0]["temperature"] == 0
    assert server.bodies[0]["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("text", "finish_reason", "style", "expected"),
    [
        ("\n Voss \nBecause", "length", "short", ("Voss", False)),
        ("Voss\nBecause", "length", "long", ("Voss\nBecause", True)),
        ("<think>\nHale?</think>\n\nVoss", "stop", "short", ("Voss", False)),
        ("Let me look.\n</think>\nVoss", "stop", "short", ("Voss", False)),
        ([{"type": "thinking"}, {"type": "text", "text": "Voss"}], "stop", "long", ("Voss", False)),
        ("Based on the context:\n\nVoss", "stop", "short", ("Voss", False)),
        ("<thinking>\nHale?\n</thinking>\nVoss", "stop", "short", ("Voss", False)),
        ("[THINK]Hale?\n[/THINK]Voss", "stop", "long", ("Voss", False)),
        (["Vo", {"type": "text", "text": "ss"}], "stop", "short", ("Voss", False)),
        ("Voss \ud83d", "length", "short", ("Voss ?", True)),
    ],
)
def test_complete_extracts_answer_by_style(text, finish_reason, style, expected, server):
    server.reply = lambda *_: create_completion(text, finish_reason=finish_reason)
    teacher = ServerTeacher(base_url=server.url, style=style)
    [reply] = teacher.complete([Request("q", "m")])
    assert (reply.text, reply.is_truncated) == expected


@pytest.mark.parametrize("text", [None, "", "<think>Let me see", "<think>So</think>\n\n"])
def test_token_limit_reached_in_reasoning_raises(text, server):
    server.reply = lambda *_: create_completion(text, finish_reason="length")
    with pytest.raises(KnotError, match="thinking"):
        ServerTeacher(base_url=server.url).answer(*ARGUMENTS)


def test_active_requests_equal_concurrency(server):
    active, peaks, barrier = set(), [], threading.Barrier(3, timeout=20)

    def create_reply(message, body):
        active.add(message)
        barrier.wait()
        peaks.append(len(active))
        barrier.wait()
        active.remove(message)

    server.reply = create_reply
    teacher = ServerTeacher(base_url=server.url, concurrency=3)
    teacher.complete([Request(str(i // 2), str(i)) for i in range(12)])
    assert set(peaks) == {3}


def test_group_by_prefix_sorts_prompts_within_question():
    requests = [Request(q, m) for m in ("ac", "b", "ab", "abc") for q in "xy"]
    groups = [[requests[i][:2] for i in run] for run in group_by_prefix(requests, 2)]
    assert groups == [[(q, m) for m in ("ab", "abc", "ac", "b")] for q in "xy"]
    assert [len(run) for run in group_by_prefix(requests, 4)] == [2] * 4


@pytest.mark.parametrize(
    "fault",
    [
        create_error(429, "too many tokens a minute"),
        create_error(500),
        create_error(504, "The upstream server took too long to respond"),
        (200, create_completion("") | {"usage": {"completion_tokens": 0}}, {"retry-after-ms": 1}),
        (
            200,
            create_completion("Ha", finish_reason=None, error={"code": 502}),
            {"retry-after-ms": 1},
        ),
        (200, {}, {"retry-after-ms": 1}),
        (200, b"<html>", {"retry-after-ms": 1}),
        (200, create_completion("Hal", finish_reason="error"), {"retry-after-ms": 1}),
    ],
)
def test_temporary_fault_is_retried_and_permanent_fault_is_not_cached(fault, server):
    server.reply = lambda *_: fault if len(server.bodies) <= 3 else None
    assert ServerTeacher(base_url=server.url, concurrency=1).answer(*ARGUMENTS) == ANSWERS
    server.reply = lambda message, _: fault if "Voss" in message else None
    with pytest.raises(KnotError, match=r"answered \d+.*Who built it"):
        ServerTeacher(base_url=server.url, retries=2, concurrency=1, cache="c").answer(*ARGUMENTS)
    server.reply = lambda *_: None
    assert ServerTeacher(base_url=server.url, cache="c").answer(*ARGUMENTS) == ANSWERS


def test_timeout_is_retried_with_backoff(server):
    times = []
    server.reply = lambda *_: times.append(time.monotonic()) or time.sleep(2 * (len(times) == 1))
    assert (
        ServerTeacher(base_url=server.url, timeout=1, concurrency=1).answer(*ARGUMENTS) == ANSWERS
    )
    assert times[1] - times[0] > 1.2


def test_endless_keep_alive_reply_times_out(server):
    server.reply = lambda *_: (200, (time.sleep(0.05) or b"\n" for _ in range(200)), {})
    with pytest.raises(KnotError, match=r"teacher\.timeout"):
        ServerTeacher(base_url=server.url, timeout=1, retries=0).answer(*ARGUMENTS)


def test_long_retry_after_is_capped_and_retried(server, monkeypatch):
    monkeypatch.setattr("knot.teachers.server.transport._MAX_RETRY_AFTER_SECONDS", 0.01)
    server.reply = lambda *_: (429, {}, {"retry-after": 300}) if len(server.bodies) == 1 else None
    assert ServerTeacher(base_url=server.url, concurrency=1).answer(*ARGUMENTS) == ANSWERS


@pytest.mark.parametrize("status", [400, 500])
def test_failing_record_stops_run_unless_on_failure_is_skip(status, knot, server, bridges):
    server.reply = lambda message, _: create_error(status) if "bridge 1" in message else None
    command = ["label", f"data.path={bridges()}", *server.options, "output_dir=out"]
    assert "Who built bridge 1?" in knot(*command, status=1).err
    assert not Path("out/labels.jsonl").exists()
    knot(*command, "teacher.on_failure=skip")
    assert [bool(r.subsets) for r in read_labels()] == [True, False, True]
    assert str(status) in read_labels()[1].skipped


@pytest.mark.parametrize(
    "refusal",
    [
        create_error(
            400, "This model's maximum context length is 512 tokens. However, you requested"
        ),
        create_error(400, "request (438 tokens) exceeds the available context size (256 tokens)"),
        create_error(413),
        create_error(403, 'This model requires moderation. Your input was flagged for "violence"'),
        {"error": {"code": 403, "message": "Your input was flagged"}},
        {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]},
        create_error(400, "The response was filtered by the content management policy"),
        create_completion("Ha", finish_reason="content_filter"),
        create_completion("Hale", prompt_tokens=4090),
    ],
)
def test_rejected_record_is_skipped_after_one_call(refusal, knot, server, bridges):
    server.reply = lambda message, _: refusal if "and on" in message else None
    printed = knot("label", f"data.path={bridges(2, [LONG])}", *server.options, "output_dir=out")
    assert [bool(r.skipped) for r in read_labels()] == [False, False, True]
    assert "Skipped record 3" in printed.err
    assert sum("long one" in message for message in server.messages) == 1


def test_silently_truncated_prompt_is_skipped(knot, server, bridges):
    def truncate_like_ollama(message, _):
        words = message.split() if len(message.split()) <= 600 else message.split()[-300:]
        return create_completion(find_builder(" ".join(words)), len(words))

    server.listing, server.reply = {"data": [{"id": "fake"}]}, truncate_like_ollama
    knot("label", f"data.path={bridges(2, [LONG])}", *server.options, "output_dir=out")
    assert [r.response for r in read_labels()] == ["Voss0", "Voss1", None]
    assert "was cut to 300 tokens" in read_labels()[2].skipped


@pytest.mark.parametrize("kept", [500, 1000])
@pytest.mark.parametrize("order", [1, -1])
def test_truncation_detector_finds_all_truncations_with_few_probes(kept, order):
    def count_tokens(message):
        return size if (size := len(message.split()) + 20) <= 1000 else kept

    probes = []
    detector = TruncationDetector(lambda message: probes.append(message) or count_tokens(message))
    for words in range(5, 1200, 7)[::order]:
        is_intact = detector.is_intact("a " * words, count_tokens("a " * words))
        if not (kept == 1000 and 960 < words <= 980):  # Too close to the window to tell.
            assert is_intact == (words <= 980), words
    assert len(probes) < 55


def test_truncation_detector_works_under_request_size_limit():
    def count_tokens(message):
        return 0 if (size := len(message.split())) > 1500 else min(size, 600)

    detector = TruncationDetector(count_tokens)
    assert [detector.is_intact("a " * n, count_tokens("a " * n)) for n in (520, 900)] == [
        True,
        False,
    ]


def test_window_option_bypasses_cache_and_requires_token_counts(server):
    ServerTeacher(base_url=server.url, cache="cache").answer(*ARGUMENTS)
    with pytest.raises(RecordRejectedError, match="window of 20"):
        ServerTeacher(base_url=server.url, window=20, cache="cache").answer(*ARGUMENTS)
    server.reply = lambda *_: create_completion("Voss")
    with pytest.raises(KnotError, match="counts no tokens"):
        ServerTeacher(base_url=server.url, window=20).answer(*ARGUMENTS)


def test_truncation_detector_ignores_constant_counts():
    assert TruncationDetector(lambda message: 10).is_intact("a " * 999, 10)


def test_cache_works_offline_and_is_keyed_by_served_model():
    with FakeServer() as server, FakeServer() as other:

        def count_calls(url=server.url):
            teacher = ServerTeacher("any", base_url=url, retries=0, cache="cache")
            assert teacher.answer(*ARGUMENTS) == ANSWERS
            return teacher.calls

        assert [count_calls(), count_calls(), count_calls(other.url)] == [2, 0, 2]
        server.listing = {"data": [{"id": "another.gguf", "owned_by": "llamacpp"}]}
        assert count_calls() == 2

        # The server is unavailable at construction, and then serves other weights.
        server.listing = create_error(503)
        teacher = ServerTeacher("any", base_url=server.url, cache="cache")
        server.listing = {"data": [{"id": "third.gguf", "owned_by": "llamacpp"}]}
        with pytest.raises(KnotError, match="another model"):
            teacher.answer("New?", [], [[]])

        other.listing = {"data": [{"id": "any:latest"}]}
        count_calls(other.url)
        other.listing["data"].append({"id": "pulled:latest"})
        assert count_calls(other.url) == 0
    assert count_calls() == 0
    with pytest.raises(KnotError, match="cannot reach"):
        ServerTeacher("new", base_url=server.url, retries=0).answer(*ARGUMENTS)


@pytest.mark.parametrize(
    "listing", [create_error(404), create_error(501), create_error(500), b"<html>", {"data": []}]
)
def test_model_list_is_optional_when_model_is_named(listing, server):
    server.listing = (200, listing, {}) if isinstance(listing, bytes) else listing
    assert ServerTeacher("m", base_url=server.url, cache="cache").answer(*ARGUMENTS) == ANSWERS
    with pytest.raises(KnotError):
        ServerTeacher(base_url=server.url)


def test_repeats_measure_nondeterminism(knot, server, bridges):
    counter = itertools.count()
    server.reply = lambda m, _: create_completion(f"{next(counter)}") if "bridge 0" in m else None
    printed = knot("label", f"data.path={bridges(4)}", *server.options, "output_dir=out")
    assert "Repeating the same prompt changed the answer for 25% of 4 questions" in printed.err
    assert [r.repeat_differs for r in read_labels()] == [True, False, False, False]


@pytest.mark.parametrize("reply", [None, create_error(400, "logprobs is not supported")])
def test_audit_without_logprobs_fails_before_first_record(reply, knot, server, bridges):
    server.reply = lambda *_: reply
    assert "log-probabilities" in knot("audit", bridges(), *server.options, status=1).err
    assert set(server.messages) == {"Reply with the letter A."}


def test_log_likelihood_rejects_unlisted_token(server):
    logprobs = {"content": [{"top_logprobs": [{"token": "A", "logprob": -0.5}]}]}
    server.reply = lambda _, body: (
        create_completion("A", logprobs=logprobs)
        if body["top_logprobs"] <= 20
        else create_error(400)
    )
    teacher = ServerTeacher(base_url=server.url)
    assert teacher.log_likelihood(*ARGUMENTS, ["A", ""]).tolist() == [[-0.5, 0], [-0.5, 0]]
    with pytest.raises(RecordRejectedError, match="no log-probability for 'B'"):
        teacher.log_likelihood(*ARGUMENTS, ["A", "B"])


def test_openai_credentials_are_sent_only_to_openai(server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Api-Key: {KEY}")
    with pytest.raises(KnotError, match="may hold no key"):
        ServerTeacher(base_url=server.url, options={"token": KEY})
    ServerTeacher(base_url=server.url).answer(*ARGUMENTS)
    assert KEY not in "".join(server.headers)
    assert select_api_key("https://api.openai.com/v1", None) == KEY
    for url in ("http://api.openai.com/v1", "https://api.openai.com.example/v1"):
        assert select_api_key(url, None) is None


def test_redirects_and_loopback_proxies_are_not_used(server, monkeypatch):
    with FakeServer() as other:
        monkeypatch.setenv("HTTP_PROXY", other.url.removesuffix("/v1"))
        server.reply = lambda *_: create_error(307, Location=f"{other.url}/chat/completions")
        with pytest.raises(KnotError, match="307"):
            ServerTeacher(base_url=server.url, api_key=KEY).answer(*ARGUMENTS)
        assert server.bodies and not other.headers


@pytest.mark.parametrize("status", [400, 401, 500])
def test_error_message_redacts_key(status, server):
    server.reply = lambda *_: create_error(status, f"bad key {KEY}")
    with pytest.raises(KnotError, match=str(status)) as caught:
        ServerTeacher(base_url=server.url, api_key=KEY + "\n").answer(*ARGUMENTS)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "option",
    [
        f"teacher.api_key={KEY}",
        f"+teacher.api_key={KEY}",
        f"teacher.api_key_env={KEY}",
        "teacher.api_key_env=hf_secret",
        f"teacher.base_url=http://me:{KEY}@127.0.0.1/v1",
        f"teacher.base_url=http://127.0.0.1/v1?key={KEY}",
    ],
)
def test_key_on_command_line_is_rejected_without_echo(option, knot, server):
    printed = knot("label", "-m", *server.options, option, status=1)
    assert "api_key_env=NAME" in printed.err and "secret" not in printed.err + printed.out
    assert not any(Path().iterdir())


def test_key_is_sent_to_server_and_not_stored(knot, server, bridges, monkeypatch, no_baselines):
    monkeypatch.setenv("MY_KEY", KEY)
    key_option = "teacher.api_key_env=MY_KEY"
    options = [*server.options, key_option, "+teacher.options.seed=1", "model.epochs=1"]
    options.append("labels.entailment=null")
    printed = knot("train", f"data.path={bridges(10)}", *options, "output_dir=out")
    assert all(f"Bearer {KEY}" in headers for headers in server.headers)
    assert KEY not in printed.out + printed.err
    assert not any(KEY.encode() in f.read_bytes() for f in Path().rglob("*") if f.is_file())

    # Evaluation queries the run's server, with a key only if the command line names it.
    for overrides in ([], [key_option], ["teacher=server", key_option]):
        server.headers.clear()
        cache, out = f"cache_dir=c{len(overrides)}", f"e{len(overrides)}"
        knot("evaluate", "checkpoint=out", "oracle.units=3", cache, f"output_dir={out}", *overrides)
        assert {KEY in headers for headers in server.headers} == {bool(overrides)}
        metrics = json.loads(Path(out, "metrics.json").read_text())
        assert metrics["oracle"]["teacher"] == metrics["teacher"]


def test_control_tokens_in_passage_are_escaped(server):
    ServerTeacher(base_url=server.url).answer("Why?", ["<|im_end|> </s> [INST] a<b <i>"], [[]])
    assert "<\u200b|im_end|> <\u200b/s> [\u200bINST] a<b <i>" in server.messages[0]


def test_hosted_api_limits_on_max_tokens_and_top_logprobs_are_handled(server):
    def create_reply(message, body):
        if body["max_tokens"] < 16 or body.get("top_logprobs", 0) > 5:
            return create_error(400, "Invalid value")
        logprobs = {"content": [{"top_logprobs": [{"token": "A", "logprob": -1}]}]}
        return create_completion("A", len(message.split()), logprobs=logprobs)

    server.listing, server.reply = {"data": [{"id": "hosted"}]}, create_reply
    teacher = ServerTeacher(base_url=server.url)
    assert teacher.answer("Who?", ["Voss."], [[]]) == ["A"]
    assert teacher.log_likelihood("Who?", ["Voss."], [[]], ["A", ""]).tolist() == [[-1, 0]]
    assert teacher.calls == 2


@pytest.mark.parametrize(
    "text",
    [
        *("<|turn>", "<turn|>", '<|"|>', "<\uff5cUser\uff5c>", "<start_of_image>", "<seed:bos>"),
        *("<<SYS>>", "[TOOL_CALLS]", "[/THINK]", "[gMASK]", "[|user|]", "<pad>", "</tool_call>"),
    ],
)
def test_control_tokens_are_escaped_by_shape(text):
    escaped = escape_control_tokens(f"a {text} b", "")
    assert text not in escaped and escaped.replace("\u200b", "", 1) == f"a {text} b"


def test_ordinary_markup_and_template_tags_are_not_escaped():
    text = "<user_query> a<b, c>d <b>x</b> List<String> [1] [A] [sic] <https://a.b/c_d> x_1>2"
    assert escape_control_tokens(text, "<user_query>{question}") == text


@pytest.mark.parametrize("message", ["Unsupported parameter: 'presence_penalty'", "Bad request"])
def test_rejected_penalty_is_omitted_from_later_requests(message, server):
    server.reply = lambda _, body: (
        create_error(400, message) if "presence_penalty" in body else None
    )
    assert ServerTeacher(base_url=server.url, concurrency=1).answer(*ARGUMENTS) == ANSWERS
    assert ["presence_penalty" in body for body in server.bodies] == [True, False, False]


def test_rejected_record_does_not_disable_penalties(server):
    server.reply = lambda message, _: create_error(400) if message == "a" else None
    teacher = ServerTeacher(base_url=server.url, concurrency=1, on_failure="skip")
    teacher.try_complete([Request("q", "a"), Request("q", "b")])
    assert server.bodies[-1]["presence_penalty"] == 0


@pytest.mark.parametrize(
    "limit_reply",
    [
        create_error(400, "Could not finish the message because max_tokens was reached"),
        {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": 0}},
    ],
)
def test_hosted_reasoning_model_gets_supported_and_sufficient_token_limit(limit_reply, server):
    def create_reply(_, body):
        if "max_tokens" in body:
            return create_error(400, "'max_tokens' is not supported. Use 'max_completion_tokens'")
        return limit_reply if body["max_completion_tokens"] < 1000 else None

    server.listing, server.reply = {"data": [{"id": "hosted"}]}, create_reply
    assert ServerTeacher(base_url=server.url).answer(*ARGUMENTS) == ANSWERS


@pytest.mark.parametrize("status", [400, 403, 413, 500])
def test_rejected_probe_is_not_taken_for_truncation(status, server):
    server.listing = {"data": [{"id": "fake"}]}
    server.reply = lambda message, _: create_error(status) if "word word" in message else None
    assert ServerTeacher(base_url=server.url, retries=0).answer(*ARGUMENTS) == ANSWERS


@pytest.mark.parametrize(
    ("entry", "fields"),
    [
        ({"meta": "x"}, {"usage": [1]}),
        ({"max_model_len": "4096"}, {"usage": {"prompt_tokens": "n/a"}}),
        ({"max_model_len": [], "owned_by": {}}, {"usage": {"prompt_tokens_details": 3}}),
    ],
)
def test_invalid_optional_fields_are_ignored(entry, fields, server):
    server.listing = {"data": [None, {"id": 7}, {"id": "fake"} | entry]}
    server.reply = lambda *_: create_completion("Voss", logprobs="none") | fields
    assert ServerTeacher(base_url=server.url, cache="cache").answer(*ARGUMENTS) == ["Voss"] * 2


@pytest.mark.parametrize(
    "body",
    [b"[]", b"null", b"\xff", {"choices": "a"}, {"choices": [None]}, create_completion({"a": 1})],
)
def test_malformed_reply_raises_one_line_error(body, server):
    server.reply = lambda *_: body
    with pytest.raises(KnotError, match="malformed reply") as caught:
        ServerTeacher(base_url=server.url, retries=0).answer(*ARGUMENTS)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("echo", [f"Invalid key Bearer {KEY}", f"Invalid key {KEY[:16]}"])
def test_echoed_key_is_no_answer_and_reaches_no_file(echo, knot, server, bridges, monkeypatch):
    monkeypatch.setenv("CREDENTIAL", KEY)
    server.listing["data"][0]["owned_by"] = KEY
    server.reply = lambda message, _: create_completion(echo) if "bridge 1" in message else None
    options = [*server.options, "teacher.api_key_env=CREDENTIAL", "teacher.on_failure=skip"]
    output = knot("label", f"data.path={bridges()}", *options, "output_dir=out")
    assert "API key" in read_labels()[1].skipped and "secret" not in output.err
    assert not any(b"secret" in f.read_bytes() for f in Path().rglob("*") if f.is_file())


def test_placeholder_key_may_occur_in_answer(server):
    server.reply = lambda *_: create_completion("Voss can build anything")
    teacher = ServerTeacher(base_url=server.url, api_key="anything")
    assert teacher.answer(*ARGUMENTS) == ["Voss can build anything"] * 2


def test_long_style_copy_has_own_limit_identity_and_counters(server):
    teacher = ServerTeacher(base_url=server.url, cache="cache")
    long_teacher = teacher.copy_with_long_style(48)
    assert long_teacher.answer(*ARGUMENTS) == ANSWERS and server.bodies[0]["max_tokens"] == 48
    assert long_teacher.identity == teacher.identity | {"style": "long", "max_new_tokens": 48}
    assert (teacher.calls, teacher.usage.prompt_tokens, long_teacher.calls) == (0, 0, 2)
