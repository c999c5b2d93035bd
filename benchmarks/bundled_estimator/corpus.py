"""The questions that the bundled estimator learns from and is tested on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import combinations, count, islice
from pathlib import Path
from typing import NamedTuple

from bundled_estimator.cases import CASE_FACTORIES
from knot import Record, Unit
from knot.candidates.query import Query
from knot.candidates.retrieval import Retriever
from knot.config import RetrievalConfig, SplitSizes
from knot.datasets.benchmarks import read_benchmark
from knot.datasets.files import read_records
from knot.datasets.splits import assign_splits, get_question_key
from knot.labeling.collection import Plan, create_sampling_planner
from knot.records import Split
from knot.runtime.storage import create_rng, hash_values
from knot.teachers.prompts import SEQ2SEQ, Style
from knot.text.bm25 import argsort_descending, compute_bm25
from knot.text.sentences import split_sentences
from knot.text.tokenization import contains_phrase, normalize_text, split_into_chunks

SEED = 0
_WORDS = 40
_SHARES = SplitSizes(train=6, dev=1, test=3)
_SMALL, _CAUSAL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-360M-Instruct"
_BASE, _TINY = "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"


class Part(NamedTuple):
    """Questions for answer-change labels.

    `units` is the maximum in a question, and `sizes` counts train, dev and test questions.
    """

    benchmark: str
    form: str
    units: int
    teacher: str
    subsets: int
    sizes: tuple[int, int, int]

    @property
    def style(self) -> Style:
        return "long" if self.form == "long" else "short"

    @property
    def prompt(self) -> str | None:
        refusing = f'{SEQ2SEQ}\nIf the context does not say, answer "unanswerable".'
        return refusing if self.form == "unanswerable" else None

    def plan_subsets(self, record: Record) -> Plan:
        """Remove every combination of a fact's copies, and then the usual subsets."""
        copies = [i for i, unit in enumerate(record.passages) if unit.origin == "fact"]
        planned = {c: "copies" for size in (1, 2, 3) for c in combinations(copies, size)}
        if self.form in ("unanswerable", "known"):
            planned[tuple(range(len(record.texts)))] = "all"
        return {**create_sampling_planner(self.subsets, SEED)(record), **planned}


PARTS = {
    "many-units": Part("hotpotqa", "short", 28, _SMALL, 8, (16, 2, 0)),
    "paragraphs": Part("squad", "paragraphs", 4, _SMALL, 7, (24, 4, 0)),
    "facts": Part("facts", "short", 40, _SMALL, 7, (220, 30, 0)),
    "crowded-facts": Part("facts", "crowded", 14, _BASE, 1, (64, 8, 0)),
    "choice-facts": Part("facts", "choice", 6, _BASE, 4, (48, 4, 0)),
    "chains": Part("facts", "chain", 7, _BASE, 4, (48, 4, 0)),
    "polar-facts": Part("facts", "polar", 6, _BASE, 4, (24, 2, 0)),
    "unanswerable": Part("facts", "unanswerable", 6, _BASE, 5, (20, 2, 0)),
    "long-facts": Part("facts", "long", 6, _CAUSAL, 4, (20, 2, 0)),
    "known": Part("facts", "known", 4, _CAUSAL, 4, (20, 0, 0)),
}
# The further parts of benchmarks/accuracy.py. The reader does not learn from their questions.
STUDY_PARTS = {
    "causal-short": Part("hotpotqa", "short", 6, _CAUSAL, 8, (24, 6, 18)),
    "causal-long": Part("squad", "long", 6, _CAUSAL, 8, (40, 8, 22)),
    "causal-choice": Part("squad", "choice", 6, _CAUSAL, 8, (34, 8, 22)),
    "causal-mmlu": Part("mmlu", "short", 5, _CAUSAL, 8, (10, 3, 12)),
    "causal-truthfulqa": Part("truthfulqa", "short", 5, _CAUSAL, 8, (0, 0, 15)),
    "unseen-causal": Part("squad", "short", 6, _TINY, 8, (64, 12, 36)),
}


def get_part(name: str) -> Part:
    return (PARTS | STUDY_PARTS)[name]


class Corpus:
    """Builds each part's questions from the benchmarks in `directory`.

    `ready` holds the directory's labels, if it has any. Their questions and SQuAD articles stay
    in the split that they have there, and no unit of their test questions is added to training.
    """

    def __init__(self, directory: Path, cache_dir: Path) -> None:
        self.directory, self.cache_dir = directory, cache_dir
        file = directory / "labels" / "flan-t5-small.jsonl"
        self.ready = ready = [record for _, record in read_records(file)] if file.exists() else []
        self._ready = {get_question_key(record): record.split for record in ready}
        self._test_texts = {normalize_text(t) for r in ready if r.split == "test" for t in r.texts}
        self.load_benchmark = cache(self._load_benchmark)

    @cached_property
    def _retriever(self) -> Retriever:
        corpus = str(self.directory / "wikipedia" / "passages.jsonl")
        return Retriever(RetrievalConfig(corpus=corpus, count=8), self.cache_dir)

    def _load_benchmark(self, name: str) -> list[Record]:
        records = {get_question_key(r): r for r in read_benchmark(name, self.directory, SEED)}
        named = [record.replace(split=self._ready.get(key)) for key, record in records.items()]
        return assign_splits(named, _SHARES, SEED)

    def iter_questions(self, name: str, split: Split) -> Iterator[Record]:
        """Yield as many questions as are wanted, always in the same order."""
        part = get_part(name)
        if part.benchmark == "facts":
            fillers = self.get_fillers(split)
            for number in count():
                case = CASE_FACTORIES[part.form](create_rng(SEED, name, split, number), fillers)
                yield case.replace(id=f"{name}-{split}-{number}", split=split, dataset=name)
        pool = [record for record in self.load_benchmark(part.benchmark) if record.split == split]
        for record in sorted(pool, key=lambda r: hash_values(SEED, name, r.question)):
            # Long option lists cost the most to label.
            if not self.is_ready(record) and len(record.formatted_question.split()) <= 70:
                units = [Unit(text=text) for text in self._select_texts(record, part, pool)]
                create_rng(SEED, "units", record.question).shuffle(units)
                record = _add_choices(record, pool) if part.form == "choice" else record
                if len(units) >= 3:
                    yield record.replace(units=units, context=None, dataset=name)

    def is_ready(self, record: Record) -> bool:
        """Return whether the ready labels have the question of `record`."""
        return get_question_key(record) in self._ready

    def get_fillers(self, split: Split) -> list[str]:
        """Return short sentences of SQuAD, to stand among invented facts."""
        texts = {t: None for r in self.load_benchmark("squad") if r.split == split for t in r.texts}
        return [text for text in texts if len(text.split()) <= 20]

    def get_reader_questions(self) -> list[Record]:
        """Return the training questions that no labels are made for, to teach the reader."""
        used = {
            record.question
            for name, part in (PARTS | STUDY_PARTS).items()
            for record in islice(self.iter_questions(name, "train"), part.sizes[0])
        }
        return [
            record
            for name in ("squad", "hotpotqa")
            for record in self.load_benchmark(name)
            if record.split == "train" and record.question not in used
            if not self.is_ready(record)
            if self._test_texts.isdisjoint(map(normalize_text, record.texts))
        ]

    def select_sentences(self, record: Record, unit_count: int) -> list[str]:
        """Return sentences of the context of `record`, and retrieved ones if those are too few."""
        sentences = [
            chunk
            for text in split_sentences(record.context or "")
            for chunk in split_into_chunks(text, _WORDS)
        ]
        # The best sentence with the answer leads, so that a small set can be answered from.
        sentences = _sort_by_relevance(record, sentences)
        answer_texts = [
            text for text in sentences if any(contains_phrase(text, a) for a in record.references)
        ]
        retrieved = []
        if len(sentences) < unit_count:
            retrieved = self._retriever(Query.from_record(record), _WORDS)
        texts = [*answer_texts[:1], *sentences, *(unit.text for unit in retrieved)]
        return self._filter_texts(record, texts)[:unit_count]

    def _select_texts(self, record: Record, part: Part, pool: Sequence[Record]) -> list[str]:
        if part.form != "paragraphs":
            return self.select_sentences(record, part.units)
        others = list({str(r.context): None for r in pool if r.context != record.context})
        texts = [str(record.context), *_sort_by_relevance(record, others)]
        return self._filter_texts(record, texts)[: part.units]

    def _filter_texts(self, record: Record, texts: Sequence[str]) -> list[str]:
        distinct = {normalize_text(text): text for text in texts}
        excluded = () if record.split == "test" else self._test_texts
        return [text for key, text in distinct.items() if key not in excluded]


def _sort_by_relevance(record: Record, texts: Sequence[str]) -> list[str]:
    return [texts[i] for i in argsort_descending(compute_bm25(record.question, texts))]


def _add_choices(record: Record, pool: Sequence[Record]) -> Record:
    """Make a question multiple-choice, with answers to its article's other questions."""
    answer = record.references[0]
    rivals = defaultdict(set)
    for other in pool:
        rival = other.references[0]
        apart = not (contains_phrase(rival, answer) or contains_phrase(answer, rival))
        if apart and getattr(other, "title", None) == getattr(record, "title", None):
            rivals[other.context == record.context].add(rival)
    rng = create_rng(SEED, "options", record.question)
    near, far = (rng.sample(sorted(rivals[k]), len(rivals[k])) for k in (True, False))
    choices = [answer, *list(dict.fromkeys([*near[:2], *far]))[:3]]
    return record.replace(choices=rng.sample(choices, len(choices)), answer=answer)
