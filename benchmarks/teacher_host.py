"""Time the host's share of scoring: all subsets of 9 passages, with a model of negligible size.

The reference is tokenizing each rendered prompt once. Both are in CPU time, on one thread.
"""

import argparse
import os
import tempfile
import time

import torch
import transformers as tf
from comparing import DEFAULT_MODEL, build_passage_records, create_all_removals, print_table_row

from knot import LocalTeacher
from knot.cli.console import disable_loading_bars

UNIT_COUNT = 9
WORD_RANGES = [(10, 30), (100, 110), (100, 300)]


def save_negligible_model(tokenizer, layer_count, directory):
    config = tf.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=layer_count,
        num_attention_heads=1,
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def measure_record(teacher, tokenizer, record, answer):
    """Return the number of prompt tokens, and the seconds to tokenize and to score them."""
    removed = create_all_removals(UNIT_COUNT)
    start = time.process_time()
    teacher.log_likelihood(record.question, record.texts, removed, [answer])
    scoring_seconds = time.process_time() - start
    prompts = [teacher.render_prompt(r.message) for r in teacher.build_requests(record, removed)]
    start = time.process_time()
    token_count = sum(len(tokenizer(p, add_special_tokens=False).input_ids) for p in prompts)
    return token_count, time.process_time() - start, scoring_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages", help="JSON Lines with `title` and `text`")
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    parser.add_argument("--answer", default="A", help="the text to score")
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--questions", type=int, default=2)
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    disable_loading_bars()
    tokenizer = tf.AutoTokenizer.from_pretrained(options.tokenizer)
    print_table_row("layers", "words", "prompt tokens", "tokenizing", "scoring", "ratio")
    print_table_row(*["---"] * 6)
    for layer_count in options.layers:
        with tempfile.TemporaryDirectory() as directory:
            save_negligible_model(tokenizer, layer_count, directory)
            teacher = LocalTeacher(directory, device="cpu")
            teacher.log_likelihood("Warm-up?", ["Text."], [[]], ["Yes"])
            for words in WORD_RANGES:
                records = build_passage_records(
                    options.passages, options.questions, UNIT_COUNT, words
                )
                results = [measure_record(teacher, tokenizer, r, options.answer) for r in records]
                token_count, tokenizing, scoring = map(sum, zip(*results, strict=True))
                times = f"{tokenizing:.2f} s", f"{scoring:.2f} s", f"{scoring / tokenizing:.2f}"
                print_table_row(layer_count, "{} to {}".format(*words), f"{token_count:,}", *times)


if __name__ == "__main__":
    main()
