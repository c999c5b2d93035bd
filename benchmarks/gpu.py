"""Run the CUDA tests, then time the local teacher on random weights in real models' shapes.

Knot is compared with `transformers` at its best batch size, and with the time of the decoder's
matrix products for the tokens that Knot computes. The weights are created on the device, so only a
tokenizer is downloaded. `--tiny` runs the same code on a CPU, where its times mean nothing.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers as tf
from comparing import (
    DEFAULT_MODEL,
    Measurement,
    build_passage_records,
    build_requests,
    create_all_removals,
    describe_agreement,
    generate_answers,
    print_table_row,
)
from plain_transformers import TransformersBaseline
from teacher import QWEN_1_5B

from knot import LocalTeacher
from knot.runtime.hub import get_default_device

QWEN_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
SHAPES = {
    "qwen2.5-1.5b": (tf.Qwen2Config, QWEN_1_5B),
    "qwen2.5-7b": (tf.Qwen2Config, QWEN_7B),
    "qwen3.5-35b-a3b": (tf.Qwen3_5MoeTextConfig, {}),
}
TINY_SIZES = {
    **{"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16},
    **{"num_key_value_heads": 1, "vocab_size": 49152, "intermediate_size": 32},
}
TINY_HYBRID_SIZES = {
    **{"layer_types": ["linear_attention", "full_attention"], "num_experts": 8},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 1, "moe_intermediate_size": 16},
}
TEST_PATHS = ["tests/test_cuda.py", "tests/inference"]
COLUMNS = (
    *("model", "job", "attention", "transformers", "Knot", "ratio"),
    *("matrix products", "Knot / products", "peak memory", "agreement"),
)


class Job(NamedTuple):
    """Requests with a continuation are scored, and the others are answered."""

    name: str
    requests: list


def measure_device_time(function, *arguments):
    synchronize = torch.get_device_module(get_default_device()).synchronize
    synchronize()
    start = time.perf_counter()
    result = function(*arguments)
    synchronize()
    return Measurement(time.perf_counter() - start, result)


def create_random_model(shape, tokenizer, options):
    """Return a model that generates only long words, so every answer reaches the token limit."""
    config_class, sizes = SHAPES[shape]
    if options.tiny:
        sizes = TINY_SIZES | ({} if config_class is tf.Qwen2Config else TINY_HYBRID_SIZES)
    config = config_class(**sizes, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device(get_default_device()):
        model = tf.AutoModelForCausalLM.from_config(config, dtype=options.dtype)
    model.eval().requires_grad_(False)
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    words = tokenizer.batch_decode([[i] for i in range(len(tokenizer))])
    word_ids = [i for i, w in enumerate(words) if w[:1] == " " and w[1:].isalpha() and len(w) > 10]
    weight = torch.zeros_like(model.lm_head.weight)
    weight[word_ids] = torch.randn_like(weight[word_ids]) * config.initializer_range
    model.lm_head.weight = torch.nn.Parameter(weight, requires_grad=False)
    return model


def measure_product_time(model, token_count):
    """Return the seconds that the decoder's matrix products take for one token of a large batch."""
    weights = [m.weight for m in model.model.modules() if isinstance(m, torch.nn.Linear)]
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # As one dense product, which is faster than grouped ones.
            weights.append(parameter[: model.config.num_experts_per_tok].flatten(0, 1))
    inputs = {w.shape[1]: w.new_empty(token_count, w.shape[1]).normal_() for w in weights}

    def multiply_weights():
        for weight in weights:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)

    return min(measure_device_time(multiply_weights).seconds for _ in range(3)) / token_count


def build_jobs(teacher, options):
    """Return the jobs, after a smaller copy of each of them that serves as a warm-up."""
    count, unit_count = (1, 3) if options.tiny else (options.questions, 9)
    jobs = {"warm-up": [], "timed": []}
    for words in [(10, 30)] if options.tiny else [(100, 300), (10, 30)]:
        records = build_passage_records(options.passages, count + 2, 10, words)
        label = "{} to {} words".format(*words)
        for stage, sample in (("warm-up", records[:1]), ("timed", records[1:-1])):
            jobs[stage].append(Job(f"label 12 removals, {label}", build_requests(teacher, sample)))
        for stage, record, size in (("warm-up", records[0], 3), ("timed", records[-1], unit_count)):
            record = record.replace(units=record.units[:size])
            requests = teacher.build_requests(record, create_all_removals(size))
            requests = [request._replace(continuation=record.answer) for request in requests]
            jobs[stage].append(Job(f"score all subsets of {size}, {label}", requests))
    return jobs["warm-up"], jobs["timed"]


def run_teacher(teacher, requests):
    return (
        teacher.score(requests) if requests[0].continuation else generate_answers(teacher, requests)
    )


def measure_baseline(baseline, requests, batch_sizes):
    """Return the best timing, its batch size, and the indices of the requests in its result.

    Batch sizes increase until one is slower or does not fit. Scoring times an even sample of 128
    prompts, and is scaled up.
    """
    is_scoring = requests[0].continuation is not None
    run = baseline.score_requests if is_scoring else baseline.generate_answers
    stride = -(-len(requests) // 128) if is_scoring else 1
    indices = np.argsort([len(request.message) for request in requests])[stride // 2 :: stride]
    best = None
    for size in batch_sizes:
        try:
            seconds, result = measure_device_time(run, [requests[i] for i in indices], size)
        except torch.OutOfMemoryError:
            break
        seconds *= len(requests) / len(indices)
        if best and seconds > best[0].seconds:
            break
        best = Measurement(seconds, result), size, indices
        if size >= len(indices):
            break
    return best


def count_computed_tokens(teacher):
    return teacher.usage.prompt_tokens - teacher.usage.reused_tokens + teacher.usage.answer_tokens


def measure_teacher(teacher, requests):
    """Return the timing, the number of computed tokens, and the peak GPU memory as text."""
    if has_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    initial_count = count_computed_tokens(teacher)
    timing = measure_device_time(run_teacher, teacher, requests)
    memory = f"{torch.cuda.max_memory_allocated() / 2**30:.0f} GiB" if has_gpu else ""
    return timing, count_computed_tokens(teacher) - initial_count, memory


def iter_rows(shape, directory, options):
    tokenizer = tf.AutoTokenizer.from_pretrained(options.tokenizer)
    model = create_random_model(shape, tokenizer, options)
    model.config.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    teachers = {
        name: LocalTeacher(directory, dtype=options.dtype, attention=name)
        for name in options.attention
    }
    for teacher in teachers.values():
        teacher._model = model  # The largest checkpoint would take minutes to write and read.
    baseline = TransformersBaseline(teacher, directory, model)
    warm_up_jobs, jobs = build_jobs(teacher, options)
    for job in warm_up_jobs:
        for teacher in teachers.values():
            run_teacher(teacher, job.requests)
        measure_baseline(baseline, job.requests, options.batch_sizes[:1])
    token_seconds = measure_product_time(model, 64 if options.tiny else 8192)
    for job in jobs:
        expected, size, indices = measure_baseline(baseline, job.requests, options.batch_sizes)
        for name, teacher in teachers.items():
            (seconds, result), token_count, memory = measure_teacher(teacher, job.requests)
            product_seconds = token_count * token_seconds
            yield (
                *(shape, job.name, name, f"{expected.seconds:.2f} s (batch {size})"),
                *(f"{seconds:.2f} s", f"{expected.seconds / seconds:.1f}x"),
                *(f"{product_seconds:.2f} s", f"{seconds / product_seconds:.1f}x", memory),
                describe_agreement([result[i] for i in indices], expected.result),
            )


def run_tests(options):
    selection = ["-k", "cuda"] if torch.cuda.is_available() else ["-k", "test_cuda"]
    command = [sys.executable, "-m", "pytest", "-q", f"-n{options.test_workers}", "--dist=load"]
    root = Path(__file__).resolve().parents[1]
    return subprocess.run([*command, *selection, *TEST_PATHS], cwd=root, check=False).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages", help="JSON Lines with `title` and `text`")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--attention", nargs="+", default=["sdpa", "flex"])
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    parser.add_argument("--questions", type=int, default=10, help="the number to label")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32, 128])
    parser.add_argument("--test-workers", type=int, default=4)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes and jobs, for a CPU")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny checks this script on a CPU")
    options.dtype = "float32" if options.tiny else "bfloat16"
    exit_code = 0 if options.skip_tests else run_tests(options)
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device_name}, {options.dtype}, torch {torch.__version__}\n")
    print_table_row(*COLUMNS)
    print_table_row(*["---"] * len(COLUMNS))
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as directory:
            for row in iter_rows(shape, directory, options):
                print_table_row(*row)
        gc.collect()
        torch.cuda.empty_cache()
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
