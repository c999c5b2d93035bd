"""Mocks of the routes with which vLLM and SGLang score a prompt, around a real tokenizer."""

import pytest
import transformers as tf
from conftest import SMOLLM
from fake_server import create_completion, create_error

from knot import KnotError, Record, ServerTeacher, label_records
from knot.teachers.protocol import RecordRejectedError

QUESTION = "Who built the bridge?"
UNITS = ["Fog hid the town.", "Voss built it in 1920."]
RESPONSE = "Voss built it in 1920.\n\nCafé 桥梁 🙂 opened."


@pytest.fixture(scope="module")
def tokenizer():
    return tf.AutoTokenizer.from_pretrained(SMOLLM)


def compute_log_probs(ids):
    """A model for which a token is probable if it has occurred before."""
    return [None, *(-0.5 if ids[i] in ids[:i] else -4.0 for i in range(1, len(ids)))]


def install_routes(server, tokenizer, software, edit_logprobs=lambda logprobs: logprobs):
    def tokenize_text(body):
        if "messages" in body:
            text = tokenizer.apply_chat_template(
                body["messages"], tokenize=False, add_generation_prompt=True
            )
            ids = tokenizer.encode(text, add_special_tokens=False)
        else:
            start_ids = [tokenizer.bos_token_id] if body.get("add_special_tokens", True) else []
            ids = start_ids + tokenizer.encode(body["prompt"], add_special_tokens=False)
        return {"tokens": ids, "count": len(ids), "max_model_len": 200}

    def create_echo(body):
        ids = [*body["prompt"], *[tokenizer.eos_token_id] * body["max_tokens"]]
        is_echoed = body.get("echo") and (software == "vllm" or body["logprobs"])
        start = 0 if is_echoed else len(body["prompt"])
        logprobs = {
            "tokens": [tokenizer.decode([token]) for token in ids[start:]],
            "token_logprobs": compute_log_probs(ids)[start:],
            "text_offset": [-1] * len(ids[start:]),
        }
        choice = {"text": "", "finish_reason": "length", "logprobs": edit_logprobs(logprobs)}
        return {"choices": [choice], "usage": {"prompt_tokens": len(body["prompt"])}}

    server.listing = {"data": [{"id": "fake", "owned_by": software, "max_model_len": 200}]}
    tokenize_path = "/tokenize" if software == "vllm" else "/v1/tokenize"
    server.routes = {tokenize_path: tokenize_text, "/v1/completions": create_echo}


def count_completions(server):
    return sum(path == "/v1/completions" for path, _ in server.routed)


@pytest.mark.parametrize("software", ["vllm", "sglang"])
def test_score_tokens_returns_the_values_after_the_chat_template(server, tokenizer, software):
    install_routes(server, tokenizer, software)
    teacher = ServerTeacher(base_url=server.url)
    scores = teacher.score_tokens(QUESTION, UNITS, [[], [1]], RESPONSE)
    encoding = tokenizer(RESPONSE, add_special_tokens=False, return_offsets_mapping=True)
    for row, units in zip(scores, [UNITS, UNITS[:1]], strict=True):
        messages = [{"role": "user", "content": teacher.prompt(QUESTION, units)}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert row.tolist() == compute_log_probs(ids + encoding["input_ids"])[len(ids) :]
    assert scores.offsets[:13] == encoding["offset_mapping"][:13]
    assert [RESPONSE[start:end] for start, end in scores.offsets[-2:]] == [" opened", "."]
    assert (teacher.calls, count_completions(server)) == (2, 3)
    totals = teacher.log_likelihood(QUESTION, UNITS, [[], [1]], [RESPONSE, ""])
    assert totals.tolist() == [[total, 0] for total in scores.sum(axis=1)]
    chat_bodies = [body for _, body in server.routed if "messages" in body]
    assert all(body["chat_template_kwargs"] == {"enable_thinking": False} for body in chat_bodies)


def test_score_tokens_keeps_a_control_token_as_text(server, tokenizer):
    install_routes(server, tokenizer, "vllm")
    response = "Voss <|endoftext|> built it."
    scores = ServerTeacher(base_url=server.url).score_tokens(QUESTION, UNITS, [[]], response)
    assert "".join(response[start:end] for start, end in scores.offsets) == response
    assert tokenizer.convert_tokens_to_ids("<|endoftext|>") not in server.routed[-1][1]["prompt"]


def test_first_bytes_of_character_get_its_offsets(server, tokenizer):
    """vLLM 0.32 decodes the first tokens of a character as "", and the last as the character."""

    def decode_as_vllm(logprobs):
        if "\ufffd" in logprobs["tokens"]:
            logprobs["tokens"][-4:-1] = ["", "", " 橋"]
        return logprobs

    install_routes(server, tokenizer, "vllm", decode_as_vllm)
    scores = ServerTeacher(base_url=server.url).score_tokens(QUESTION, UNITS, [[]], "It. 橋")
    assert scores.offsets == [(0, 2), (2, 3), (3, 5), (3, 5), (3, 5)]


FAULTS = {
    "no_logprobs": lambda logprobs: None,
    "no_echo": lambda logprobs: {key: values[-1:] for key, values in logprobs.items()},
    "shifted": lambda logprobs: {key: values[1:] for key, values in logprobs.items()},
    "nulls": lambda logprobs: logprobs | {"token_logprobs": [None] * len(logprobs["tokens"])},
    "logits": lambda logprobs: logprobs | {"token_logprobs": [7.0] * len(logprobs["tokens"])},
}


@pytest.mark.parametrize("fault", [*FAULTS, "no_route", "other_software", "reasoning"])
def test_server_that_cannot_score_is_refused_before_any_record_is_sent(server, tokenizer, fault):
    install_routes(server, tokenizer, "vllm", FAULTS.get(fault, lambda logprobs: logprobs))
    if fault == "no_route":
        del server.routes["/tokenize"]
    elif fault == "other_software":
        server.listing["data"][0]["owned_by"] = "llamacpp"
    elif fault == "reasoning":
        server.reply = lambda *_: create_completion("Hmm.</think>Paris")
    teacher = ServerTeacher(base_url=server.url)
    rows = [{"question": QUESTION, "units": UNITS, "response": RESPONSE}]
    with pytest.raises(KnotError, match="kind=likelihood is not possible: fake cannot"):
        label_records(rows, teacher, config={"labels.kind": "likelihood"})
    with pytest.raises(KnotError, match="cannot score a given text"):
        teacher.log_likelihood(QUESTION, UNITS, [[]], ["Mara Voss"])
    assert teacher.get_likelihood_level() is None
    assert teacher.calls == 0 and "bridge" not in str([server.routed, server.bodies])


def test_record_past_the_window_costs_no_completion(server, tokenizer):
    install_routes(server, tokenizer, "sglang")
    record = Record(question=QUESTION, units=UNITS, response=RESPONSE)
    long_record = record.replace(units=Record(question="?", units=["word " * 200, "Fog."]).units)
    teacher = ServerTeacher(base_url=server.url)
    error, result = teacher.compute_likelihoods([(long_record, [[0], []]), (record, [[1], []])])
    assert isinstance(error, RecordRejectedError) and "past the window of 200" in str(error)
    assert result.drops[0].sum() > 0
    assert (teacher.calls, count_completions(server)) == (2, 3)


def test_failed_scores_are_not_cached_and_complete_cache_needs_no_server(server, tokenizer):
    def score_response():
        teacher = ServerTeacher(base_url=server.url, cache="cache", retries=0)
        return teacher.score_tokens(QUESTION, UNITS, [[], [1]], RESPONSE), teacher

    install_routes(server, tokenizer, "vllm")
    assert ServerTeacher(base_url=server.url, cache="cache").get_likelihood_level() == "tokens"
    server.routes["/v1/completions"] = lambda _: create_error(503)
    with pytest.raises(KnotError, match="answered 503"):
        score_response()
    install_routes(server, tokenizer, "vllm")
    expected, _ = score_response()
    server.listing, server.routes = create_error(503), {}
    scores, teacher = score_response()
    assert (scores.log_probs.tolist(), scores.offsets) == (
        expected.log_probs.tolist(),
        expected.offsets,
    )
    assert (teacher.calls, teacher.cached) == (0, 2)


def test_auto_kind_scores_long_responses_only_on_a_server_that_can(server, tokenizer):
    def label_row():
        row = {"question": QUESTION, "units": UNITS, "response": RESPONSE}
        return label_records(
            [row], ServerTeacher(base_url=server.url), config={"labels.entailment": None}
        )[0]

    record = label_row()
    assert record.subsets and not record.likelihoods and not server.routed
    install_routes(server, tokenizer, "vllm")
    record = label_row()
    assert not record.subsets and record.likelihoods.removed == [[], [0, 1], [0], [1]]
