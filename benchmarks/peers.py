"""Time `LocalTeacher` against llama.cpp, Captum and ContextCite, on each tool's own prompts.

Requires `llama-server` on PATH, and `pip install captum context-cite`.
"""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers as tf
from comparing import (
    Measurement,
    build_requests,
    create_parser,
    generate_answers,
    load_records,
    measure_time,
    print_comparison,
    print_header,
    print_table_row,
)
from llama_server import run_server, write_gguf

from knot import Knot, LocalTeacher, ServerTeacher
from knot.datasets.files import read_records

FLOAT32_KV_CACHE = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
# The slot count and extra options of each llama-server setting.
SERVER_SETTINGS = {
    "1 slot": (1, []),
    "4 slots": (4, []),
    "4 slots, float32 keys": (4, FLOAT32_KV_CACHE),
}


def compare_llama_server(teacher, records, model_name):
    """Send requests through `ServerTeacher`, which orders them for the server's prompt cache."""
    requests, baselines = build_requests(teacher, records), {}
    with tempfile.TemporaryDirectory() as directory:
        write_gguf(model_name, path := Path(directory, "model.gguf"))
        for setting, (slot_count, extra_options) in SERVER_SETTINGS.items():
            options = ["-np", slot_count, "-c", 2048 * slot_count, "-t", torch.get_num_threads()]
            with run_server(path, *options, *extra_options) as url:
                server = ServerTeacher(base_url=url, concurrency=slot_count)
                server.answer("Ready?", [], [[]])  # Warm-up.
                baseline = measure_time(generate_answers, server, requests)
            cache_hit_rate = server.usage.reused_tokens / server.usage.prompt_tokens
            baselines[f"{setting}, {cache_hit_rate:.0%} reused"] = baseline
    measurement = measure_time(generate_answers, teacher, requests)
    job = f"llama-server: label {len(records)} questions"
    for setting, baseline in baselines.items():
        print_comparison(job, measurement, {setting: baseline})


def compare_captum(teacher, record, model, tokenizer):
    from captum.attr import FeatureAblation, LLMAttribution, TextTemplateInput

    def build_prompt(*texts):
        return teacher.prompt(record.question, [text for text in texts if text])

    answer, unit_count = record.references[0], len(record.texts)
    method = LLMAttribution(FeatureAblation(model), tokenizer)
    inputs = TextTemplateInput(build_prompt, record.texts)
    baseline = measure_time(
        lambda: method.attribute(inputs, answer, forward_in_tokens=False).seq_attr.numpy()
    )
    removed = [[], *([i] for i in range(unit_count))]
    seconds, scores = measure_time(
        teacher.log_likelihood, record.question, record.units, removed, [answer]
    )
    measurement = Measurement(seconds, scores[0, 0] - scores[1:, 0])
    job = f"Captum: leave one of {unit_count} out"
    print_comparison(job, measurement, {"one pass for the answer": baseline})


def run_context_cite(teacher, record, answer, model, tokenizer, batch_size):
    """Return ContextCite's 64 masks of kept units, and the log-probability of `answer` in each."""
    with mock.patch("nltk.download"):  # The import downloads a sentence splitter that is not used.
        from context_cite.solver import LassoRegression
        from context_cite.utils import aggregate_logit_probs, get_masks_and_logit_probs

    def encode_prompt(mask):  # The package passes this argument by name.
        texts = [text for text, is_kept in zip(record.texts, mask, strict=True) if is_kept]
        return tokenizer.encode(teacher.prompt(record.question, texts), add_special_tokens=False)

    def attribute_answer():
        arguments = (model, tokenizer, 64, len(record.texts), encode_prompt, answer_ids, 0.5)
        kept, logit_probs = get_masks_and_logit_probs(*arguments, batch_size)
        LassoRegression().fit(kept, aggregate_logit_probs(logit_probs), len(answer_ids))
        return kept, aggregate_logit_probs(logit_probs, "log_prob")

    answer_ids = tokenizer.encode(answer, add_special_tokens=False)
    return measure_time(attribute_answer)


def compare_paragraph(teacher, path, calls, model, tokenizer):
    """Attribute the NQ answer of `llmx` whose length is closest to 60 words, end to end."""
    records = [record for _, record in read_records(path) if record.subset == "NQ"]
    record = min(records, key=lambda each: abs(len(each.response.split()) - 60))
    estimator = Knot.load(device="cpu")
    seconds, _ = measure_time(
        lambda: estimator.attribute_response(
            record.question, record.units, record.response, teacher=teacher, calls=calls
        ).to_dict(support=False)
    )
    peer_seconds, _ = run_context_cite(teacher, record, record.response, model, tokenizer, 1)
    times = f"{peer_seconds:.1f} s", f"{seconds:.1f} s", f"{peer_seconds / seconds:.1f}x"
    print_table_row(f"ContextCite with 64 calls, Knot with {calls}", *times, "")


def compare_context_cite(teacher, record, model, tokenizer):
    answer, unit_count, baselines = record.references[0], len(record.texts), {}
    for size in (1, 8):
        seconds, (kept, values) = run_context_cite(teacher, record, answer, model, tokenizer, size)
        baselines[f"batch {size}"] = Measurement(seconds, values)
    seconds, scores = measure_time(
        teacher.log_likelihood, record.question, record.units, ~kept, [answer]
    )
    job = f"ContextCite: 64 subsets of {unit_count}"
    print_comparison(job, Measurement(seconds, np.ravel(scores)), baselines)


def main():
    parser = create_parser(__doc__)
    parser.add_argument(
        "--paragraph-calls", type=int, help="only attribute a paragraph; the file is llmx.jsonl"
    )
    options = parser.parse_args()
    teacher = LocalTeacher(options.model, dtype="float32", device="cpu")
    model = tf.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    tokenizer = tf.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    teacher.answer("Ready?", [], [[]])  # Warm-up.
    model.requires_grad_(False)(torch.ones(1, 64, dtype=torch.long))
    print_header(f"{options.model}, float32", "peer")
    if options.paragraph_calls:
        compare_paragraph(teacher, options.records, options.paragraph_calls, model, tokenizer)
        return
    records = load_records(options)
    compare_captum(teacher, records[0], model, tokenizer)
    compare_context_cite(teacher, records[0], model, tokenizer)
    compare_llama_server(teacher, records, options.model)


if __name__ == "__main__":
    main()
