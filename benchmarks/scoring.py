"""Time `Knot.rank` against reranking and leave-one-out, entailment, and starting `knot score`."""

import subprocess
import sys
from statistics import median

import torch
import transformers as tf
from comparing import create_parser, measure_time

from knot import Knot, LocalTeacher, Unit
from knot.config import DEFAULT_ENTAILMENT_MODEL
from knot.datasets.files import read_records
from knot.datasets.splits import sample_records
from knot.labeling.answer_matching.entailment import EntailmentModel

UNITS = 10
PASSAGE_WORDS = 100
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
COMMAND_REPEATS = 5


def sample_questions(path, count):
    """Pad each question to `UNITS` units with those of the previous question."""
    records = sample_records([r for _, r in read_records(path) if r.split == "test"], count, 0)
    return [
        record.replace(units=(record.units + records[i - 1].units)[:UNITS], subsets=None)
        for i, record in enumerate(records)
    ]


def lengthen_units(records):
    """Extend each unit to `PASSAGE_WORDS` words with the text of other questions."""
    for index, record in enumerate(records):
        filler = " ".join(text for r in records[index + 2 :] + records for text in r.texts).split()
        parts = [text.split() + filler[i * PASSAGE_WORDS :] for i, text in enumerate(record.texts)]
        yield record.replace(units=[Unit(text=" ".join(words[:PASSAGE_WORDS])) for words in parts])


def add_paragraph(record):
    """Return `record` with a response of three sentences, from the start of three units."""
    sentences = (" ".join(text.split()[:20]).rstrip(".") + "." for text in record.texts[:3])
    return record.replace(response=" ".join(sentences))


def load_cross_encoder(name):
    """Return a function that runs `name` on a record's question and units, in one batch."""
    model = tf.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = tf.AutoTokenizer.from_pretrained(name)

    @torch.inference_mode()
    def run_model(record):
        questions = [record.question] * len(record.texts)
        model(**tokenizer(questions, record.texts, padding=True, return_tensors="pt"))

    return run_model


def print_row(name, baseline, job, items):
    """Time `baseline` and `job` alternately on `items`, of which the first warms them up."""
    pairs = [[measure_time(each, item)[0] for each in (baseline, job)] for item in items][1:]
    baseline_seconds, seconds = map(median, zip(*pairs, strict=True))
    times = f"{baseline_seconds:.3f} s | {seconds:.3f} s"
    print(f"| {name} | {times} | {baseline_seconds / seconds:.2f} |", flush=True)


def run_command(*arguments, stdin=""):
    subprocess.run(arguments, input=stdin, text=True, check=True, capture_output=True)


def main():
    parser = create_parser(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    records = sample_questions(options.records, 10 * options.questions)
    passages = list(lengthen_units(records))
    paragraphs = list(map(add_paragraph, passages))
    knot, teacher = Knot.load(device="cpu"), LocalTeacher(options.model, device="cpu")
    rerank, run_entailment = map(load_cross_encoder, (RERANKER, DEFAULT_ENTAILMENT_MODEL))
    entailment_model = EntailmentModel(device="cpu")

    def predict_entailment(record):
        entailment_model.predict("", [(record.question, text) for text in record.texts])

    def rank_units(record):
        knot.rank(record.question, record.texts, record.response)

    def run_leave_one_out(record):
        teacher.answer(
            record.question, record.texts, [[], *([i] for i in range(len(record.texts)))]
        )

    print("| job | baseline | Knot | speed-up |\n|---|---|---|---|")
    print_row("reranking sentences, short answer", rerank, rank_units, records)
    print_row("reranking passages, short answer", rerank, rank_units, passages)
    print_row("reranking passages, paragraph", rerank, rank_units, paragraphs)
    print_row("entailment, sentences", run_entailment, predict_entailment, records)
    print_row("entailment, passages", run_entailment, predict_entailment, passages)
    print_row(
        "leave-one-out, sentences", run_leave_one_out, rank_units, records[: options.questions]
    )
    for name, record in {"short answer": records[0], "paragraph": paragraphs[0]}.items():
        print_row(
            f"`import torch` against `knot score`, {name}",
            lambda _: run_command(sys.executable, "-c", "import torch"),
            lambda each: run_command("knot", "score", "-", stdin=each.to_json()),
            [record] * (1 + COMMAND_REPEATS),
        )


if __name__ == "__main__":
    main()
