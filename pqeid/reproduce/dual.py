"""Tables 5 and 9: the dual certificate when the grouping is uncertain or omitted."""

import math
from itertools import product

import numpy as np

import pqeid
from pqeid.bounds import ErrorModel
from pqeid.reproduce.recovery import build_game
from pqeid.reproduce.report import SEED, Report, compute_rate
from pqeid.tables import Coalition

# Passages 0 and 4 are replicas, 0 to 2 form the target, and 3 is not in the target.
GROUPINGS = (
    ((0, 4), (1,), (2,), (3,)),
    ((0, 3, 4), (1,), (2,)),
    ((0, 4), (1, 3), (2,)),
    ((0,), (1,), (2,), (3,), (4,)),
)
TRIPLE = (0, 1, 2)
COEFFICIENTS = {"POS": 1.4, "NEG": -1.1}
NON_TARGET_DIVIDENDS: dict[Coalition, float] = {(1, 2, 3): 2.2, (0, 2, 3): -0.3}
CONCENTRATIONS = {"Low": (30, 1, 1, 1), "Medium": (10, 2, 2, 1), "High": (3, 2, 2, 1)}
FAMILY_WEIGHT, NOISE = 0.9, 0.05

# Theta and eta of 6.7.
SCENARIOS = {
    "aligned_strong": (0.2, 0.1),
    "aligned_weak": (0.03, 0.01),
    "discordant": (0.15, -0.3),
    "null": (0.0, 0.15),
    "negative": (-0.2, -0.1),
}
SAMPLES, ALPHA = (100, 500, 2000, 6000), 0.05

PAPER_TABLE_5 = {
    "Low/POS": (1.0, 0.967, 0.974, 0.033),
    "Low/NEG": (1.0, 0.882, 0.495, 0.096),
    "Medium/POS": (1.0, 0.945, 0.928, 0.053),
    "Medium/NEG": (1.0, 0.695, 0.0, math.nan),
    "High/POS": (0.953, 0.92, 0.866, 0.068),
    "High/NEG": (0.947, 0.443, 0.0, math.nan),
}
PAPER_TABLE_9 = {
    "aligned_strong/included": (2000, 0),
    "aligned_weak/included": (0, 0),
    "discordant/included": (0, 0),
    "discordant/excluded": (1908, 1908),
    "null/excluded": (544, 544),
    "negative/included": (2000, 0),
}


def compute_table5(*, trials: int = 5000, seed: int = SEED) -> list[Report]:
    """Compare certificates over the highest-weight grouping and over a family of groupings."""
    rng = np.random.default_rng(seed)
    error = pqeid.WorstCase(NOISE)
    aligned = [units is not None for units in pqeid.Family(GROUPINGS).align(TRIPLE)]
    rows = {}
    for (regime, prior), (name, value) in product(CONCENTRATIONS.items(), COEFFICIENTS.items()):
        masks = np.arange(32)
        passage_game = build_game({TRIPLE: value, **NON_TARGET_DIVIDENDS})[masks & 15 | masks >> 4]
        games = [pqeid.quotient(passage_game, grouping) for grouping in GROUPINGS]
        true_signs = np.sign([pqeid.mobius(game)[0b111] for game in games]) * aligned
        issued_counts, wrong_counts = np.zeros((2, 2))
        for weights in rng.dirichlet(prior, trials):
            true_sign = true_signs[rng.choice(len(weights), p=weights)]
            noisy_games = [game + rng.uniform(-NOISE, NOISE, len(game)) for game in games]
            ranking = np.argsort(-weights)
            count = np.searchsorted(weights[ranking].cumsum(), FAMILY_WEIGHT) + 1
            map_index, members = ranking[0], sorted({0, *ranking[:count]})
            family = pqeid.Family(GROUPINGS[member] for member in members)
            tables = [noisy_games[member] for member in members]
            map_certificate = pqeid.certify([noisy_games[map_index]], error, targets=[TRIPLE])[
                TRIPLE
            ]
            dual_certificate = pqeid.certify(tables, error, family=family, targets=[TRIPLE])[TRIPLE]
            for method, sign in enumerate(
                (map_certificate.sign if aligned[map_index] else None, dual_certificate.sign)
            ):
                issued_counts[method] += sign is not None
                wrong_counts[method] += sign is not None and sign != true_sign
        rows[f"{regime}/{name}"] = (
            issued_counts[0] / trials,
            1 - compute_rate(wrong_counts[0], issued_counts[0]),
            issued_counts[1] / trials,
            compute_rate(wrong_counts[1], issued_counts[1]),
        )
    columns = ("MAP coverage", "MAP accuracy", "dual coverage", "dual false signs")
    return [Report("Table 5: uncertain groupings", columns, rows, PAPER_TABLE_5)]


def compute_table9(*, trials: int = 2000, seed: int = SEED) -> list[Report]:
    """Certify a pair from Bernoulli draws, with the true grouping in the family and without."""
    rng = np.random.default_rng(seed)
    true, merged = ((0,), (1,), (2,)), ((0, 1), (2,))
    settings = {
        "included": (pqeid.Family([true, merged]), (0, 2)),
        "excluded": (pqeid.Family([merged]), (0, 1)),
    }
    reports = []
    for samples in SAMPLES:
        errors: tuple[ErrorModel, ...] = (
            pqeid.WorstCase(math.sqrt(math.log(16 / ALPHA) / (2 * samples))),
            pqeid.Sampled(0, 1, samples, ALPHA),
        )
        rows = {}
        for (name, (theta, eta)), setting in product(SCENARIOS.items(), settings):
            family, target = settings[setting]
            probabilities = build_game({(0, 2): theta, (1, 2): eta}) + 0.5
            counts = np.zeros((len(errors), 2))
            for means in rng.binomial(samples, probabilities, (trials, 8)) / samples:
                tables = [pqeid.quotient(means, grouping) for grouping in family.partitions]
                for row, error in zip(counts, errors, strict=True):
                    sign = pqeid.certify(tables, error, family=family, targets=[target])[
                        target
                    ].sign
                    row += (sign is not None, sign is not None and sign * theta <= 0)
            rows[f"{name}/{setting}"] = counts.ravel().tolist()
        paper = {name: (*row, None, None) for name, row in PAPER_TABLE_9.items()}
        reports.append(
            Report(
                f"Table 9: signs in {trials} trials with {samples} draws a coalition",
                ("issued, 4e", "wrong, 4e", "issued, narrowest", "wrong, narrowest"),
                rows,
                paper if (samples, trials) == (6000, 2000) else {},
                [".0f"] * 4,
            )
        )
    return reports
