import numpy as np
import pytest
from pytest import approx
from scipy.stats import pearsonr, spearmanr
from scripted import Scripted

from knot.attribution.protocol import Attribution
from knot.evaluation.baselines import StringRule, fit_baselines
from knot.evaluation.compare import compare_attributors
from knot.evaluation.metrics import compute_ndcg, compute_rank_agreement, compute_row_metrics
from knot.evaluation.oracle import compare_with_oracle, plan_all_removals, sample_units
from knot.labeling.answer_change import derive_labels
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.labeling.collection import collect_answers, create_sampling_planner
from knot.records import Record, build_removal_mask


def label_records(records, planner):
    teacher = Scripted(lambda message: "Voss" if "Voss" in message else "Hale")
    return [
        derive_labels(r, AnswerMatcher(entailment=None), None, 0)
        for r in collect_answers(records, teacher, planner)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_row_metrics_match_scipy(seed):
    predicted, labels = np.random.default_rng(seed).integers(0, 4, (2, 9)) / 3
    result = compute_row_metrics(predicted, labels)
    assert result["rmse"] == approx(np.linalg.norm(predicted - labels) / 3)
    assert result["mae"] == approx(np.linalg.norm(predicted - labels, 1) / 9)
    assert result["pearson"] == approx(pearsonr(predicted, labels).statistic)
    assert result["spearman"] == approx(spearmanr(predicted, labels).statistic)


def test_ndcg_averages_gains_of_scores_that_tie_up_to_rounding():
    scores, gains = np.array([0.1 + 0.2, 0.3, 0]), np.array([1.0, 0, 0])
    assert compute_ndcg(scores, gains, 1) == approx(0.5)
    assert compute_ndcg(scores, gains, 20) == approx(0.5 + 0.5 / np.log2(3))


def test_rank_metrics_are_zero_for_constant_scores_and_none_for_constant_targets():
    flat, rising = np.ones(3), np.arange(3.0)
    assert (compute_rank_agreement(flat, rising), compute_rank_agreement(rising, flat)) == (0, None)
    assert compute_ndcg(rising, flat, 1) is None


def test_string_rule_predicts_change_when_all_matching_units_are_removed():
    record = Record(question="Q?", units=["By Voss.", "Rain.", "voss did"], response="Voss")
    removed = build_removal_mask([[0], [0, 2], [0, 1, 2], []], 3)
    by_letter = record.replace(choices=["Hale", "Voss"], response="B")
    text, letter, absent = StringRule().attribute_records(
        [record, by_letter, record.replace(response="X")]
    )
    assert text.game(removed).tolist() == letter.game(removed).tolist() == [0, 1, 1, 0]
    assert text.scores.tolist() == [0.5, 0, 0.5]
    assert not absent.game(removed).any()


def test_builtin_baselines_learn_and_all_views_are_reported():
    records = [
        Record(
            dataset="ab"[i % 2],
            question=f"Who built bridge {i}?",
            units=np.roll(
                [f"Voss built bridge {i}.", "Rain.", "Fog.", "Sun.", "Hail."], i
            ).tolist(),
            answer="Voss" if i % 10 else "Quill",
        )
        for i in range(60)
    ]
    records = label_records(records, create_sampling_planner(12, 0))
    view = compare_attributors(records[50:], fit_baselines(records[:40], records[40:50], 0))
    errors = {name: metrics["mse"] for name, metrics in view["methods"].items()}
    assert errors.pop("Size") > 0.1
    assert len(errors) == 5 and max(errors.values()) < 0.03
    counts = view["rows"], view["retained"]["questions"], view["benchmarks"]["a"]["rows"]
    assert counts == (120, 9, 60)


def test_oracle_metrics_on_known_game():
    record = Record(question="Who?", units=["By Voss.", "Rain.", "Voss did."])
    [exact] = label_records([record], plan_all_removals)
    assert exact.sensitivities.tolist() == [0, 0, 0, 0, 1, 0, 1]

    class Saturating:
        def attribute_records(self, records):
            return [Attribution([0, 1, 0], lambda removed: 1.0 * removed[:, [0, 2]].any(1))]

    result = compare_with_oracle([exact], {"right": StringRule(), "wrong": Saturating()}, 3)
    assert result["nonzero_pairs"] == 1
    right, wrong = result["methods"].values()
    names = ("mse", "shapley_spearman", "sign_precision", "sign_recall")
    assert [right[name] for name in names] == approx([0, 1, 1, 1])
    assert [wrong[name] for name in names] == approx([4 / 7, -1, 0, 0])


def test_sample_units_is_uniform_and_keeps_order():
    record = Record(question="Who is 0?", units=list("012345"))
    kept = [sample_units(record, 3, seed).texts for seed in range(600)]
    assert all(texts == sorted(set(texts)) and len(texts) == 3 for texts in kept)
    assert all(250 < sum(unit in texts for texts in kept) < 350 for unit in "012345")
