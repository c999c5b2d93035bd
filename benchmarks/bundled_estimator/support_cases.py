"""The labeled statements that the bundled support head is fitted on."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import regex

from bundled_estimator.answers import get_question_split, read_answers
from bundled_estimator.corpus import SEED
from knot.labeling.answer_matching.names import find_names
from knot.runtime.storage import create_rng
from knot.text.response_parser import parse_response
from knot.text.tokenization import contains_phrase, extract_keywords, tokenize_words

type Row = dict[str, Any]

# `salad` is for evaluation only.
LABELED_SOURCES = ("expertqa", "gensearch", "quotesum", "mtrag")
EDITS_DIRECTORY = Path(__file__).resolve().parents[1] / "support_edits"
_EDIT = regex.compile(r"\{([^~}]*)~([^}]*)\}")
_NUMBER = regex.compile(r"(?<![\w\[.,-])\d{1,4}(?![\w\]]|[.,]\d)")
_AUXILIARY = regex.compile(r"\b(is|are|was|were|can|will|should|does|do|did)( not)?\b")
_SHORT_ANSWER_COUNT = 300
_ANTONYMS = (
    "increase/decrease increased/decreased increases/decreases higher/lower high/low more/less "
    "before/after first/last largest/smallest large/small larger/smaller long/short good/bad "
    "better/worse best/worst positive/negative reduce/raise improve/worsen allows/forbids "
    "allow/forbid public/private north/south east/west early/late won/lost buy/sell easy/hard "
    "important/irrelevant common/rare include/exclude includes/excludes different/identical "
    "minimum/maximum always/never often/rarely same/opposite required/optional new/old"
)
_INVENTED_CLAUSES = (
    "which caused a public outcry",
    "although critics dispute this",
    "mainly because of rising costs",
    "and this is required by federal law",
    "as a recent government survey confirmed",
    "which makes it the cheapest option",
    "but only during the winter",
    "and customers are refunded automatically",
    "despite strong opposition from doctors",
    "which has doubled the waiting time",
)
# These are more frequent here than in real answers. The others have a weight of 1.
_LABEL_WEIGHTS = {"antonym": 0.3, "added clause": 0.3} | {
    f"changed {kind}": 0.5 for kind in ("number", "name", "negation", "source", "paraphrase")
}


def create_row(source: Row, dataset: str, response: str, supported: bool, **fields: Any) -> Row:
    """Return a record with the question and units of `source`, and one label for `response`."""
    statements = [{"start": 0, "end": len(response), "supported": supported}]
    row = {name: source[name] for name in ("question", "units", "history") if name in source}
    return row | {"dataset": dataset, "response": response, "statements": statements} | fields


def iter_edit_rows(split: str) -> Iterator[Row]:
    """Yield for each model-written case of `split` its paraphrase and both changed versions.

    A line has the kind of change, a question, a sentence that the claim does not need, the source
    and its paraphrase. `{a~b}` is `a` in the faithful version and `b` in the changed one.
    """
    lines = (EDITS_DIRECTORY / f"{split}.txt").read_text(encoding="utf-8").splitlines()
    cases = [line.split(" | ") for line in lines]
    passages = [f"{_EDIT.sub(r'\1', source)} {other}" for _, _, other, source, _ in cases]
    for index, (kind, question, _, source, paraphrase) in enumerate(cases):
        rng = create_rng(SEED, "edits", question)
        units = [passages[index], *rng.sample(passages[:index] + passages[index + 1 :], 4)]
        rng.shuffle(units)
        case = {"question": question, "units": units}
        yield create_row(case, "paraphrase", _EDIT.sub(r"\1", paraphrase), True, kind=kind)
        yield create_row(case, "changed source", _EDIT.sub(r"\2", source), False, kind=kind)
        yield create_row(case, "changed paraphrase", _EDIT.sub(r"\2", paraphrase), False, kind=kind)


def _change_number(text: str, row: Row, rng: Random) -> str | None:
    if not (matches := list(_NUMBER.finditer(text))):
        return None
    match = rng.choice(matches)
    number = int(match[0]) + rng.randint(1, 9) if len(match[0]) == 4 else int(match[0]) * 2 + 1
    return f"{text[: match.start()]}{number}{text[match.end() :]}"


def _change_name(text: str, row: Row, rng: Random) -> str | None:
    names = [(start, end) for start, end, name in find_names(text) if name.is_certain]
    others = [
        name.text
        for _, _, name in find_names(rng.choice([" ".join(row["units"]), row["other_text"]]))
        if len(name.words) == 2 and set(name.words).isdisjoint(tokenize_words(text))
    ]
    if not (names and others):
        return None
    start, end = rng.choice(names)
    return f"{text[:start]}{rng.choice(others)}{text[end:]}"


def _change_negation(text: str, row: Row, rng: Random) -> str | None:
    changed = _AUXILIARY.sub(lambda m: m[1] if m[2] else f"{m[1]} not", text, count=1)
    return changed if changed != text else None


def _change_to_antonym(text: str, row: Row, rng: Random) -> str | None:
    pairs = [pair.split("/") for pair in _ANTONYMS.split()]
    antonyms = dict(pairs) | {second: first for first, second in pairs}
    changed = regex.sub(r"\b\L<words>\b", lambda m: antonyms[m[0]], text, count=1, words=antonyms)
    return changed if changed != text else None


def _add_clause(text: str, row: Row, rng: Random) -> str | None:
    return f"{text.rstrip('. ')}, {rng.choice(_INVENTED_CLAUSES)}."


def _iter_supported_sentences(rows: Sequence[Row]) -> Iterator[tuple[Row, str, list[int]]]:
    """Yield the record, the text and the marked units of each sentence labeled as supported."""
    for row in rows:
        for label in row["statements"]:
            text = row["response"][label["start"] : label["end"]]
            for statement in parse_response(text).statements if label["supported"] else ():
                if not statement.is_refusal and len(extract_keywords(statement.plain_text)) > 4:
                    yield row, statement.plain_text, label["support"]


def _iter_corrupted_rows(rows: Sequence[Row]) -> Iterator[Row]:
    """Yield supported sentences with one change, or without the units that people marked."""
    for row, text, marked in _iter_supported_sentences(rows):
        rng = create_rng(SEED, "support", row["id"], text)
        source = row | {"other_text": rng.choice(rows)["response"]}
        change = rng.choice([_change_number] * 3 + [_change_name] * 2 + [_change_negation])
        if rng.random() < 0.7 and (changed := change(text, source, rng)):
            yield create_row(row, change.__name__.replace("_change_", "changed "), changed, False)
        if rng.random() < 0.35 and (changed := _change_to_antonym(text, source, rng)):
            yield create_row(row, "antonym", changed, False)
        if rng.random() < 0.06:
            yield create_row(row, "added clause", str(_add_clause(text, source, rng)), False)
        if rng.random() < 0.06 and (other := rng.choice(rows))["dataset"] != row["dataset"]:
            yield create_row(other, "other units", text, False)
        units = [unit for index, unit in enumerate(row["units"]) if index not in marked]
        if marked and units and row["dataset"] == "expertqa":
            yield create_row(row, "removed units", text, False, units=units)


def _iter_short_answer_rows(directory: Path) -> Iterator[Row]:
    """Yield right short answers, and wrong ones from the record's units or another record."""
    with (directory / "labels" / "flan-t5-small.jsonl").open(encoding="utf-8") as file:
        rows = [row for row in map(json.loads, file) if row["split"] == "train"]
    rng = create_rng(SEED, "support", "short")
    for row in rng.sample(rows, _SHORT_ANSWER_COUNT):
        response = row["response"]
        if not any(contains_phrase(unit, response) for unit in row["units"]):
            continue
        yield create_row(row, "short answer", response, True)
        text = " ".join(row["units"])
        spans = _NUMBER.findall(text) if _NUMBER.search(response) else []
        spans = spans or [name.text for _, _, name in find_names(text) if name.is_certain]
        known_words = set(tokenize_words(f"{response} {row['question']}"))
        spans = [span for span in spans if known_words.isdisjoint(tokenize_words(span))]
        wrong = rng.choice(spans) if spans and rng.random() < 0.4 else rng.choice(rows)["response"]
        if wrong != response and rng.random() < 0.6:
            yield create_row(row, "wrong short answer", wrong, False)


def _select_labels(row: Row) -> Row:
    """Drop labels that say only that the cited units, and not all units, lack a sentence."""
    is_about_citations = row["dataset"] in ("expertqa", "gensearch")
    values = (True,) if is_about_citations else (True, False)
    return row | {"statements": [s for s in row["statements"] if s["supported"] in values]}


def load_support_rows(directory: Path) -> list[Row]:
    """Return the real and the generated records of the train and dev questions in `directory`."""
    rows = [
        _select_labels(row) for name in LABELED_SOURCES for row in read_answers(directory, name)
    ]
    rows = [r for r in rows if r["statements"] and get_question_split(r["question"]) != "test"]
    rows += list(_iter_corrupted_rows(rows))
    rows = [row | {"split": get_question_split(row["question"])} for row in rows]
    rows += [
        r | {"split": "train"}
        for r in [*iter_edit_rows("train"), *_iter_short_answer_rows(directory)]
    ]
    return [
        row | {"id": number, "support_weight": _LABEL_WEIGHTS.get(row["dataset"], 1)}
        for number, row in enumerate(rows)
    ]
