"""The baselines for likelihood labels. Those that make calls read them from a full table."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from scipy.special import log_expit
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.linear_model import Lasso

from knot.attribution.protocol import Attribution
from knot.evaluation.drop_table import DropEstimate, DropMethod, DropTable
from knot.records import Floats, Mask, Record
from knot.runtime.storage import create_rng
from knot.text.tokenization import extract_keywords, tokenize_words
from pqeid.indices import compute_shapley_weights

# The default of the `context-cite` package, for standardized masks and a target per token.
_LASSO_ALPHA = 0.01
# The logit of a probability of exactly 1 is infinite.
_MAX_LOG_PROB = -1e-7


def _create_additive_estimate(table: DropTable, scores: Floats, calls: int = 0) -> DropEstimate:
    return DropEstimate(scores, table.removed @ scores.T, calls)


def _create_generator(table: DropTable, method_name: str) -> np.random.Generator:
    record = table.record
    return np.random.default_rng(
        create_rng(method_name, record.question, record.response).getrandbits(64)
    )


def _match_words(table: DropTable, tokenize: Callable[[str], Sequence[str]]) -> Iterator[Mask]:
    """Yield [words, units] for each target: whether a unit has each of its distinct words."""
    unit_words = [set(tokenize(text)) for text in table.record.texts]
    for text in table.texts:
        words = dict.fromkeys(tokenize(text))
        matches = [[word in unit for unit in unit_words] for word in words]
        yield np.array(matches, dtype=bool).reshape(-1, table.unit_count)


def estimate_word_overlap(table: DropTable) -> DropEstimate:
    """Score each unit by the number of distinct words that it shares with the target."""
    scores = np.array(
        [matches.sum(0) for matches in _match_words(table, tokenize_words)], dtype=float
    )
    return _create_additive_estimate(table, scores)


def estimate_word_coverage(table: DropTable) -> DropEstimate:
    """Predict one nat for each keyword of the target that only removed units have."""
    scores, drops, kept = [], [], (~table.removed).astype(float)
    for all_matches in _match_words(table, extract_keywords):
        matches = all_matches[all_matches.any(1)]
        scores.append((matches / matches.sum(1, keepdims=True)).sum(0))  # The Shapley values.
        drops.append((kept @ matches.T == 0).sum(1))
    return DropEstimate(np.array(scores), np.array(drops, dtype=float).T, has_interactions=True)


def estimate_leave_one_out(table: DropTable) -> DropEstimate:
    """Score each unit by the drop of its removal alone."""
    scores = table.get_drops(np.eye(table.unit_count, dtype=bool)).T
    return _create_additive_estimate(table, scores, 1 + table.unit_count)


def estimate_context_cite(table: DropTable, calls: int) -> DropEstimate:
    """Fit ContextCite's Lasso to the logit of each target's probability, on `calls` random masks.

    Each mask keeps a unit with probability 1/2. The model is additive in the logit, so its drops
    saturate as the probability approaches 1.
    """
    generator = _create_generator(table, "context_cite")
    kept = generator.random((calls, table.unit_count)) < 0.5
    log_probs = np.minimum(table.log_probs[0] - table.get_drops(~kept), _MAX_LOG_PROB)
    logits = log_probs - np.log(-np.expm1(log_probs))
    mean, scale = kept.mean(0), np.where(kept.std(0) > 0, kept.std(0), 1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        lasso = Lasso(_LASSO_ALPHA).fit((kept - mean) / scale, logits / table.token_counts)
    weights = np.atleast_2d(lasso.coef_) / scale * table.token_counts[:, None]
    predicted = log_expit(logits.mean(0) + (~table.removed - mean) @ weights.T)
    return DropEstimate(weights, predicted[0] - predicted, calls, has_interactions=True)


def _sample_kernel_rows(table: DropTable, count: int) -> tuple[Mask, Floats]:
    """Return up to `count` distinct proper removals and their regression weights.

    This is priority sampling by the Shapley kernel, so the weights are unbiased. Removals are drawn
    with their complements, which lowers the variance, if the pairs suffice to determine the fit.
    """
    unit_count, removed = table.unit_count, table.removed[1:-1]
    if is_paired := count // 2 >= unit_count:
        removed, count = removed[: len(removed) // 2], count // 2
    sizes = removed.sum(1)
    kernel = compute_shapley_weights(unit_count)[0][sizes] / (unit_count - sizes)
    priorities = kernel / (1 - _create_generator(table, "kernel_shap").random(len(kernel)))
    rows, other_rows = np.split(np.argsort(-priorities), [count])
    removed, weights = removed[rows], kernel[rows].clip(priorities[other_rows].max(initial=0))
    return (
        (np.vstack([removed, ~removed]), np.tile(weights, 2)) if is_paired else (removed, weights)
    )


def estimate_kernel_shap(table: DropTable, calls: int) -> DropEstimate:
    """Estimate Shapley values by weighted least squares, constrained to sum to the total drop.

    The full and the empty context take two of the `calls`. With 2^units calls the values are exact.
    """
    equal_shares = table.drops[-1] / table.unit_count
    removed, weights = _sample_kernel_rows(table, calls - 2)
    residuals = table.get_drops(removed) - removed.sum(1, keepdims=True) * equal_shares
    # Centered rows make the minimum-norm solution sum to zero, which enforces the constraint.
    design, scale = removed - removed.mean(1, keepdims=True), np.sqrt(weights)[:, None]
    corrections = np.linalg.lstsq(scale * design, scale * residuals, rcond=1e-10)[0]
    return _create_additive_estimate(table, (equal_shares + corrections).T, 2 + len(removed))


def estimate_with_attributor(
    attribute_records: Callable[[Sequence[Record]], Sequence[Attribution]],
    tables: Sequence[DropTable],
) -> Iterator[DropEstimate]:
    """Run a custom baseline with each target as the response. Without a game it is additive."""
    records = [
        record
        for table in tables
        for record in (table.record, *(table.record.replace(response=t) for t in table.texts[1:]))
    ]
    all_results = iter(attribute_records(records))
    for table in tables:
        results = [next(all_results) for _ in table.texts]
        drops = [r.game(table.removed) if r.game else table.removed @ r.scores for r in results]
        yield DropEstimate(np.array([result.scores for result in results]), np.array(drops).T)


def create_word_baselines() -> dict[str, DropMethod]:
    """Return the baselines that make no calls, by name."""
    return {
        "Word overlap": partial(map, estimate_word_overlap),
        "Word coverage": partial(map, estimate_word_coverage),
    }


def create_call_baselines(budgets: Sequence[int]) -> dict[str, DropMethod]:
    """Return the baselines that need full tables by name, for each call count in `budgets`."""
    methods: dict[str, DropMethod] = {"Leave-one-out": partial(map, estimate_leave_one_out)}
    estimators = {"ContextCite": estimate_context_cite, "KernelSHAP": estimate_kernel_shap}
    for name, estimate in estimators.items():
        for calls in budgets:
            methods[f"{name}, {calls} calls"] = partial(map, partial(estimate, calls=calls))
    return methods
