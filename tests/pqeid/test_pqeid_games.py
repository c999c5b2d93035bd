import subprocess
import sys
import tracemalloc
from math import comb

import numpy as np
import pytest

import pqeid
from pqeid.tables import to_mask


def create_random_game(units, seed=0):
    return np.random.default_rng([units, seed]).normal(size=2**units)


def compute_reference_dividend(values, target):
    subsets = np.flatnonzero(np.arange(len(values)) & ~target == 0)
    return values[subsets] @ (-1.0) ** np.bitwise_count(subsets ^ target)


def as_callable(values):
    return lambda kept: values[kept @ (1 << np.arange(kept.shape[1]))]


@pytest.mark.parametrize("units", range(19))
def test_mobius_matches_definition_and_inverts(units):
    values = create_random_game(units)
    before = values.copy()
    dividends = pqeid.mobius(values)
    for target in {len(values) - 1, *np.random.default_rng(0).integers(len(values), size=30)}:
        assert dividends[target] == pytest.approx(
            compute_reference_dividend(values, target), abs=1e-9
        )
    np.testing.assert_allclose(pqeid.inverse_mobius(dividends), values, atol=1e-8)
    np.testing.assert_array_equal(values, before)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32, ">f8"])
def test_mobius_accepts_any_numeric_dtype_and_layout(dtype):
    values = (create_random_game(9) > 0).astype(dtype)[::-2]
    np.testing.assert_array_equal(pqeid.mobius(values), pqeid.mobius(values.tolist()))
    assert pqeid.mobius(np.array([0, 1, 1, 1], dtype)).tolist() == [0, 1, 1, -1]


def test_mobius_peak_memory_is_close_to_result_size():
    values = create_random_game(20)
    tracemalloc.start()
    pqeid.mobius(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * values.nbytes


@pytest.mark.parametrize("units", [1, 2, 3, 5, 7])
def test_every_index_agrees_with_shapiq(units):
    from shapiq import ExactComputer

    values = create_random_game(units) + 3
    peer = ExactComputer(game=as_callable(values), n_players=units)
    singles = [(unit,) for unit in range(units)]
    dividends = pqeid.mobius(values)
    cases = [
        ("Moebius", units, {s: dividends[to_mask(s)] for s in peer.coalition_lookup}),
        ("SV", 1, dict(zip(singles, pqeid.shapley(values), strict=True))),
        ("BV", 1, dict(zip(singles, pqeid.banzhaf(values), strict=True))),
    ]
    for order in range(1, min(units, 3) + 1):
        cases += [
            ("SII", order, pqeid.shapley_interactions(values, order)),
            ("BII", order, pqeid.banzhaf_interactions(values, order)),
            ("STII", order, pqeid.shapley_taylor(values, order)),
        ]
    for index, order, actual in cases:
        expected = peer(index, order)
        assert len(actual.keys() - {()}) == sum(comb(units, n + 1) for n in range(order))
        assert actual == pytest.approx({s: expected[s] for s in actual}, abs=1e-9), index


def test_semivalues_of_large_game_match_known_dividends():
    dividends = np.zeros(2**18)
    dividends[[0, to_mask([17]), to_mask([0, 5, 17])]] = 100, 1, 3
    values = pqeid.inverse_mobius(dividends)
    shapley, banzhaf = np.zeros((2, 18))
    shapley[[0, 5, 17]], banzhaf[[0, 5, 17]] = (1, 1, 2), (0.75, 0.75, 1.75)
    np.testing.assert_allclose(pqeid.shapley(values), shapley, atol=1e-11)
    np.testing.assert_allclose(pqeid.banzhaf(values), banzhaf, atol=1e-11)
    assert pqeid.interaction_mass(dividends) == 0.75


@pytest.mark.parametrize("units", [11, 12, 13, 14, 15])
def test_values_are_weighted_marginal_contributions(units):
    values, masks = create_random_game(units), np.arange(2**units)
    by_size = np.array([1 / (units * comb(units - 1, size)) for size in range(units)])
    shapley, banzhaf = pqeid.shapley(values), pqeid.banzhaf(values)
    for unit in range(units):
        without = masks[masks >> unit & 1 == 0]
        marginals = values[without | 1 << unit] - values[without]
        assert shapley[unit] == pytest.approx(marginals @ by_size[np.bitwise_count(without)])
        assert banzhaf[unit] == pytest.approx(marginals.mean())


def test_game_without_units_returns_empty_results():
    assert pqeid.shapley([2.0]).shape == pqeid.banzhaf([2.0]).shape == (0,)
    assert pqeid.shapley_taylor([2.0]) == pqeid.certify([[2.0]], pqeid.WorstCase(0)) == {}
    assert pqeid.interaction_mass([2.0]) == 0


def test_truncation_is_exact_and_reads_each_small_coalition_once():
    values, evaluated = create_random_game(8), []

    def evaluate_game(kept):
        evaluated.extend(map(tuple, kept))
        return as_callable(values)(kept)

    truncated = pqeid.dividends(evaluate_game, 8, 3, batch_size=10)
    full = pqeid.mobius(values)
    assert truncated == pytest.approx({s: full[to_mask(s)] for s in truncated})
    assert truncated == pqeid.dividends(values, 8, 3)
    assert (
        len(evaluated) == len(set(evaluated)) == pqeid.count_coalitions(8, 3) == len(truncated) + 1
    )
    np.testing.assert_array_equal(pqeid.tabulate(evaluate_game, 8, batch_size=100), values)


def test_truncation_handles_more_units_than_a_mask_has_bits():
    dividends = pqeid.dividends(lambda kept: kept[:, 3] & kept[:, 99], 100, 2)
    assert {s: value for s, value in dividends.items() if value} == {(3, 99): 1}


def test_count_calls_returns_known_counts():
    assert pqeid.count_coalitions(20, 3) == 1351
    assert pqeid.count_coalitions(20) == 2**20
    assert pqeid.count_calls(20, 3) == 7241
    assert [pqeid.count_calls(units) for units in (3, 5)] == [16, 326]
    assert pqeid.count_calls(5, orders="fixed", repeats=2) == 64
    assert pqeid.count_calls(3, orders=3) == 1 + 3 + 3 * 2 + 3


@pytest.mark.parametrize("function", [pqeid.mobius, pqeid.shapley, pqeid.banzhaf])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 1, 2], "power of two, got 3"),
        ([], "power of two, got 0"),
        ([[0, 1], [2, 3]], "one dimension"),
        ([0, 1, np.nan, 2], r"values\[2\] is nan"),
        ([0] * 63 + [np.nan], r"values\[63\] is nan"),
        ([1e200] * 64, "bounded"),
        ([0, -np.inf], r"values\[1\] is -inf"),
        ([-1.7e308, 1.7e308], "bounded"),
        ([0, 1j], "real numbers"),
        (["0", "1"], "real numbers"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_invalid_table_raises_descriptive_error(function, values, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(values)


def test_oversized_game_raises_memory_error_before_evaluation():
    with pytest.raises(MemoryError, match="50 units needs"):
        pqeid.tabulate(pytest.fail, 50)
    with pytest.raises(MemoryError, match="300 units to order 8"):
        pqeid.dividends(pytest.fail, 300, 8)
    with pytest.raises(MemoryError, match="45 units needs"):
        pqeid.mobius(np.broadcast_to(0.0, 2**45))


def test_tabulate_requires_one_finite_score_per_coalition():
    with pytest.raises(ValueError, match="expected 4 scores"):
        pqeid.tabulate(lambda kept: 1.0, 2)
    with pytest.raises(ValueError, match="is inf"):
        pqeid.tabulate(lambda kept: np.full(len(kept), np.inf), 2)


def test_importing_loads_no_heavy_library():
    code = "import sys, pqeid; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pqeid" in loaded
    assert not {"torch", "knot", "scipy", "sklearn", "rdflib", "tldextract"} & set(loaded)
