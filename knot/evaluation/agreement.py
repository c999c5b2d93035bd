"""Figure 7: agreement of the labels with those of a judge that decides every comparison."""

from collections.abc import Sequence

import numpy as np

from knot.evaluation.metrics import compute_row_metrics
from knot.labeling.answer_change import derive_labels
from knot.labeling.answer_matching.matcher import AnswerMatcher, JudgeOnlyMatcher
from knot.records import Record, Subset
from knot.results import AgreementView
from knot.runtime.progress import iter_with_progress
from knot.runtime.storage import create_rng
from knot.teachers.base import Teacher


def sample_balanced_rows(records: Sequence[Record], count: int, seed: int) -> list[Record]:
    """Return `count` records of one unlabeled row each, alternating zero and nonzero labels."""
    groups: tuple[list[Record], list[Record]] = [], []
    cleared_fields = dict.fromkeys(["no_knowledge", "logged_response", "repeated_response"])
    for record in records:
        for row in record.subsets or []:
            if None not in (record.response, row.answer):
                subsets = [Subset(removed=row.removed, answer=row.answer)]
                groups[bool(row.sensitivity)].append(
                    record.replace(subsets=subsets, **cleared_fields)
                )
    indexed_rows = []
    for group in groups:
        create_rng(seed, "agreement").shuffle(group)
        indexed_rows += list(enumerate(group))
    return [row for _, row in sorted(indexed_rows, key=lambda pair: pair[0])[:count]]


def measure_agreement(rows: Sequence[Record], judge: Teacher, alpha: float | None) -> AgreementView:
    """Label `rows` by `judge` alone, and compare the rules and the hybrid matcher with that."""
    judge_only = JudgeOnlyMatcher(judge)
    matchers = (judge_only, AnswerMatcher(entailment=None), AnswerMatcher(judge, entailment=None))
    judge_labels, *other_labels = np.array(
        [
            [derive_labels(row, matcher, alpha, 0).sensitivities[0] for matcher in matchers]
            for row in iter_with_progress("judging", rows, len(rows))
        ]
    ).T
    methods = {}
    for name, labels in zip(("Rules only", "Hybrid"), other_labels, strict=True):
        metrics = compute_row_metrics(labels, judge_labels)
        methods[name] = {key: metrics[key] for key in ("mae", "spearman")}
        methods[name]["equal"] = float(np.isclose(labels, judge_labels).mean())
    return {
        "rows": len(rows),
        "judge": judge.identity,
        "comparisons": judge_only.asked,
        "undecided": judge_only.undecided,
        "methods": methods,
    }
