import math

import numpy as np
import pytest

import pqeid
from pqeid import Abstention, Family, Sampled, WorstCase

SPLIT, MERGED = [[0], [1], [2]], [[0, 1], [2]]


def compute_radius(units, error, **options):
    target = tuple(range(units))
    certificates = pqeid.certify([np.zeros(2**units)], error, targets=[target], **options)
    return certificates[target].interval[1]


def certify_two_groupings(theta, eta, error=0.01, groupings=(SPLIT, MERGED), **options):
    game = pqeid.inverse_mobius([0, 0, 0, 0, 0, theta, eta, 0])
    tables = [pqeid.quotient(game, grouping) for grouping in groupings]
    return pqeid.certify(tables, WorstCase(error), family=Family(groupings), **options)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_radii_match_formulas(order):
    def compute_hoeffding_radius(events):
        return 2 * math.sqrt(math.log(2 * events / 0.05) / 200)

    sampled = Sampled(-1, 1, 100)
    eq10 = 2 * (2**order - 1)
    assert compute_radius(order, WorstCase(0.1)) == pytest.approx(2**order * 0.1)
    assert compute_radius(order, WorstCase(0.1), bound="paper") == pytest.approx(eq10 * 0.1)
    assert compute_radius(order, sampled, bound="paper") == pytest.approx(
        eq10 * compute_hoeffding_radius(2**order)
    )
    assert compute_radius(order, sampled) == pytest.approx(
        2 ** (order / 2) * compute_hoeffding_radius(1)
    )
    assert compute_radius(order, Sampled(-1, 1, 100, shared=True)) == pytest.approx(
        2**order * compute_hoeffding_radius(1)
    )


def test_radii_can_differ_by_coalition():
    assert compute_radius(2, WorstCase([1, 2, 3, 4])) == pytest.approx(10)
    assert compute_radius(2, WorstCase([1, 2, 3, 4]), bound="paper") == pytest.approx(12)


def test_radius_grows_with_target_count():
    certificates = pqeid.certify([np.zeros(8)], Sampled(0, 1, 50))
    assert certificates[0, 1].interval[1] == pytest.approx(2 * math.sqrt(math.log(14 / 0.05) / 100))


@pytest.mark.parametrize(
    ("theta", "eta", "margin", "sign", "reason"),
    [
        (1, 0.5, 0, 1, None),
        (-1, 0.5, 0, -1, None),
        (1, -2, 0, None, Abstention.GROUPINGS_DISAGREE),
        (1, -1, 0.1, None, Abstention.GROUPINGS_DISAGREE),
        (0.03, 0, 0, None, Abstention.UNCERTAIN),
        (0.045, 1, 0.01, None, Abstention.UNCERTAIN),
        (0.05, 0, 0.1, None, Abstention.NEGLIGIBLE),
    ],
)
def test_certify_over_two_groupings_returns_expected_sign_or_reason(
    theta, eta, margin, sign, reason
):
    certificate = certify_two_groupings(theta, eta, margin=margin)[0, 2]
    assert (certificate.sign, certificate.reason) == (sign, reason)
    low, high = sorted([theta, theta + eta])
    assert certificate.interval == pytest.approx((low - 0.04, high + 0.04))
    assert (pqeid.CONDITION if sign else reason) in str(certificate)


def test_targets_that_do_not_align_abstain():
    merged = certify_two_groupings(1, 1)[0, 1]
    assert (merged.sign, merged.reason, merged.interval) == (None, Abstention.UNITS_MERGE, None)
    split = certify_two_groupings(1, 1, groupings=(MERGED, SPLIT))[0, 1]
    assert (split.sign, split.reason, split.value) == (None, Abstention.UNIT_SPLITS, 2)


def test_certify_gives_no_sign_to_rounding_error():
    weights = np.random.default_rng(0).normal(size=8)
    certificates = pqeid.certify([pqeid.tabulate(lambda kept: kept @ weights, 8)], WorstCase(0))
    assert any(c.value for units, c in certificates.items() if len(units) > 1)
    assert [units for units, c in certificates.items() if c.sign] == [(i,) for i in range(8)]


@pytest.mark.parametrize("shared", [False, True])
def test_wrong_sign_rate_is_below_alpha(shared):
    rng = np.random.default_rng(1)
    error = Sampled(0, 1, 200, alpha=0.2, shared=shared)
    flips = np.bitwise_count(np.arange(8)) % 2 == 1
    wrong_count = 0
    for _ in range(500):
        means = rng.binomial(200, 0.5, 8) / 200
        if shared:
            means = np.where(flips, means[0], 1 - means[0])
        wrong_count += any(c.sign for c in pqeid.certify([means], error).values())
    assert 0 < wrong_count / 500 < 0.2


@pytest.mark.parametrize("bound", ["narrowest", "paper"])
def test_shapley_intervals_match_coefficient_bounds(bound):
    rng = np.random.default_rng(2)
    values, errors, samples = rng.random(16), rng.random(16), rng.integers(10, 99, 16)
    coefficients = np.array([pqeid.shapley(row) for row in np.eye(16)]).T
    if bound == "paper":
        worst = np.abs(coefficients[:, 1:]) @ (errors[1:] + errors[0])
        eq9 = np.sqrt(math.log(2 * 16 / 0.05) / (2 * samples))
        sampled = np.abs(coefficients[:, 1:]) @ (eq9[1:] + eq9[0])
    else:
        worst = np.abs(coefficients) @ errors
        sampled = np.sqrt(coefficients**2 @ (1 / samples) * math.log(2 * 4 / 0.05) / 2)
    for error, radii in ((WorstCase(errors), worst), (Sampled(0, 1, samples), sampled)):
        expected = pqeid.shapley(values)[:, None] + np.outer(radii, [-1, 1])
        np.testing.assert_allclose(pqeid.shapley_intervals(values, error, bound=bound), expected)


@pytest.mark.parametrize(("theta", "expected"), [(0, None), (0.5, 0), (1.5, 1), (2.5, 2)])
def test_edit_radius_counts_edits_that_preserve_sign(theta, expected):
    game = pqeid.tabulate(lambda k: k[:, 1] * (theta * k[:, 0] - k[:, 2] - k[:, 3]), 4)
    family = pqeid.Linkage(np.zeros((4, 4))).neighbourhood([[0], [1], [2], [3]], (0, 1), radius=2)
    tables = [pqeid.quotient(game, grouping) for grouping in family.partitions]
    certificate = pqeid.certify(tables, WorstCase(0.01), family=family, targets=[(0, 1)])[0, 1]
    assert pqeid.edit_radius(certificate, family) == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Sampled(0, math.inf, 10), "finite range"),
        (lambda: Sampled(0, 1, 0), "samples"),
        (lambda: Sampled(0, 1, 10, alpha=5), "alpha"),
        (lambda: WorstCase(math.nan), "radius"),
        (lambda: pqeid.certify([[0, 3]], Sampled(0, 1, 10)), "span 3"),
        (lambda: pqeid.certify([[0, 1]], WorstCase([1, 1, 1])), "shape"),
        (lambda: pqeid.certify([[0, 1]], WorstCase(0), margin=-1), "margin"),
        (lambda: pqeid.certify([[0, 1]], WorstCase(0), bound="tight"), "'tight'"),
        (lambda: pqeid.certify([[0, 1]], WorstCase(0), targets=[(0, 0)]), "different units"),
        (lambda: pqeid.certify([[0, 1]], WorstCase(0), family=Family([SPLIT])), "tables have"),
    ],
)
def test_invalid_certificate_arguments_raise_value_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()
