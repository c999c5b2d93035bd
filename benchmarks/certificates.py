"""Simulate wrong signs, the draws that a sign needs, and sampled Shapley values.

OMP_NUM_THREADS=1 python benchmarks/certificates.py
"""

import argparse
from bisect import bisect_left

import numpy as np

import pqeid
from pqeid.reproduce.recovery import build_game
from pqeid.reproduce.report import Report
from pqeid.tables import to_mask

ALPHA, POWER = 0.05, 0.9
BOUNDS = ("narrowest", "paper")


def iter_certificates(probabilities, samples, trials, bound, targets=None):
    """Yield the certificates of each trial, from Bernoulli draws with ``probabilities``."""
    rng = np.random.default_rng(0)
    error = pqeid.Sampled(0, 1, samples, ALPHA)
    for means in rng.binomial(samples, probabilities, (trials, len(probabilities))) / samples:
        yield pqeid.certify([means], error, targets=targets, bound=bound)


def measure_wrong_signs(trials):
    # The worst case: probabilities of 0.5 maximize noise, and any sign of a zero is wrong.
    cases = {
        "2 units, null, the pair alone": (np.full(4, 0.5), [(0, 1)]),
        "3 units, null, 7 targets": (np.full(8, 0.5), None),
        "5 units, null, 31 targets": (np.full(32, 0.5), None),
        "3 units, weak pairs, 7 targets": (0.5 + build_game({(0, 1): 0.01, (1, 2): -0.01}), None),
    }
    rows = {}
    for name, (probabilities, targets) in cases.items():
        true_signs = np.sign(pqeid.mobius(probabilities).round(12))
        rows[name] = [
            np.mean(
                [
                    any(c.sign and c.sign != true_signs[to_mask(units)] for units, c in run.items())
                    for run in iter_certificates(
                        probabilities, samples, trials, "narrowest", targets
                    )
                ]
            )
            for samples in (10, 100, 10_000)
        ]
    title = f"Trials with any wrong sign at alpha {ALPHA}, of {trials:,}"
    return Report(title, ("10 draws", "100 draws", "10,000 draws"), rows, {}, [".4f"] * 3)


def find_sample_size(units, effect, targets, bound, trials):
    probabilities = 0.4 + build_game({(0, 1): effect, (units - 1,): 0.0})

    def has_power(samples):
        runs = iter_certificates(probabilities, samples, trials, bound, targets)
        return np.mean([run[0, 1].sign == 1 for run in runs]) >= POWER

    return 1 + bisect_left(range(1, 2**16), True, key=has_power)


def measure_sample_sizes(trials):
    rows = {}
    for name, units, targets in (("the pair alone", 2, [(0, 1)]), ("15 targets", 4, None)):
        for effect in (0.1, 0.3):
            narrowest, paper = (find_sample_size(units, effect, targets, b, trials) for b in BOUNDS)
            rows[f"dividend {effect}, {name}"] = (narrowest, paper, paper / narrowest)
    title = f"Draws a coalition to certify a pair in {POWER:.0%} of {trials} trials"
    return Report(title, ("narrowest", "Eq. 10", "ratio"), rows, {}, (",.0f", ",.0f", ".1f"))


def measure_shapley_errors(trials):
    """Compare two ways to get Shapley values from ten units evaluated to order 2."""
    rng = np.random.default_rng(0)
    passages = [str(unit) for unit in range(10)]
    family = pqeid.link(passages).family()
    games = {
        "saturating": lambda weights, kept: 3 * np.tanh(kept @ weights),
        "any of four": lambda weights, kept: 3.0 * kept[:, np.argsort(weights)[:4]].any(axis=1),
    }
    rows = {}
    for name, game in games.items():
        runs = []
        for seed in range(trials):
            weights = rng.normal(0.3, 0.6, 10)
            table = pqeid.tabulate(lambda kept, g=game, w=weights: g(w, kept), 10)
            plan = pqeid.plan_audit(passages, family, max_order=2, seed=seed)
            scores = table[[to_mask(int(p.text) for p in prompt) for prompt in plan.prompts]]
            result = pqeid.audit(plan, lambda _, scores=scores: scores)
            exact, shared = pqeid.shapley(table), np.zeros(10)
            for units, value in result.dividends.items():
                shared[list(units)] += value / len(units)
            low, high = result.shapley_intervals.T
            errors = (np.abs(estimate - exact).mean() for estimate in (0, shared, result.shapley))
            covered = ((low <= exact + 1e-9) & (exact - 1e-9 <= high)).all()
            runs.append((*errors, (high - low).mean() / 2, covered))
        rows[name] = np.mean(runs, axis=0)
    columns = ("mean size", "MAE, dividends shared", "MAE, sampled", "radius", "all covered")
    return Report(f"Shapley values of ten units at order 2, {trials} games", columns, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=400)
    trials = parser.parse_args().trials
    print(
        measure_wrong_signs(10 * trials),
        measure_sample_sizes(trials),
        measure_shapley_errors(trials),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
