"""The questions and responses that get likelihood labels."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

from bundled_estimator.cases import create_two_hop_case
from bundled_estimator.corpus import SEED, Corpus
from bundled_estimator.facts import TOPICS, format_fact, generate_fact_record
from knot import Record, Unit
from knot.records import Split
from knot.runtime.storage import create_rng, hash_values
from knot.text.bm25 import argsort_descending, compute_bm25
from knot.text.response_parser import parse_response
from knot.text.sentences import split_sentences
from knot.text.tokenization import normalize_text, split_into_chunks, split_words

# The licences of these sets allow training. `salad` is for evaluation only.
REAL_SOURCES = ("quotesum", "mtrag", "mtrag_un", "expertqa", "gensearch")
_UNIT_WORDS = 60
_RESPONSE_WORDS = 60
_HISTORY_WORDS = 40
_SPLIT_CYCLE: Sequence[Split] = (*["train"] * 7, "dev", "test", "test")


@cache
def read_answers(directory: Path, name: str) -> list[dict[str, Any]]:
    """Return the rows of `answers/NAME.jsonl` under `directory`."""
    with (directory / "answers" / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def get_question_split(question: str) -> Split:
    """Return the split of a real answer, which all answers to `question` share."""
    return create_rng(SEED, "answers", normalize_text(question)).choice(_SPLIT_CYCLE)


def _split_passage(text: str) -> list[str]:
    """Join the sentences of `text` into chunks of at most `_UNIT_WORDS` words."""
    chunks: list[str] = []
    for sentence in split_sentences(text):
        for piece in split_into_chunks(sentence, _UNIT_WORDS):
            if chunks and len(split_words(f"{chunks[-1]} {piece}")) <= _UNIT_WORDS:
                chunks[-1] += f" {piece}"
            else:
                chunks.append(piece)
    return chunks


def _shorten_response(response: str) -> str:
    """Return the first statements. A causal model scores them as in the whole response."""
    ends = [statement.end for statement in parse_response(response).statements]
    fitting = [end for end in ends if len(split_words(response[:end])) <= _RESPONSE_WORDS]
    return response[: max(fitting + ends[:1], default=0)]


def _convert_real_answer(row: dict[str, Any], rng: Random) -> Record:
    """Keep the four chunks most similar to the response, and one other as a distractor."""
    response = _shorten_response(row["response"])
    chunks = list(dict.fromkeys(c for text in row["units"] for c in _split_passage(text)))
    ranked = [chunks[i] for i in argsort_descending(compute_bm25(response, chunks))]
    texts = ranked[:4] + rng.sample(ranked[4:], min(1, len(ranked[4:])))
    history = ["".join(split_words(turn)[:_HISTORY_WORDS]) for turn in row.get("history", [])[-2:]]
    return Record(
        id=row["id"],
        question=row["question"],
        units=[Unit(text=text) for text in rng.sample(texts, len(texts))],
        response=response,
        history=history or None,
    )


def _iter_real_answers(directory: Path, name: str, split: Split) -> Iterator[Record]:
    rows = [row for row in read_answers(directory, name) if row["units"]]
    for row in sorted(rows, key=lambda row: hash_values(SEED, row["id"])):
        row_split = get_question_split(row["question"]) if name in REAL_SOURCES else "test"
        if row_split == split:
            record = _convert_real_answer(row, create_rng(SEED, row["id"]))
            if len(record.texts) >= 3 and parse_response(record.response or "").kind == "answer":
                yield record


def _create_invented_answer(rng: Random, fillers: Sequence[str]) -> Record:
    """Return a fact with copies or paraphrases, two facts in one response, or two hops."""
    if rng.random() < 0.3:
        return create_two_hop_case(rng, fillers)
    topics = rng.sample(TOPICS, rng.choice([1, 1, 2]))
    questions, statements, units = [], [], []
    for topic in topics:
        distractor_count = rng.randint(2, 4) // len(topics)
        case = generate_fact_record(topic, rng.choice([1, 2, 2]), distractor_count, fillers, rng)
        before, after = topic[1].split("{s}")
        subject = case.question.removeprefix(before).removesuffix(after)
        questions.append(case.question)
        statements.append(format_fact(rng.choice(topic[2:]), subject, case.references[0]))
        units += case.passages
    if rng.random() < 0.2:
        units.append(rng.choice([unit for unit in units if unit.origin]))
    rng.shuffle(units)
    return Record(question=" ".join(questions), units=units, response=" ".join(statements))


def _iter_benchmark_questions(corpus: Corpus, name: str, split: Split) -> Iterator[Record]:
    evaluated = {normalize_text(row["question"]) for row in read_answers(corpus.directory, "llmx")}
    pool = [record for record in corpus.load_benchmark(name) if record.split == split]
    for record in sorted(pool, key=lambda r: hash_values(SEED, "answers", r.question)):
        if normalize_text(record.question) in evaluated or corpus.is_ready(record):
            continue
        rng = create_rng(SEED, "answers", record.question)
        if name == "qacc":
            texts = list(dict.fromkeys(record.texts))
        else:
            texts = corpus.select_sentences(record, 8)
        texts = texts[:3] + rng.sample(texts[3:], min(len(texts[3:]), rng.randint(1, 3)))
        if len(texts) >= 3:
            units = [Unit(text=text) for text in rng.sample(texts, len(texts))]
            yield record.replace(units=units, context=None)


def iter_answers(corpus: Corpus, source: str, split: Split) -> Iterator[Record]:
    """Yield the records of `source` in a fixed order. Without a response, the teacher writes one.

    Args:
        corpus: the benchmarks.
        source: a file in `answers/`, a benchmark, or `facts`.
        split: the split to take the questions from.
    """
    records: Iterator[Record]
    if source == "facts":
        fillers = corpus.get_fillers(split)
        records = (
            _create_invented_answer(create_rng(SEED, "answers", split, number), fillers).replace(
                id=f"invented-{split}-{number}"
            )
            for number in count()
        )
    elif source in ("qacc", "squad", "hotpotqa"):
        records = _iter_benchmark_questions(corpus, source, split)
    else:
        records = _iter_real_answers(corpus.directory, source, split)
    return (record.replace(split=split, answer=None) for record in records)
