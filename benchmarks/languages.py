"""Measure how often the sentence that contains the answer ranks first, by language.

python benchmarks/languages.py [--split dev] [--checkpoint RUN] [xquad.zh.json ...]
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from tabulate import tabulate

from knot import Knot
from knot.records import Floats, Record
from knot.text.bm25 import compute_bm25
from knot.text.sentences import split_sentences

QUESTIONS_PATH = Path(__file__).with_suffix(".jsonl")


class Case(NamedTuple):
    """A record whose response is the reference answer, and the index of the unit that has it."""

    record: Record
    answer_index: int


def load_cases(split: str) -> dict[str, list[Case]]:
    """Return the model-written questions of `split`, by language."""
    cases = defaultdict(list)
    for row in map(json.loads, QUESTIONS_PATH.read_text(encoding="utf-8").splitlines()):
        if row["split"] == split:
            for question, answer, index in row["questions"]:
                record = Record(question=question, units=row["sentences"], response=answer)
                cases[row["language"]].append(Case(record, index))
    return cases


def iter_squad_cases(path: Path) -> Iterator[Case]:
    """Yield the questions of a SQuAD-format file whose answer occurs in exactly one sentence."""
    for article in json.loads(path.read_bytes())["data"]:
        for paragraph in article["paragraphs"]:
            units = split_sentences(paragraph["context"])
            for item in paragraph["qas"]:
                answer = item["answers"][0]["text"]
                indices = [index for index, text in enumerate(units) if answer in text]
                if len(indices) == 1 and len(units) > 1:
                    record = Record(question=item["question"], units=units, response=answer)
                    yield Case(record, indices[0])


def compute_tfidf(query: str, texts: Sequence[str]) -> list[float]:
    """Return the cosine of `query` and each of `texts`, on TF-IDF of character 2- to 4-grams."""
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4))
    matrix = vectorizer.fit_transform(texts)
    return list((matrix @ vectorizer.transform([query]).T).toarray()[:, 0])


BASELINES: dict[str, Callable[[str, Sequence[str]], list[float]]] = {
    "BM25": compute_bm25,
    "TF-IDF": compute_tfidf,
}


def count_correct(scores: Sequence[Sequence[float] | Floats], cases: Sequence[Case]) -> int:
    """Return the number of `cases` whose answer's sentence has the highest of their `scores`."""
    return sum(
        int(np.argmax(row)) == case.answer_index for row, case in zip(scores, cases, strict=True)
    )


def count_top_ranked(
    score_records: Callable[[list[Record]], list[Floats]],
    cases: Sequence[Case],
    *,
    use_response: bool,
) -> dict[str, int]:
    """Return, by method, the number of `cases` in which the answer's sentence ranks first.

    Args:
        score_records: returns Knot's unit scores for each record.
        use_response: whether every method sees the response; a baseline adds it to its query.
    """
    records = [
        case.record if use_response else case.record.replace(response=None) for case in cases
    ]
    scores = {"Knot": score_records(records)}
    for name, compute_scores in BASELINES.items():
        scores[name] = [
            compute_scores(f"{r.question} {r.response or ''}", r.texts) for r in records
        ]
    return {name: count_correct(rows, cases) for name, rows in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="SQuAD-format files, such as XQuAD's")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--checkpoint", help="default: the bundled estimator")
    options = parser.parse_args()
    model = Knot.load(options.checkpoint)

    def score_records(records: list[Record]) -> list[Floats]:
        return [attribution.scores for attribution in model.attribute_records(records)]

    def score_relevance(records: list[Record]) -> list[Floats]:
        outputs = model.feature_extractor.encode_records(records)
        return [output["relevance"].double().numpy() for output in outputs]

    cases_by_name = {path.stem: list(iter_squad_cases(path)) for path in options.files}
    rows = []
    for name, cases in (cases_by_name or load_cases(options.split)).items():
        row = {"language": name, "questions": len(cases)}
        row |= count_top_ranked(score_records, cases, use_response=False)
        if model.feature_extractor.cross_encoder:
            scores = score_relevance([case.record.replace(response=None) for case in cases])
            row["cross-encoder alone"] = count_correct(scores, cases)
        counts = count_top_ranked(score_records, cases, use_response=True)
        rows.append(row | {f"{method}, response": count for method, count in counts.items()})
    totals = {key: sum(row[key] for row in rows) for key in rows[0] if key != "language"}
    print(tabulate([*rows, {"language": "all", **totals}], headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
