"""Tables 2 and 3: recovery of known interactions, and their effect on semivalues."""

from collections.abc import Mapping
from math import nan

import numpy as np
from scipy.special import expit, logit

import pqeid
from pqeid.reproduce.report import SEED, Report, compute_rate
from pqeid.tables import Coalition, Floats, count_units, to_mask

SCENARIOS: dict[str, dict[Coalition, float]] = {
    "REP": {(0,): 1.6},
    "ADD": {(0,): 0.8, (1,): 0.6, (2,): 0.7},
    "SUB": {(0,): 1.0, (1,): 0.9, (0, 1): -0.8},
    "SYN2": {(0,): 0.05, (1,): 0.05, (0, 1): 1.5},
    "SYN3": {(0,): 0.02, (1,): 0.02, (2,): 0.02, (0, 1, 2): 2.0},
    "CON": {(0,): 1.0, (1,): -0.9, (0, 1): -0.2},
    "MIX": {(0,): 0.6, (1,): 0.4, (2,): -0.3, (0, 1): 0.7, (0, 2): -0.4, (0, 1, 2): 0.9},
}
NOISE, FLOOR = 0.005, 0.1

PAPER_TABLE_2 = {
    "REP": (0.0194, 1.0, 1.0, 1.0, nan),
    "ADD": (0.0215, 1.0, 1.0, 1.0, 0.0),
    "SUB": (0.0173, 1.0, 1.0, 1.0, nan),
    "SYN2": (0.0166, 1.0, 0.333, 1.0, nan),
    "SYN3": (0.0184, 0.901, 0.25, 1.0, 0.0),
    "CON": (0.0171, 1.0, 0.667, 1.0, nan),
    "MIX": (0.0202, 1.0, 0.852, 1.0, 0.0),
}
PAPER_TABLE_3 = {
    "ADD": (0.0, 0.0, 0.0, 0.0),
    "SUB": (0.296, 0.4, 0.4, 0.0),
    "SYN2": (0.938, 0.75, 0.75, 0.0),
    "SYN3": (0.971, 0.667, 0.5, 0.0),
    "CON": (0.095, 0.1, 0.1, 0.0),
    "MIX": (0.606, 0.4, 0.325, 0.0),
}


def compute_table2(*, trials: int = 2000, seed: int = SEED) -> list[Report]:
    """Recover the dividends of seven games from noisy probabilities."""
    rng = np.random.default_rng(seed)
    rows = {}
    for name, dividends in SCENARIOS.items():
        game = build_game(dividends)
        runs = [certify_with_noise(game, rng) for _ in range(trials)]
        true_dividends = np.array([dividends.get(target, 0.0) for target in runs[0]])
        values = np.array([[c.value for c in run.values()] for run in runs])
        signs = np.array([[c.sign or 0 for c in run.values()] for run in runs])
        is_nonzero = true_dividends != 0
        errors = np.abs(values - true_dividends).mean(axis=1)
        rows[name] = (
            errors.mean(),
            errors.std() / np.sqrt(trials),
            (np.sign(values) == np.sign(true_dividends))[:, is_nonzero].mean(),
            (signs[:, is_nonzero] != 0).mean(),
            compute_rate(int((signs * true_dividends > 0).sum()), int((signs != 0).sum())),
            compute_rate(int((signs[:, ~is_nonzero] != 0).sum()), signs[:, ~is_nonzero].size),
        )
    columns = ("MAE", "its s.e.", "signs right", "certified", "those right", "zeros certified")
    formats = (".4f", ".4f", ".3f", ".3f", ".3f", ".3f")
    paper = {name: (mae, None, *rest) for name, (mae, *rest) in PAPER_TABLE_2.items()}
    return [Report("Table 2: interaction recovery", columns, rows, paper, formats)]


def compute_table3() -> list[Report]:
    """Measure how far semivalues lie from the first-order effects of noiseless games."""
    rows = {}
    for name in PAPER_TABLE_3:
        game = build_game(SCENARIOS[name])
        singleton_dividends = np.array(
            [SCENARIOS[name][unit,] for unit in range(count_units(game))]
        )
        dividends = pqeid.mobius(game)
        scores = (
            pqeid.shapley(game),
            pqeid.banzhaf(game),
            dividends[1 << np.arange(len(singleton_dividends))],
        )
        deviations = [np.abs(score - singleton_dividends).mean() for score in scores]
        rows[name] = (pqeid.interaction_mass(dividends), *deviations)
    columns = ("higher-order mass", "Shapley deviation", "Banzhaf deviation", "PQ-EID deviation")
    return [Report("Table 3: quotient semivalues", columns, rows, PAPER_TABLE_3)]


def build_game(dividends: Mapping[Coalition, float]) -> Floats:
    """Return the table of the game with these dividends and no others."""
    table = np.zeros(2 << max(map(max, dividends)))
    table[[to_mask(target) for target in dividends]] = list(dividends.values())
    return pqeid.inverse_mobius(table)


def certify_with_noise(
    game: Floats, rng: np.random.Generator, targets: list[Coalition] | None = None
) -> dict[Coalition, pqeid.Certificate]:
    """Certify a game of log-odds after adding uniform noise to its probabilities (5.1)."""
    probabilities = expit(game) + rng.uniform(-NOISE, NOISE, len(game))
    observed = logit(probabilities.clip(1e-9, 1 - 1e-9))
    error = pqeid.WorstCase(2 * NOISE / (FLOOR - NOISE))
    return pqeid.certify([observed], error, targets=targets)
