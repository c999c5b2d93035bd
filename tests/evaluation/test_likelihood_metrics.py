"""The metrics and baselines for likelihood labels, on tables with known answers."""

from functools import partial
from itertools import permutations

import numpy as np
import pytest
from pytest import approx
from scipy.stats import spearmanr
from sklearn.linear_model import Lasso
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pqeid
from knot.attribution.shapley import enumerate_subsets
from knot.evaluation import drop_baselines
from knot.evaluation.drop_comparison import compare_drop_methods
from knot.evaluation.drop_table import DropEstimate, DropTable
from knot.likelihoods import Likelihoods
from knot.records import Record

RESPONSE = "Voss built it [1]. Hale painted it."
STATEMENT_SPANS = [(0, 18), (18, 35)]
WEIGHTS = np.array([1.0, 8.0, 2.0, 4.0])


def create_table(game, units="abcd", removed=None, spans=None, question="Who?", **fields):
    """`game` maps a removal mask to drops [rows] or [rows, spans]. Rows are stored in reverse."""
    removed = enumerate_subsets(len(units)) if removed is None else np.array(removed, dtype=bool)
    likelihoods = Likelihoods(
        response=RESPONSE,
        spans=spans or [(0, len(RESPONSE))],
        removed=[np.flatnonzero(row).tolist() for row in removed[::-1]],
        log_probs=(-1 - game(removed[::-1]).reshape(len(removed), -1)).tolist(),
    )
    record = Record(question=question, units=list(units), response="Voss", **fields)
    return DropTable.from_labels(record, likelihoods)


def compute_additive_drops(removed):
    return removed @ WEIGHTS


def create_additive_method(*scores):
    scores = np.array(scores, dtype=float)
    return partial(map, lambda table: DropEstimate(scores, table.removed @ scores.T))


def compare_method(tables, method, with_intervals=False):
    return compare_drop_methods(tables, {"method": method}, with_intervals=with_intervals)


def get_metrics(tables, method, view="responses"):
    return compare_method(tables, method)[view]["methods"]["method"]


def test_exact_scores_get_perfect_metrics():
    metrics = get_metrics([create_table(compute_additive_drops)], create_additive_method(WEIGHTS))
    ones = dict.fromkeys(["lds", "drop@1", "drop@3", "top-1", "shapley_spearman"], 1)
    assert metrics == approx(ones | {"drop@5": None, "calls": 0})


def test_wrong_scores_match_the_definitions():
    table, scores = create_table(compute_additive_drops), np.array([9, 3, 2, 1])
    metrics = get_metrics([table], create_additive_method(scores))
    nonempty = enumerate_subsets(4)[:-1]
    assert metrics["lds"] == approx(spearmanr(nonempty @ scores, nonempty @ WEIGHTS).statistic)
    assert metrics["shapley_spearman"] == approx(spearmanr(scores, WEIGHTS).statistic)
    assert [metrics[key] for key in ("top-1", "drop@1", "drop@3")] == approx([0, 1 / 8, 11 / 14])


def test_lds_ignores_the_row_that_keeps_no_unit():
    table = create_table(lambda removed: np.where(removed.all(1), -0.5, removed @ WEIGHTS))
    assert get_metrics([table], create_additive_method(WEIGHTS))["lds"] == approx(1)


def test_top_drop_is_a_ratio_of_means():
    tables = [
        create_table(compute_additive_drops),
        create_table(lambda removed: 100.0 * removed[:, 0], question="Why?"),
    ]
    assert get_metrics(tables, create_additive_method(WEIGHTS))["drop@1"] == approx(8 / 108)


def test_tied_scores_are_averaged_over_their_orders():
    tables, scores = [create_table(compute_additive_drops)], np.array([1, 1, 0, 0])
    tied = get_metrics(tables, create_additive_method(scores))
    untied = [
        get_metrics(tables, create_additive_method(10 * scores + order))
        for order in permutations(range(4))
    ]
    for key in ("top-1", "drop@1", "drop@3"):
        assert tied[key] == approx(np.mean([metrics[key] for metrics in untied]))


def test_constant_prediction_scores_zero_and_constant_labels_are_undefined():
    constant = get_metrics([create_table(compute_additive_drops)], create_additive_method([0] * 4))
    assert (constant["lds"], constant["shapley_spearman"], constant["top-1"]) == (0, 0, 0.25)
    table = create_table(lambda removed: np.zeros(len(removed)))
    assert set(get_metrics([table], create_additive_method(WEIGHTS)).values()) == {None, 0}


@pytest.mark.parametrize(("row_count", "expected_drop"), [(4, None), (5, 1)])
def test_sampled_rows_give_only_the_metrics_that_they_support(row_count, expected_drop):
    removed = np.vstack([np.zeros(4), np.eye(4)])[:row_count]
    tables = [create_table(compute_additive_drops, removed=rows) for rows in (removed, None)]
    comparison = compare_method(tables, create_additive_method(WEIGHTS))
    metrics = comparison["responses"]["methods"]["method"]
    assert metrics == approx(dict.fromkeys(metrics) | {"lds": 1, "drop@1": expected_drop})
    assert comparison["pairs"] is comparison["statements"] is None


def test_statements_are_scored_against_their_own_tokens():
    table = create_table(lambda removed: removed[:, :2] * [3.0, 1.0], spans=STATEMENT_SPANS)
    assert table.record.response == RESPONSE and table.texts[1] == "Voss built it."
    method = create_additive_method([3, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0])
    comparison = compare_method([table], method)
    assert comparison["statements"]["statements"] == 2
    assert comparison["statements"]["methods"]["method"]["top-1"] == 0.5
    assert comparison["responses"]["methods"]["method"]["lds"] == approx(1)


def test_responses_to_one_question_are_resampled_together_and_grouped_by_subset():
    tables = [
        create_table(game, question=question, subset=subset, dataset="ignored")
        for question in ("Who?", "Why?")
        for subset, game in (("hit", compute_additive_drops), ("miss", lambda r: 1.0 * r[:, 0]))
    ]
    comparison = compare_method(tables, create_additive_method(WEIGHTS), with_intervals=True)
    view = comparison["responses"]
    assert (view["questions"], view["responses"]) == (2, 4)
    assert view["intervals"]["method"]["top-1"] == [0.5, 0.5]
    groups = comparison["groups"].items()
    top_1 = {name: views["responses"]["methods"]["method"]["top-1"] for name, views in groups}
    assert top_1 == {"hit": 1, "miss": 0}


def test_pair_signs_count_redundant_and_synergistic_pairs():
    def compute_drops(removed):  # Units 0 and 1 are copies. Units 2 and 3 help only together.
        return 6.0 * removed[:, :2].all(1) + 4.0 * removed[:, 2:].any(1)

    def estimate_pairs(
        table,
    ):  # One correct pair, one false pair, and one that is below the margin.
        pairs = [table.removed[:, pair].all(1) for pair in ([0, 1], [0, 2], [2, 3])]
        drops = np.array([5, 3, -0.5]) @ pairs
        return DropEstimate(np.ones((1, 4)), drops[:, None], has_interactions=True)

    methods = {"pairs": partial(map, estimate_pairs), "additive": create_additive_method(WEIGHTS)}
    view = compare_drop_methods([create_table(compute_drops)], methods, with_intervals=False)[
        "pairs"
    ]
    expected = {
        "pearson": np.corrcoef([6, 0, 0, 0, 0, -4], [5, 3, 0, 0, 0, -0.5])[0, 1],
        "sign_precision": 0.5,
        "sign_recall": 0.5,
        "positive_recall": 1,
        "negative_recall": 0,
    }
    assert view["methods"] == {"pairs": approx(expected)} and view["pairs"] == 6


def test_word_baselines_count_distinct_words_without_citation_markers():
    units = ["Voss built it, built it.", "Voss: 1.", "Hale.", "Fog."]
    table = create_table(lambda removed: removed[:, :2] * 1.0, units, spans=STATEMENT_SPANS)
    overlap = drop_baselines.estimate_word_overlap(table)
    assert overlap.scores.tolist() == [[3, 1, 1, 0], [3, 1, 0, 0], [1, 0, 1, 0]]
    coverage = drop_baselines.estimate_word_coverage(table)
    assert coverage.drops[:4, 1].tolist() == [0, 1, 0, 2]
    assert coverage.scores[0] == approx(pqeid.shapley(coverage.drops[:, 0]))


@pytest.mark.parametrize("unit_count", [1, 2, 3, 5])
def test_kernel_shap_is_exact_with_all_calls(unit_count):
    rng = np.random.default_rng(0)
    table = create_table(lambda removed: rng.random(len(removed)), "abcde"[:unit_count])
    estimate = drop_baselines.estimate_kernel_shap(table, 32)
    assert estimate.scores[0] == approx(pqeid.shapley(table.drops[:, 0]))
    assert estimate.call_count == 2**unit_count


@pytest.mark.parametrize("name", ["Leave-one-out", "KernelSHAP, 16 calls", "ContextCite, 16 calls"])
def test_call_baselines_recover_an_additive_game_within_their_budget(name, monkeypatch):
    weights, requested = np.array([30.0, 80, 20, 40, 10, 60]), set()
    table, get_drops = create_table(lambda r: 50 + r @ weights, "abcdef"), DropTable.get_drops

    def record_request(self, removed):
        requested.update(map(bytes, removed))
        return get_drops(self, removed)

    monkeypatch.setattr(DropTable, "get_drops", record_request)
    [estimate] = drop_baselines.create_call_baselines([16])[name]([table])
    assert estimate.scores[0] == approx(weights, abs=1)
    assert len(requested) <= estimate.call_count <= 16


def test_context_cite_matches_a_standardized_lasso_on_logits_per_token():
    table = create_table(lambda removed: (removed @ WEIGHTS) ** 2 / 50)
    kept = drop_baselines._create_generator(table, "context_cite").random((16, 4)) < 0.5
    probabilities = np.exp(-1 - (~kept @ WEIGHTS) ** 2 / 50)
    token_count = table.token_counts[0]
    pipeline = make_pipeline(StandardScaler(), Lasso(alpha=0.01))
    pipeline.fit(kept, np.log(probabilities / (1 - probabilities)) / token_count)
    estimate = drop_baselines.estimate_context_cite(table, 16)
    assert estimate.scores[0] == approx(pipeline[1].coef_ / pipeline[0].scale_ * token_count)
    log_probs = -np.logaddexp(0, -token_count * pipeline.predict(~table.removed))
    assert estimate.drops[:, 0] == approx(log_probs[0] - log_probs)
