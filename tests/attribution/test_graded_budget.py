"""The call budget for graded values: the selection of removals and the posterior."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy.special import expit, logit

import pqeid
from knot.attribution import graded_design, graded_posterior, graded_regression
from knot.attribution.coverage_game import CoverageGame
from knot.attribution.graded_design import select_removals
from knot.attribution.graded_posterior import GradedPosterior
from knot.attribution.graded_process import GaussianProcess, compute_kernel
from knot.attribution.shapley import enumerate_subsets
from knot.errors import KnotError
from knot.likelihoods import Likelihoods

RESPONSE = "w " * 12
WORD_SPANS = [(2 * i, 2 * i + 1) for i in range(12)]
STATEMENTS = [(0, 7), (8, 15), (16, 23)]
ALL_SPANS = [*STATEMENTS, (0, len(RESPONSE))]

parametrize_teachers = pytest.mark.parametrize("has_tokens", [True, False])


def build_game(unit_count, source_units=(0, 1, 2)):
    """Return a game in which statement i depends on `source_units[i]`."""
    coverage = np.random.default_rng(0).random((12, unit_count)) * 0.4 / unit_count
    coverage[np.arange(12), np.repeat(source_units, 4) % unit_count] = 0.9
    return CoverageGame(WORD_SPANS, np.full(12, 2.0), coverage)


def sample_true_game(game, seed=0):
    rng = np.random.default_rng(seed)
    coverage = expit(logit(game.coverage) + rng.normal(size=game.coverage.shape[1]))
    return CoverageGame(WORD_SPANS, game.weights * np.repeat(rng.lognormal(0, 0.6, 3), 4), coverage)


def build_likelihoods(removed, log_probs, spans, response=RESPONSE):
    indices = [np.flatnonzero(row).tolist() for row in removed]
    return Likelihoods(
        response=response, spans=spans, removed=indices, log_probs=log_probs.tolist()
    )


def measure_game(true_game, removed, has_tokens):
    log_probs = -0.3 - true_game.predict_word_drops(removed)
    if has_tokens:
        return build_likelihoods(removed, log_probs, WORD_SPANS)
    return build_likelihoods(removed, log_probs.sum(1, keepdims=True), [(0, len(RESPONSE))])


def fit_posterior(prior, true_game, calls, has_tokens, spans=STATEMENTS):
    removed = select_removals(prior, spans, calls)
    return GradedPosterior(prior, spans, measure_game(true_game, removed, has_tokens))


@pytest.mark.parametrize(
    ("unit_count", "calls"),
    [
        (1, 0),
        (1, 1),
        (1, 2),
        (2, 3),
        (3, 100),
        (7, 127),
        (10, 16),
        (14, 4096),
        (300, 4),
    ],
)
def test_select_removals_returns_distinct_rows_within_budget(unit_count, calls):
    removed = select_removals(build_game(unit_count), STATEMENTS, calls)
    assert removed.dtype == bool
    assert removed.shape == (min(calls, 2**unit_count), unit_count)
    assert len(set(map(bytes, removed))) == len(removed)
    assert not removed[:1].any()
    assert removed.all(1).any() == (calls >= 2**unit_count)


@pytest.mark.parametrize("unit_count", [11, 20])
def test_select_removals_with_larger_budget_extends_smaller_budget(unit_count):
    game = build_game(unit_count)
    removed = select_removals(game, STATEMENTS, 1500)
    for calls in (16, 200):
        np.testing.assert_array_equal(select_removals(game, STATEMENTS, calls), removed[:calls])


@pytest.mark.parametrize("calls", [-1, 2.5, True, 4097])
def test_select_removals_rejects_invalid_budget(calls):
    with pytest.raises(KnotError, match="calls"):
        select_removals(build_game(20), STATEMENTS, calls)


def test_select_removals_includes_small_contexts_of_many_units():
    kept_counts = (~select_removals(build_game(60), STATEMENTS, 128)).sum(1)
    assert 2 <= (kept_counts < 6).sum() <= 16


def test_variance_criterion_matches_enumeration_of_subsets():
    subsets, relevance = enumerate_subsets(6), np.random.default_rng(0).random(6)
    covariance = 1 + np.exp((subsets[:, None] != subsets) @ -relevance)
    noise, indices = graded_design._compute_noise_variances(subsets), [0, 5, 44, 62]
    for index in indices:
        row = covariance[index]
        covariance = covariance - np.outer(row, row) / (row[index] + noise[index])
    expected = covariance.var(0) / (covariance.diagonal() + noise)
    expected[indices] = -np.inf
    gains = graded_design._VarianceCriterion(subsets, relevance).compute_gains(indices)
    np.testing.assert_allclose(gains / gains.max(), expected / expected.max())


def test_shared_kernel_with_one_source_for_each_output_keeps_relevance_small():
    removed = np.random.default_rng(0).random((80, 40)) < 0.5
    values, relevance = removed[:, :30].astype(float), np.full(40, 0.005)
    process = GaussianProcess(removed, values, 0 * values, relevance, np.full(30, 0.01), 0)
    assert process.relevance.sum() < 3


def test_relevance_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    removed, values = rng.permutation(enumerate_subsets(5))[:12], rng.normal(size=(12, 2))
    process = GaussianProcess(removed, values, 0 * values, np.full(5, 0.4), np.ones(2), 0)

    def build_covariance(log_steps):
        return compute_kernel(removed, removed, process.relevance * np.exp(log_steps)) + np.eye(12)

    def compute_log_likelihood(log_steps):
        covariance = build_covariance(log_steps)
        squares = (values * np.linalg.solve(covariance, values)).sum(0).mean()
        return -(squares + np.linalg.slogdet(covariance)[1]) / 2

    precision = np.linalg.inv(build_covariance(0))
    differences = [compute_log_likelihood(s) - compute_log_likelihood(-s) for s in 1e-5 * np.eye(5)]
    gradient = process._compute_gradient(precision, precision @ values)
    np.testing.assert_allclose(gradient, np.array(differences) / 2e-5, atol=1e-6)


@parametrize_teachers
def test_posterior_returns_measured_drops_at_measured_removals(has_tokens):
    prior = build_game(8)
    true_game, removed = sample_true_game(prior), select_removals(prior, STATEMENTS, 10)
    posterior = fit_posterior(prior, true_game, 10, has_tokens)
    drops, intervals = posterior.predict_drops(removed), posterior.predict_drop_intervals(removed)
    assert not drops[0].any() and not intervals[0].any()
    columns = slice(None) if has_tokens else slice(-1, None)
    expected = true_game.predict_drops(removed, ALL_SPANS)[:, columns]
    for actual in (drops, intervals[..., 0], intervals[..., 1]):
        np.testing.assert_allclose(actual[:, columns], expected, atol=1e-9)


@parametrize_teachers
@pytest.mark.parametrize("unit_count", [1, 6])
def test_posterior_with_all_subsets_is_exact(has_tokens, unit_count):
    prior = build_game(unit_count, (3, 4, 5))
    true_game = sample_true_game(build_game(unit_count))
    posterior = fit_posterior(prior, true_game, 2**unit_count, has_tokens)
    rows = slice(None) if has_tokens else slice(-1, None)
    expected, intervals = (
        true_game.compute_shapley(ALL_SPANS),
        posterior.compute_shapley_intervals(),
    )
    for actual in (posterior.shapley, intervals[..., 0], intervals[..., 1]):
        np.testing.assert_allclose(actual[rows], expected[rows], atol=1e-9)


def test_posterior_with_all_subsets_of_12_units_is_exact():
    true_game = sample_true_game(build_game(12))
    posterior = fit_posterior(build_game(12), true_game, 4096, has_tokens=False)
    np.testing.assert_allclose(posterior.shapley[-1], true_game.compute_shapley(ALL_SPANS)[-1])


@parametrize_teachers
@pytest.mark.parametrize("unit_count", [5, 20])
def test_posterior_with_only_full_context_equals_prior(has_tokens, unit_count):
    prior = build_game(unit_count)
    posterior = fit_posterior(prior, sample_true_game(prior), 1, has_tokens)
    np.testing.assert_allclose(posterior.shapley, prior.compute_shapley(ALL_SPANS), atol=1e-6)


@parametrize_teachers
def test_posterior_shapley_matches_table_of_predicted_drops(has_tokens, monkeypatch):
    prior = build_game(9)
    posterior = fit_posterior(prior, sample_true_game(prior), 12, has_tokens)
    expected = list(map(pqeid.shapley, posterior.predict_drops(enumerate_subsets(9)).T))
    np.testing.assert_allclose(posterior.shapley, expected, atol=1e-9)
    monkeypatch.setattr(graded_posterior, "EXACT_UNITS", 4)
    sampled = fit_posterior(prior, sample_true_game(prior), 12, has_tokens).shapley
    np.testing.assert_allclose(sampled, expected, atol=0.02 * np.max(expected))
    np.testing.assert_allclose(sampled.sum(1), np.sum(expected, axis=1))
    np.testing.assert_allclose(sampled[:-1].sum(0), sampled[-1], atol=1e-9)


@parametrize_teachers
def test_posterior_reduces_shapley_error_of_statements(has_tokens):
    prior, errors = build_game(8), np.zeros(2)
    for seed in range(6):
        true_game = sample_true_game(prior, seed)
        posterior = fit_posterior(prior, true_game, 16, has_tokens)
        estimates = np.stack([prior.compute_shapley(STATEMENTS), posterior.shapley[:-1]])
        errors += abs(estimates - true_game.compute_shapley(STATEMENTS)).sum((1, 2))
    assert errors[1] < 0.5 * errors[0]


@parametrize_teachers
def test_posterior_sums_overlapping_and_partial_spans_consistently(has_tokens):
    spans = [(0, 7), (8, 15), (0, 15), (0, 7), (1, 2), (16, 24)]
    prior = build_game(6)
    posterior = fit_posterior(prior, sample_true_game(prior), 8, has_tokens, spans)
    first, second, union, copy, space, rest, total = posterior.predict_drops(enumerate_subsets(6)).T
    np.testing.assert_allclose([first + second, copy, union + rest], [union, first, total])
    assert not space.any()
    partial = fit_posterior(prior, prior, 8, has_tokens, spans[:1])
    np.testing.assert_allclose(
        partial.shapley, prior.compute_shapley(ALL_SPANS)[[0, -1]], atol=1e-6
    )


def test_posterior_counts_tokens_outside_statements_only_for_response():
    game = CoverageGame([(2, 3)], np.ones(1), np.full((1, 1), 0.5))
    log_probs = np.array([[-1.0, -1.0], [-3.0, -6.0]])
    likelihoods = build_likelihoods(enumerate_subsets(1), log_probs, [(0, 1), (1, 3)], "- a")
    assert GradedPosterior(game, [(2, 3)], likelihoods).shapley.tolist() == [[5.0], [7.0]]


@pytest.mark.parametrize(
    ("unit_count", "calls", "has_tokens"), [(10, 12, False), (300, 24, True), (300, 40, False)]
)
def test_posterior_finds_unit_that_prior_missed(unit_count, calls, has_tokens):
    true_game = sample_true_game(build_game(unit_count, (0, 1, 7)))
    posterior = fit_posterior(build_game(unit_count), true_game, calls, has_tokens)
    drops = posterior.predict_drops(np.eye(unit_count, dtype=bool))
    assert set(np.argsort(-drops[:, -1])[:3]) == {0, 1, 7}


@parametrize_teachers
@pytest.mark.parametrize("word_count", [0, 12])
def test_posterior_with_zero_prior_finds_source_unit(has_tokens, word_count):
    prior = CoverageGame(WORD_SPANS[:word_count], np.zeros(word_count), np.zeros((word_count, 16)))
    shapley = fit_posterior(prior, build_game(16, (5, 5, 5)), 12, has_tokens).shapley
    assert shapley[-1, 5] > 0.7 * abs(shapley[-1]).sum()
    np.testing.assert_allclose(shapley[:-1].sum(0), shapley[-1], atol=1e-9)


@pytest.mark.parametrize("log_prob", [-40.0, 0.0, 3.0])
def test_posterior_with_constant_teacher_predicts_small_drops(log_prob):
    prior = build_game(8)
    removed = select_removals(prior, STATEMENTS, 16)
    likelihoods = build_likelihoods(removed, np.full((16, 1), log_prob), [(0, len(RESPONSE))])
    shapley = GradedPosterior(prior, STATEMENTS, likelihoods).shapley
    assert abs(shapley).max() < 0.01 * prior.compute_shapley(STATEMENTS).max()


@pytest.mark.parametrize("token_spans", [[(8, 24)], [(8, 15), (15, 23)]])
def test_posterior_gives_no_drop_to_unscored_words(token_spans):
    prior = build_game(6)
    removed = select_removals(prior, STATEMENTS, 8)
    log_probs = -1 - prior.predict_drops(removed, token_spans)
    posterior = GradedPosterior(
        prior, STATEMENTS, build_likelihoods(removed, log_probs, token_spans)
    )
    assert not posterior.shapley[0].any()
    np.testing.assert_allclose(
        posterior.shapley[1:3], prior.compute_shapley(STATEMENTS[1:]), atol=1e-6
    )


def test_posterior_ignores_duplicate_rows_and_position_of_full_context():
    prior = build_game(6)
    removed = select_removals(prior, STATEMENTS, 8)
    likelihoods = measure_game(sample_true_game(prior), removed[[3, 3, 7, 6, 5, 4, 2, 1, 0]], True)
    expected = fit_posterior(prior, sample_true_game(prior), 8, True).shapley
    np.testing.assert_allclose(GradedPosterior(prior, STATEMENTS, likelihoods).shapley, expected)


@parametrize_teachers
def test_intervals_cover_true_values_and_narrow_with_calls(has_tokens):
    prior, subsets, hits, widths = build_game(6), enumerate_subsets(6), [], []
    for seed in range(4):
        true_game = sample_true_game(prior, seed)
        posterior = fit_posterior(prior, true_game, 8, has_tokens)
        for expected, intervals in [
            (
                true_game.predict_drops(subsets, ALL_SPANS),
                posterior.predict_drop_intervals(subsets),
            ),
            (true_game.compute_shapley(ALL_SPANS), posterior.compute_shapley_intervals()),
        ]:
            hits.append(abs(expected - intervals.mean(-1)) <= np.diff(intervals)[..., 0] / 2 + 1e-9)
    assert np.mean([hit.mean() for hit in hits]) > 0.85
    for calls, level in [(8, 0.99), (8, 0.9), (40, 0.9)]:
        posterior = fit_posterior(prior, true_game, calls, has_tokens)
        widths.append(np.diff(posterior.compute_shapley_intervals(level)[-1]).mean())
    assert widths[0] > widths[1] > 2 * widths[2]
    with pytest.raises(KnotError, match="level must be between 0 and 1; got 90"):
        posterior.predict_drop_intervals(subsets, 90)


@parametrize_teachers
def test_intervals_are_unchanged_by_batch_size_and_pickling(has_tokens, monkeypatch):
    prior = build_game(5)
    posterior = fit_posterior(prior, sample_true_game(prior), 8, has_tokens)
    expected = posterior.compute_shapley_intervals()
    monkeypatch.setattr(graded_posterior, "_MAX_BATCH_ENTRIES", 5000)
    restored = pickle.loads(pickle.dumps(posterior))
    np.testing.assert_allclose(restored.compute_shapley_intervals(), expected, atol=1e-9)
    assert restored.predict_drop_intervals(np.zeros((0, 5), dtype=bool)).shape == (0, 4, 2)


def test_posterior_with_shared_kernel_stays_accurate(monkeypatch):
    monkeypatch.setattr(graded_regression, "_MAX_COVARIANCE_ENTRIES", 1)
    true_game = sample_true_game(build_game(8, (0, 1, 7)))
    posterior = fit_posterior(build_game(8), true_game, 64, has_tokens=True)
    expected = true_game.compute_shapley(ALL_SPANS)
    np.testing.assert_allclose(posterior.shapley, expected, atol=0.1 * expected.max())


def test_predict_drops_bounds_memory_for_many_removals(monkeypatch):
    monkeypatch.setattr(graded_posterior, "_MAX_BATCH_ENTRIES", 2**15)
    prior = build_game(12)
    posterior, subsets = fit_posterior(prior, prior, 256, False), enumerate_subsets(12)
    posterior.predict_drops(subsets[-1:])
    tracemalloc.start()
    posterior.predict_drops(subsets)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4096 * 256 * 8 / 4
