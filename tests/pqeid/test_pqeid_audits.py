import zlib
from itertools import combinations, permutations

import numpy as np
import pytest

import pqeid
from pqeid import Abstention, Family, Passage


def score_by_hash(prompts):
    """Return scores in [0, 1] that change with any change of text or order."""
    return [zlib.crc32("|".join(p.text for p in prompt).encode()) / 2**32 for prompt in prompts]


def score_redundant(prompts):
    """Return log-odds that saturate on passages a to d, plus 0.5 if passage e is last."""
    texts = ["".join(p.text for p in prompt) for prompt in prompts]
    return [1 + 2 * bool(set(text) & set("abcd")) + 0.5 * text.endswith("e") for text in texts]


def build_plan(passages, **options):
    passages = list(passages)
    return pqeid.plan_audit(passages, pqeid.link(passages).family(), **options)


def compute_reference_dividend(units, score=score_by_hash, arrange=permutations):
    total = 0
    for size in range(len(units) + 1):
        for subset in combinations(units, size):
            prompts = [[Passage(t) for unit in order for t in unit] for order in arrange(subset)]
            total += (-1) ** (len(units) - size) * np.mean(score(prompts))
    return total


def test_audit_with_all_orders_matches_reference_dividends_and_spreads():
    plan = build_plan("abcd")
    result = pqeid.audit(plan, score_by_hash)
    assert plan.complete
    assert plan.calls == pqeid.count_calls(4)
    assert len(result.dividends) == 15
    for target, value in result.dividends.items():
        units = ["abcd"[unit] for unit in target]
        assert value == pytest.approx(compute_reference_dividend(units))
        order_dividends = [
            compute_reference_dividend(order, arrange=lambda s: [s])
            for order in permutations(units)
        ]
        spread = (
            min(order_dividends),
            max(order_dividends),
            np.std(order_dividends),
            order_dividends[0],
        )
        assert tuple(vars(result.spreads[target]).values()) == pytest.approx(spread)
    shares = [sum(v / len(t) for t, v in result.dividends.items() if i in t) for i in range(4)]
    np.testing.assert_allclose(result.shapley, shares)
    np.testing.assert_allclose(result.shapley_intervals, np.transpose([shares, shares]))
    assert (result.baseline, result.values[()]) == (score_by_hash([()])[0], 0)


def test_audit_scores_each_prompt_once_and_each_grouping_separately():
    family = Family([[[0], [1], [2], [3]], [[0, 2], [1], [3]], [[3], [1], [0, 2]]])
    plan, batches = pqeid.plan_audit(list("abcd"), family, max_order=2, shapley_rounds=0), []
    result = pqeid.audit(plan, lambda prompts: batches.append(prompts) or score_by_hash(prompts))
    assert len(batches) == 1
    assert len(set(batches[0])) == len(batches[0]) == plan.calls == 17 + 4
    apart, merged = compute_reference_dividend(["b", "c"]), compute_reference_dividend(["b", "ac"])
    lows = [low for low, _ in result.certificates[1, 2].intervals]
    assert lows == pytest.approx([apart, merged, merged])
    assert result.certificates[0, 2].reason == Abstention.UNITS_MERGE
    assert result.shapley is result.shapley_intervals is None


def test_audit_certifies_redundant_pair_and_abstains_on_irrelevant_passage():
    certificates = pqeid.audit(build_plan("abz"), score_redundant).certificates
    assert {units: c.sign for units, c in certificates.items() if c.sign} == {
        (0,): 1,
        (1,): 1,
        (0, 1): -1,
    }
    assert certificates[2,].reason == Abstention.NEGLIGIBLE


PASSAGES = [
    Passage("Voss built it.", "a", "one.org", "Voss"),
    Passage("It is her work.", "b", "one.org", "Voss"),
    Passage("She drew the plans.", "c", claim="Voss"),
    Passage("Reed built it.", "d", "two.org"),
    Passage("The river floods."),
]


@pytest.mark.parametrize("options", [{}, {"orders": "fixed"}, {"orders": 3}, {"max_order": 2}])
@pytest.mark.parametrize("copied", range(5))
def test_audit_is_invariant_to_appended_copy(options, copied):
    before = pqeid.audit(build_plan(PASSAGES, **options), score_by_hash)
    text = PASSAGES[copied].text
    for copy in (PASSAGES[copied], text, Passage(f" {text.upper()}", source="two.org")):
        after = pqeid.audit(build_plan([*PASSAGES, copy], **options), score_by_hash)
        assert after.plan.prompts == before.plan.prompts
        assert after.certificates == before.certificates
        np.testing.assert_array_equal(after.shapley, before.shapley)


@pytest.mark.parametrize("options", [{}, {"orders": 3}, {"max_order": 2}])
def test_prepended_copy_only_renumbers_units(options):
    before = pqeid.audit(build_plan(PASSAGES, **options), score_by_hash)
    after = pqeid.audit(build_plan([PASSAGES[3], *PASSAGES], **options), score_by_hash)
    assert sorted(after.dividends.values()) == pytest.approx(sorted(before.dividends.values()))
    assert sorted(after.shapley) == pytest.approx(sorted(before.shapley))


def test_audit_with_fixed_order_certifies_no_interaction():
    plan = build_plan("abe", orders="fixed")
    result = pqeid.audit(plan, score_redundant, score_range=(0, 4))
    assert plan.calls == 8
    assert result.dividends[0, 2] == compute_reference_dividend(
        "ae", score_redundant, lambda s: [s]
    )
    assert result.certificates[0,].sign == 1
    assert result.certificates[0, 1].reason == Abstention.UNBOUNDED


def test_sampled_orders_require_score_range_and_cover_exact_values():
    exact = pqeid.audit(build_plan("abcde"), score_by_hash)
    plan = build_plan("abcde", orders=20)
    unbounded = pqeid.audit(plan, score_by_hash)
    assert unbounded.certificates[0, 1, 2] == exact.certificates[0, 1, 2]
    assert unbounded.certificates[0, 1, 2, 3].reason == Abstention.UNBOUNDED
    assert np.isinf(unbounded.shapley_intervals).all()
    bounded = pqeid.audit(plan, score_by_hash, score_range=(0, 1))
    for units, certificate in bounded.certificates.items():
        low, high = certificate.interval
        assert low <= exact.dividends[units] <= high
        assert (high - low > 0.5) == (len(units) > 3)
    low, high = bounded.shapley_intervals.T
    assert ((low < exact.shapley) & (exact.shapley < high)).all()


def test_sampled_shapley_values_are_unbiased_and_mostly_covered():
    exact = pqeid.audit(build_plan("abcdez"), score_redundant).shapley
    passages = list("abcdez")
    family = pqeid.link(passages).family()
    plans = [pqeid.plan_audit(passages, family, max_order=2, seed=seed) for seed in range(150)]
    results = [pqeid.audit(plan, score_redundant) for plan in plans]
    np.testing.assert_allclose(np.mean([r.shapley for r in results], axis=0), exact, atol=0.02)
    low, high = np.transpose([r.shapley_intervals for r in results], (2, 0, 1))
    assert ((low <= exact + 1e-9) & (exact - 1e-9 <= high)).all(axis=1).mean() > 0.9


def test_plan_audit_selects_highest_order_within_budget():
    assert build_plan("abcde", budget=326).complete
    plan = build_plan("abcdefghij", budget=400)
    assert (plan.max_order, plan.complete) == (2, False)
    assert 101 < plan.calls <= 400


def test_plan_audit_with_allow_untested_certifies_only_fully_tested_units():
    passages, family = list("abcdef"), pqeid.Linkage(np.ones((6, 6))).family(threshold=1)
    options = {"max_order": 1, "shapley_rounds": 0}
    full = pqeid.audit(pqeid.plan_audit(passages, family, **options), score_by_hash)
    with pytest.raises(pqeid.TooManyCallsError):
        pqeid.plan_audit(passages, family, budget=16, **options)
    plan = pqeid.plan_audit(passages, family, budget=16, allow_untested=True, **options)
    partial = pqeid.audit(plan, score_by_hash)
    assert (full.plan.calls, plan.calls) == (7 + 15, 7 + 5 + 4)
    assert partial.dividends == full.dividends
    for unit in (0, 1):
        assert partial.certificates[unit,].sign == full.certificates[unit,].sign
        assert partial.certificates[unit,].interval == pytest.approx(
            full.certificates[unit,].interval
        )
    assert {partial.certificates[unit,].reason for unit in range(2, 6)} == {Abstention.UNTESTED}


@pytest.mark.parametrize("passages", [[], [""], ["a", "a"]])
def test_audit_accepts_zero_or_one_unit(passages):
    result = pqeid.audit(build_plan(passages), score_by_hash)
    assert len(result.dividends) == len(result.shapley) == len(set(passages))


def test_plan_audit_over_limit_reports_prompt_count():
    with pytest.raises(pqeid.TooManyCallsError, match="10 units to order 10 takes 9,864,101"):
        build_plan("abcdefghij")
    with pytest.raises(pqeid.TooManyCallsError, match="40 units to order 40 takes 1,099,511"):
        build_plan(map(str, range(40)), orders="fixed")
    with pytest.raises(pqeid.TooManyCallsError, match=r"about 40 for the Shapley.*limit is 3"):
        build_plan("abcde", budget=3)


@pytest.mark.parametrize(
    "options", [{"margin": -1}, {"alpha": 0}, {"score_range": (0, np.inf)}, {"bound": "tight"}]
)
def test_audit_rejects_invalid_options_before_scoring(options):
    with pytest.raises(ValueError, match="got"):
        pqeid.audit(build_plan("ab"), pytest.fail, **options)


def test_audit_rejects_invalid_scores():
    with pytest.raises(ValueError, match=r"scores\[0\] is nan"):
        pqeid.audit(build_plan("a"), lambda prompts: [np.nan, 0])
    with pytest.raises(ValueError, match="outside score_range"):
        pqeid.audit(build_plan("a"), score_redundant, score_range=(0, 1))
