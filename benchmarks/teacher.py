"""Time `LocalTeacher` against `transformers` at its best batch size, on the same prompts.

Both timings include tokenization. With more than `--most` prompts, `transformers` scores a sample
stratified by length, and its time is extrapolated.
"""

import tempfile
from itertools import chain, cycle, islice

import numpy as np
import torch
import transformers as tf
from comparing import (
    Measurement,
    build_requests,
    create_all_removals,
    create_parser,
    generate_answers,
    load_records,
    measure_time,
    print_comparison,
    print_header,
)
from plain_transformers import TransformersBaseline

from knot import LocalTeacher

QWEN_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
QWEN_3_5_SMALL = {  # Small enough for a CPU. Three of every four layers use linear attention.
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "vocab_size": 49152,
}
SHAPES = {
    "qwen2.5-1.5b": (tf.Qwen2Config, QWEN_1_5B),
    "qwen3.5-small": (tf.Qwen3_5TextConfig, QWEN_3_5_SMALL),
}
# (unit count, tokens per unit, removed subset count)
CONTEXT_SIZES = [(3, 20, 7), (3, 300, 7), (40, 20, 12), (11, 100, 12), (20, 300, 2)]


def build_sized_record(records, tokenizer, unit_count, unit_tokens):
    """Return the first record with `unit_count` units of `unit_tokens` tokens of all the text."""
    text = " ".join(chain.from_iterable(record.texts for record in records))
    token_ids = cycle(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    texts = [
        tokenizer.decode(list(islice(token_ids, unit_tokens))).strip() for _ in range(unit_count)
    ]
    return records[0].replace(units=[records[0].units[0].replace(text=t) for t in texts])


def build_scoring_requests(teacher, records, unit_count):
    """Return requests that score the reference under every subset of the first `unit_count`."""
    removed = create_all_removals(unit_count)
    return [
        request._replace(continuation=record.references[0])
        for record in records[: max(1, len(records) * 32 // 2**unit_count)]
        for request in teacher.build_requests(
            record.replace(units=record.units[:unit_count]), removed
        )
    ]


def compare_generation(job, teacher, baseline, requests, options):
    measurement = measure_time(generate_answers, teacher, requests)
    baselines = {
        f"batch {size}": measure_time(baseline.generate_answers, requests, size)
        for size in {min(size, len(requests)) for size in options.batch_sizes}
    }
    print_comparison(job, measurement, baselines)


def compare_scoring(job, teacher, baseline, requests, options):
    seconds, scores = measure_time(teacher.score, requests)
    stride = -(-len(requests) // options.most)
    indices = np.argsort([len(request.message) for request in requests])[stride // 2 :: stride]
    sample, baselines = [requests[i] for i in indices], {}
    for size in options.batch_sizes:
        sample_seconds, expected = measure_time(baseline.score_requests, sample, size)
        total_seconds = sample_seconds * len(requests) / len(sample)
        baselines[f"batch {size}"] = Measurement(total_seconds, expected)
    print_comparison(job, Measurement(seconds, scores[indices]), baselines)


def compare_context_sizes(teacher, baseline, records, options):
    for unit_count, unit_tokens, subset_count in CONTEXT_SIZES:
        record = build_sized_record(records, baseline.tokenizer, unit_count, unit_tokens)
        job = f"{subset_count} removals, {unit_count} units of {unit_tokens}"
        requests = build_requests(teacher, [record], subset_count)
        compare_generation(job, teacher, baseline, requests, options)
    requests = build_requests(teacher, records)[:1]
    compare_generation("one prompt", teacher, baseline, requests, options)


def run_benchmark(model_name, options):
    teacher = LocalTeacher(model_name, dtype=options.dtype, prompt=options.prompt)
    baseline, records = TransformersBaseline(teacher, model_name), load_records(options)
    requests = build_requests(teacher, records)
    generate_answers(teacher, requests[:2])  # Warm-up.
    baseline.generate_answers(requests[:2], 2)
    title = f"{options.shape or model_name}, {teacher.identity['dtype']}, {baseline.device}"
    print_header(title, "transformers")
    if options.sizes:
        compare_context_sizes(teacher, baseline, records, options)
        return
    if not options.only_scoring:
        job = f"label 12 removals, {len(records)} questions"
        compare_generation(job, teacher, baseline, requests, options)
    for unit_count in options.units:
        requests = build_scoring_requests(teacher, records, unit_count)
        job = f"score all subsets of {unit_count} units, {len(requests)} prompts"
        compare_scoring(job, teacher, baseline, requests, options)


def save_random_model(shape, tokenizer_name, directory):
    tokenizer = tf.AutoTokenizer.from_pretrained(tokenizer_name)
    config_class, sizes = SHAPES[shape]
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = config_class(**sizes, eos_token_id=tokenizer.eos_token_id)
        tf.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, help="random weights, with MODEL's tokenizer")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompt", type=lambda text: text.replace("\\n", "\n"))
    parser.add_argument("--units", type=int, nargs="*", default=[5, 10])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--most", type=int, default=128, help="prompts that transformers scores")
    parser.add_argument("--only-scoring", action="store_true")
    parser.add_argument("--sizes", action="store_true", help="vary the unit count and length")
    options = parser.parse_args()
    if options.shape:
        with tempfile.TemporaryDirectory() as directory:
            save_random_model(options.shape, options.model, directory)
            run_benchmark(directory, options)
    else:
        run_benchmark(options.model, options)


if __name__ == "__main__":
    main()
