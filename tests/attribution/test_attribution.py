"""Scores, explanations and the call budget, on games with known values."""

import pickle

import numpy as np
import pytest
from pytest import approx

import pqeid
from knot.attribution.adaptive_sampling import refine_attribution
from knot.attribution.explanation import explain_attribution
from knot.attribution.posterior import DependencyPosterior
from knot.attribution.protocol import Attribution, TabularGame
from knot.attribution.shapley import average_duplicate_scores, compute_shapley, enumerate_subsets
from knot.teachers.base import RecordRejectedError


def create_game(*critical_sets):
    """Return the game in which the answer changes once any critical set is removed."""
    return lambda removed: np.any(
        [removed[:, critical_set].all(1) for critical_set in critical_sets], 0
    ).astype(float)


def create_posterior(unit_count, critical_set):
    coverage = np.zeros((unit_count, 1))
    coverage[critical_set] = 0.95
    return DependencyPosterior(
        coverage, np.array([0.95]), coverage[:, 0] / len(critical_set) + 0.003
    )


class RecordingGame:
    def __init__(self, game):
        self.game, self.requests = game, []

    def __call__(self, removed):
        self.requests += map(bytes, removed)
        return self.game(removed)


@pytest.mark.parametrize("unit_count", [5, 40])
def test_shapley_splits_credit_between_two_copies(unit_count):
    expected = np.zeros(unit_count)
    expected[[1, 3]] = 0.5
    assert compute_shapley(create_game([1, 3]), unit_count) == approx(expected)


def test_sampled_shapley_approximates_exact_values():
    game = create_game([0, 1, 2], [2, 5], [7])
    sampled = compute_shapley(game, 9, exact_units=0)
    assert sampled == approx(pqeid.shapley(game(enumerate_subsets(9))), abs=0.05)
    assert sampled.sum() == approx(1)


def test_identical_units_get_mean_score():
    scores = average_duplicate_scores(np.array([1.0, 5.0, 3.0]), ["a", "b", "a"])
    assert scores.tolist() == [2, 5, 2]


@pytest.mark.parametrize("unit_count", [6, 60])
def test_explanation_finds_needed_unit_and_redundant_pair(unit_count):
    game = create_game([4], [0, 2])
    explanation = explain_attribution(Attribution(compute_shapley(game, unit_count), game))
    assert (explanation.needed, explanation.groups, explanation.risk) == ([4], [[0, 2]], 0)
    assert explanation.sufficient in ([0, 4], [2, 4])


def test_explanation_finds_group_larger_than_exhaustive_search():
    game = create_game(list(range(14)))
    explanation = explain_attribution(Attribution((np.arange(30) < 14) / 14, game))
    assert (explanation.groups, len(explanation.sufficient)) == ([list(range(14))], 1)


def test_explanation_is_empty_for_constant_game():
    attribution = Attribution(np.zeros(3), lambda removed: np.zeros(len(removed)))
    assert explain_attribution(attribution) == ([], [], [], 0)


@pytest.mark.parametrize("seed", range(3))
def test_refinement_is_exact_when_budget_covers_all_subsets(seed):
    table = np.append(0, np.random.default_rng(seed).integers(0, 2, 31)).astype(float)
    teacher_game = RecordingGame(lambda removed: table[removed @ (1 << np.arange(5))])
    result = refine_attribution(create_posterior(5, [0]), teacher_game, 99)
    assert result.scores == approx(pqeid.shapley(table))
    assert result.game(enumerate_subsets(5)).tolist() == table.tolist()
    assert len(teacher_game.requests) == 31


@pytest.mark.parametrize(("unit_count", "removals"), [(2, 2), (4, 14), (12, 40), (300, 15)])
def test_refinement_sends_distinct_removals_within_budget(unit_count, removals):
    teacher_game = RecordingGame(create_game([1]))
    result = refine_attribution(create_posterior(unit_count, [0]), teacher_game, removals)
    assert len(set(teacher_game.requests)) == len(teacher_game.requests) == removals
    requests = np.array([np.frombuffer(row, bool) for row in teacher_game.requests])
    assert result.game(requests).tolist() == requests[:, 1].tolist()


def test_larger_budget_starts_with_removals_of_smaller_budget():
    small, large = RecordingGame(create_game([3, 4])), RecordingGame(create_game([3, 4]))
    refine_attribution(create_posterior(9, [0]), small, 13)
    refine_attribution(create_posterior(9, [0]), large, 30)
    assert large.requests[:13] == small.requests


@pytest.mark.parametrize(("critical_set", "removals"), [([17], 15), ([0, 9], 15), ([5, 21], 40)])
def test_refinement_corrects_wrong_prior(critical_set, removals):
    result = refine_attribution(create_posterior(30, [0]), create_game(critical_set), removals)
    assert sorted(np.argsort(-result.scores)[: len(critical_set)]) == critical_set
    assert result.scores[critical_set].sum() > 0.7


def test_refinement_detects_constant_answer_in_five_calls():
    result = refine_attribution(create_posterior(9, [0]), lambda removed: np.zeros(len(removed)), 5)
    assert explain_attribution(result) == ([], [], [], 0)
    assert np.abs(result.scores).max() < 0.05


def test_refinement_gives_finite_scores_for_random_teacher():
    rng = np.random.default_rng(0)
    result = refine_attribution(
        create_posterior(14, [0]), lambda rows: rng.integers(0, 2, len(rows)) * 1.0, 60
    )
    assert np.isfinite(result.scores).all()


@pytest.mark.parametrize("removals", [12, 31])
def test_refinement_ignores_unanswered_removals_and_never_repeats_them(removals):
    game = RecordingGame(lambda rows: np.where(rows.sum(1) == rows[:, 0], np.nan, rows[:, 2]))
    result = refine_attribution(create_posterior(5, [0]), game, removals)
    assert len(set(game.requests)) == len(game.requests) == removals
    assert result.scores == approx([0, 0, 1, 0, 0], abs=0.1)


@pytest.mark.parametrize("removals", [5, 15])
def test_refinement_rejects_record_when_no_removal_is_answered(removals):
    with pytest.raises(RecordRejectedError, match=f"no answer to any of its {removals} removals"):
        refine_attribution(create_posterior(4, [0]), lambda r: np.full(len(r), np.nan), removals)


def test_tabulated_attribution_is_picklable_and_keeps_values():
    removed = enumerate_subsets(2)
    attribution = Attribution([1, 0], create_game([0])).tabulate_game(removed)
    restored = pickle.loads(pickle.dumps(attribution))
    assert restored.predict_sensitivity(removed[::-1]).tolist() == [1, 0, 1, 0]


def test_tabular_game_uses_fallback_only_for_other_removals():
    removed = enumerate_subsets(2)
    game = TabularGame(removed[:2], np.array([0, 0.5]), create_game([1]))
    assert (game(removed[1:2]).tolist(), game(removed[2:]).tolist()) == ([0.5], [1, 1])
