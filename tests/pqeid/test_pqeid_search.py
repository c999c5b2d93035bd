import math
from itertools import combinations

import numpy as np
import pytest

import pqeid


def list_all_groupings(count):
    labelings = [()]
    for _ in range(count):
        labelings = [(*old, new) for old in labelings for new in range(max(old, default=-1) + 2)]
    return [pqeid.group_by(labels) for labels in labelings]


def compute_reference_cost(costs, grouping, must=(), cannot=()):
    inside = {pair for block in grouping for pair in combinations(block, 2)}
    if set(must) - inside or set(cannot) & inside:
        return math.inf
    pairs = (pair for pair in combinations(range(len(costs)), 2) if pair not in (*must, *cannot))
    return sum(max(costs[p] if p in inside else -costs[p], 0) for p in pairs)


def create_random_costs(rng, count):
    upper = np.triu(rng.integers(-3, 6, (count, count)), 1).astype(float)
    return upper + upper.T


@pytest.mark.parametrize("seed", range(20))
def test_wide_beam_matches_exhaustive_search(seed):
    costs = create_random_costs(np.random.default_rng(seed), 6)
    must, cannot = ([(0, 3)], [(1, 2), (3, 4)]) if seed % 2 else ([], [])
    linkage = pqeid.Linkage(costs, must_link=must, cannot_link=cannot)
    expected_costs = {
        g: compute_reference_cost(costs, g, must, cannot) for g in list_all_groupings(6)
    }
    assert {g: linkage.compute_cost(g) for g in expected_costs} == expected_costs
    best = min(expected_costs.values())
    family = linkage.family(threshold=3, beam=250)
    assert dict(zip(family.partitions, family.costs, strict=True)) == {
        g: cost - best for g, cost in expected_costs.items() if cost <= best + 3
    }
    assert family.costs[0] == 0
    assert not family.truncated


@pytest.mark.parametrize("seed", range(10))
def test_families_grow_with_the_threshold_under_a_narrow_beam(seed):
    linkage = pqeid.Linkage(create_random_costs(np.random.default_rng(seed), 7))
    families = [set(linkage.family(t, beam=3).partitions) for t in (0, 2, 5, math.inf)]
    assert families[0] <= families[1] <= families[2] <= families[3]


def test_similarity_is_not_closed_transitively():
    costs = np.array([[0, -5, 0], [-5, 0, -4], [0, -4, 0]])
    family = pqeid.Linkage(costs, cannot_link=[(0, 2)]).family()
    assert family.partitions == (((0, 1), (2,)), ((0,), (1, 2)))


def test_truncated_family_contains_every_uncertain_merge():
    family = pqeid.Linkage(np.ones((10, 10))).family(beam=4)
    assert family.truncated
    assert all(family.preservation(pair) < 1 for pair in combinations(range(10), 2))


def test_family_returns_known_weights_alignment_and_preservation():
    family = pqeid.Family(
        [[[0, 1], [2], [3]], [[3], [0, 1, 2]], [[0], [1], [2], [3]]], [0, math.log(2), math.log(2)]
    )
    assert family.weights() == pytest.approx([0.5, 0.25, 0.25])
    assert family.weights(tau=0) == pytest.approx([1 / 3] * 3)
    assert family.align([0, 1]) == [(0, 1), None, None]
    assert family.align([1, 2]) == [(1, 2), (0, 1), (2, 3)]
    assert family.preservation([0, 2]) == pytest.approx(0.75)


def test_quotient_evaluates_unions_of_passages():
    assert pqeid.quotient(np.arange(8), [[1], [0, 2]]).tolist() == [0, 2, 5, 7]


def test_neighbourhood_preserves_constraints_and_target():
    linkage = pqeid.Linkage(np.zeros((5, 5)), must_link=[(3, 4)], cannot_link=[(1, 2)])
    reference = ((0,), (1,), (2, 3, 4))
    family = linkage.neighbourhood(reference, (0, 1), radius=2)
    assert dict(zip(family.partitions, family.costs, strict=True)) == {
        reference: 0,
        ((0, 2, 3, 4), (1,)): 1,
        ((0,), (1,), (2,), (3, 4)): 1,
        ((0, 2), (1,), (3, 4)): 2,
        ((0, 3, 4), (1,), (2,)): 2,
        ((0,), (1, 3, 4), (2,)): 2,
    }


def test_calibrated_threshold_covers_new_examples():
    rng = np.random.default_rng(0)

    def create_example():
        labels = rng.integers(3, size=4)
        noise = np.triu(rng.normal(0, 1.2, (4, 4)), 1)
        costs = np.where(np.equal.outer(labels, labels), -1, 1) + noise + noise.T
        return pqeid.Linkage(costs), pqeid.group_by(labels)

    threshold = pqeid.calibrate_threshold([create_example() for _ in range(300)], alpha=0.1)
    test_examples = [create_example() for _ in range(300)]
    coverage = np.mean(
        [truth in linkage.family(threshold).partitions for linkage, truth in test_examples]
    )
    assert 0.84 < coverage < 0.96
    assert (
        np.mean([truth in linkage.family(0).partitions for linkage, truth in test_examples]) < 0.8
    )


def test_calibrate_threshold_returns_conformal_quantile_or_raises():
    examples = [(pqeid.Linkage([[0, cost], [cost, 0]]), [[0, 1]]) for cost in range(1, 10)]
    assert pqeid.calibrate_threshold(examples, alpha=0.1) == 9
    assert pqeid.calibrate_threshold(examples, alpha=0.3) == 7
    with pytest.raises(ValueError, match="at least 19 examples, got 9"):
        pqeid.calibrate_threshold(examples, alpha=0.05)
    forbidden = pqeid.Linkage(np.zeros((2, 2)), cannot_link=[(0, 1)])
    with pytest.raises(ValueError, match="misses the true grouping of 1 of 10"):
        pqeid.calibrate_threshold([*examples, (forbidden, [[0, 1]])], alpha=0.1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pqeid.Family([]), "at least one"),
        (lambda: pqeid.Family([[[0], [0, 1]]]), "each passage"),
        (lambda: pqeid.Family([[[0]], [[0], [1]]]), "different numbers"),
        (lambda: pqeid.Family([[[0]]]).align([1]), "below 1"),
        (lambda: pqeid.Family([[[0]]]).weights(-1), "tau"),
        (lambda: pqeid.Linkage([[0, 1], [2, 0]]), "symmetric"),
        (lambda: pqeid.Linkage([[0, np.nan], [np.nan, 0]]), "NaN"),
        (lambda: pqeid.Linkage([[0]], must_link=[(0, -1)]), "positions below 1"),
        (lambda: pqeid.Linkage(np.ones((250, 250))).family(), "over 20,000 groupings"),
    ],
)
def test_invalid_grouping_arguments_raise_value_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()
