"""Statistics of the candidate units and the labels: Tables 2 and 5-8, and Figures 6 and 8."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from knot.evaluation.compare import get_size_band
from knot.evaluation.drop_table import DropTable
from knot.evaluation.metrics import compute_mean
from knot.records import SPLITS, Record, Subset, Unit
from knot.results import GroupStatistics, Metrics
from knot.text.options import parse_option
from knot.text.tokenization import contains_phrase, extract_keywords, split_words

Row = tuple[Record, Subset]

_ORIGINS = ("context", "retrieval", "subquestion", "reasoning", "given")


def _summarize_groups[Item](
    items: Iterable[Item],
    key: Callable[[Item], str | None],
    summarize: Callable[[list[Item]], Metrics],
) -> GroupStatistics:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return {name: summarize(group) for name, group in groups.items() if name}


def _get_benchmark(record: Record) -> str:
    return record.dataset or "records"


def _list_rows(records: Iterable[Record]) -> list[Row]:
    return [(record, subset) for record in records for subset in record.subsets or []]


def _contains_answer(record: Record, units: Sequence[Unit]) -> bool | None:
    """Return whether any of `units` contains a reference answer or the correct option."""
    choices = record.choices or []
    options = {a: parse_option(a, choices, reference=True) for a in record.references}
    answers = [answer if i is None else choices[i] for answer, i in options.items()]
    return (
        any(contains_phrase(unit.text, a) for unit in units for a in answers) if answers else None
    )


def _summarize_candidates(records: Sequence[Record]) -> Metrics:
    counts = [len(record.texts) for record in records]
    origins = [unit.origin or "given" for record in records for unit in record.passages]
    return {
        "questions": len(records),
        "units": compute_mean(counts),
        "fewest": min(counts),
        "most": max(counts),
        "words": compute_mean(
            len(split_words(text)) for record in records for text in record.texts
        ),
        **{origin: origins.count(origin) / len(records) or None for origin in _ORIGINS},
        "answer_coverage": compute_mean(
            _contains_answer(record, record.passages) for record in records
        ),
    }


def _select_retrieved(record: Record) -> list[Unit]:
    return [unit for unit in record.passages if unit.origin == "retrieval"]


def _summarize_retrieval(records: Sequence[Record]) -> Metrics:
    def compute_overlap(record: Record) -> float:
        keywords = set(extract_keywords(record.question))
        shared = (
            len(keywords.intersection(extract_keywords(unit.text)))
            for unit in _select_retrieved(record)
        )
        return max(shared, default=0) / max(1, len(keywords))

    def has_title_hit(record: Record) -> bool:
        keywords = set(extract_keywords(" ".join([record.question, *(record.choices or [])])))
        return any(
            keywords.intersection(extract_keywords(unit.source or ""))
            for unit in _select_retrieved(record)
        )

    return {
        "questions": len(records),
        "question_overlap": compute_mean(map(compute_overlap, records)),
        "title_hit": compute_mean(map(has_title_hit, records)),
        "answer_hit": compute_mean(
            _contains_answer(record, _select_retrieved(record)) for record in records
        ),
    }


def _summarize_retention(rows: Sequence[Row]) -> Metrics:
    retained = [subset.sensitivity for _, subset in rows if subset.retained]
    return {
        "rows": len(rows),
        "retained": len(retained),
        "retained_share": len(retained) / len(rows),
        "sensitivity": compute_mean(subset.sensitivity for _, subset in rows),
        "retained_sensitivity": compute_mean(retained),
    }


def _summarize_supervision(rows: Sequence[Row]) -> Metrics:
    """Correctness is defined only for questions with a reference answer."""
    graded = [(r, s) for r, s in rows if None not in (r.correct, s.correct)]
    return {
        "questions": len({id(record) for record, _ in rows}),
        "rows": len(rows),
        "units": compute_mean(len(record.texts) for record, _ in rows),
        "full_correct": compute_mean(record.correct for record, _ in graded),
        "perturbed_correct": compute_mean(subset.correct for _, subset in graded),
        "no_knowledge_correct": compute_mean(record.no_knowledge_correct for record, _ in graded),
        "chance": compute_mean(1 / len(record.choices) for record, _ in graded if record.choices),
        "correctness_drop": compute_mean(bool(r.correct and not s.correct) for r, s in graded),
        "answer_change": compute_mean(subset.changed for _, subset in rows),
        "sensitivity": compute_mean(subset.sensitivity for _, subset in rows),
    }


def _summarize_likelihoods(tables: Sequence[DropTable]) -> Metrics:
    return {
        "responses": len(tables),
        "full_tables": sum(table.is_full for table in tables),
        "removals": compute_mean(len(table.removed) for table in tables),
        "statements": compute_mean(len(table.record.statements) for table in tables),
        "total_drop": compute_mean(t.drops[-1, 0] for t in tables if t.removed[-1].all()),
    }


def compute_label_statistics(labels: Sequence[Record]) -> dict[str, GroupStatistics]:
    """Return `audits` of `metrics.json`: each table for which `labels` has the fields."""
    ordered = sorted(labels, key=lambda record: SPLITS.index(record.split or "test"))
    records = [record for record in ordered if record.has_labels]
    tables = [DropTable.from_labels(r, r.likelihoods) for r in records if r.likelihoods]
    test = [record for record in records if record.split == "test"] or records
    rows = _list_rows(records)
    train = [row for row in rows if row[0].split == "train"] or rows
    retained = sorted(
        (row for row in rows if row[1].retained), key=lambda row: _get_benchmark(row[0])
    )
    by_size = sorted(rows, key=lambda row: len(row[1].removed))
    retrieval_records = records if any(map(_select_retrieved, records)) else []
    audits = {
        "candidates_by_split": _summarize_groups(
            records, lambda record: record.split, _summarize_candidates
        ),
        "likelihoods": _summarize_groups(
            tables, lambda table: table.record.split, _summarize_likelihoods
        ),
        "retrieval": _summarize_groups(retrieval_records, _get_benchmark, _summarize_retrieval),
        "candidates_by_benchmark": _summarize_groups(test, _get_benchmark, _summarize_candidates),
        "strategies": _summarize_groups(train, lambda row: row[1].strategy, _summarize_retention),
        "sizes": _summarize_groups(
            by_size, lambda row: get_size_band(row[1]), _summarize_retention
        ),
        "supervision": _summarize_groups(
            retained,
            lambda row: f"{_get_benchmark(row[0])}, {row[0].split}",
            _summarize_supervision,
        ),
        "teacher_on_retained": _summarize_groups(
            retained, lambda row: _get_benchmark(row[0]), _summarize_supervision
        ),
        "teacher": _summarize_groups(
            rows, lambda row: _get_benchmark(row[0]), _summarize_supervision
        ),
    }
    return {name: audit for name, audit in audits.items() if audit}
