"""Table 4 and the fixed-partition audit of 6.2: the effect of grouping errors on dividends."""

from itertools import combinations, product

import numpy as np

import pqeid
from pqeid.partitions import Partition
from pqeid.reproduce.recovery import build_game, certify_with_noise
from pqeid.reproduce.report import SEED, Report, compute_rate
from pqeid.tables import Coalition, Floats, compute_coalition_sizes, count_units, to_mask

UNITS, REPLICAS, TARGET = 5, 3, (0, 1, 3)
DIVIDENDS: dict[Coalition, float] = {
    **{(0,): 0.8, (1,): 0.6, (2,): -0.4, (3,): 0.2, (4,): 0.1},
    **{(0, 1): 0.9, (1, 2): -0.5, (3, 4): 0.4, (0, 1, 3): 1.2, (1, 2, 4): -0.7},
}
# The share of the error rate that goes to wrong roots, to splits and to merges.
OPERATORS = {
    "MERGE": (0, 0, 1),
    "SPLIT": (0, 1, 0),
    "ROOT": (1, 0, 0),
    "SEM": (0, 1 / 2, 1 / 2),
    "ALL": (1 / 3, 1 / 3, 1 / 3),
}

PAPER_TABLE_4 = {
    "MERGE": (0.843, 0.179, 0.0, 0.454),
    "SPLIT": (0.766, 2.639, 5.584, 1.0),
    "ROOT": (0.775, 2.603, 5.553, 1.0),
    "SEM": (0.816, 0.986, 2.165, 0.69),
    "ALL": (0.81, 1.408, 3.077, 0.814),
}
PAPER_AUDIT = {
    "MERGE": (1.0, None, 0.581),
    "SPLIT": (1.0, None, 0.762),
    "ROOT": (1.0, None, 0.759),
    "SEM": (1.0, None, 0.629),
    "ALL": (1.0, None, 0.647),
}


def compute_table4(
    *, trials: int = 1000, seed: int = SEED + 77, error_rate: float = 0.2
) -> list[Report]:
    """Corrupt the grouping of 15 replicas of five units, then decompose and certify on it."""
    if not 0 <= error_rate <= 1:
        raise ValueError(f"error_rate must lie between 0 and 1, got {error_rate}")
    rng = np.random.default_rng(seed)
    true_game = build_game(DIVIDENDS)
    true_mass = _compute_mass_by_order(pqeid.mobius(true_game))
    # A unit is present once any of its replicas is.
    passage_game = pqeid.tabulate(
        lambda kept: true_game[kept.reshape(-1, UNITS, REPLICAS).any(2) @ (1 << np.arange(UNITS))],
        UNITS * REPLICAS,
    )
    error_rows, audit_rows = {}, {}
    for name, shares in OPERATORS.items():
        measures, counts = [], np.zeros(4)
        for _ in range(trials):
            grouping = _sample_noisy_grouping(rng, *(share * error_rate for share in shares))
            contents = [{position // REPLICAS for position in block} for block in grouping]
            game = pqeid.quotient(passage_game, grouping)
            dividends = pqeid.mobius(game)
            distortion = (
                np.abs(_compute_mass_by_order(dividends) - true_mass).sum() / true_mass.sum()
            )
            target_units = [true_units & set(TARGET) for true_units in contents]
            identifiable = all({unit} in target_units for unit in TARGET)
            measures.append(
                (
                    _compute_pairwise_f1(grouping),
                    distortion,
                    _compute_overlap_mass(dividends, contents),
                    identifiable,
                )
            )
            counts += _audit_triples(game, dividends, contents, rng)
        error_rows[name] = np.mean(measures, axis=0).tolist()
        audit_rows[name] = [compute_rate(correct_count, counts[0]) for correct_count in counts[1:]]
    is_paper_rate = error_rate == 0.2
    return [
        Report(
            f"Table 4: grouping errors at a rate of {error_rate:g}",
            ("partition F1", "order-mass distortion", "overlap mass", "triple identifiable"),
            error_rows,
            PAPER_TABLE_4 if is_paper_rate else {},
        ),
        Report(
            "Section 6.2: third-order signs certified on the wrong grouping alone",
            ("right for that grouping", "holds a true triple", "is a true triple"),
            audit_rows,
            PAPER_AUDIT if is_paper_rate else {},
        ),
    ]


def _sample_noisy_grouping(
    rng: np.random.Generator, root: float, split: float, merge: float
) -> Partition:
    """Return the units that equal claims and roots give, after errors at these rates."""
    claims = np.repeat(np.arange(UNITS), REPLICAS)
    count = len(claims)
    roots = (claims + (rng.random(count) < root) * rng.integers(1, UNITS, count)) % UNITS
    keys = np.where(rng.random(count) < split, -1 - np.arange(count), claims * UNITS + roots)
    for unit in np.flatnonzero(rng.random(UNITS) < merge):
        other = (unit + rng.integers(1, UNITS)) % UNITS
        keys[keys == keys[unit * REPLICAS]] = keys[other * REPLICAS]
    return pqeid.group_by(keys.tolist())


def _compute_pairwise_f1(grouping: Partition) -> float:
    pairs = [pair for block in grouping for pair in combinations(block, 2)]
    correct_count = sum(first // REPLICAS == second // REPLICAS for first, second in pairs)
    return 2 * correct_count / (len(pairs) + UNITS * REPLICAS * (REPLICAS - 1) / 2)


def _compute_mass_by_order(dividends: Floats) -> Floats:
    sizes = compute_coalition_sizes(count_units(dividends))
    return np.bincount(sizes, np.abs(dividends), UNITS * REPLICAS + 1).astype(np.float64)


def _compute_overlap_mass(dividends: Floats, contents: list[set[int]]) -> float:
    """Return the mass of the coalitions that contain two blocks with replicas of one unit."""
    masks = np.arange(len(dividends))
    block_masks = (
        to_mask(b for b, true_units in enumerate(contents) if u in true_units) for u in range(UNITS)
    )
    has_duplicate = np.any([np.bitwise_count(masks & blocks) > 1 for blocks in block_masks], axis=0)
    return float(np.abs(dividends[has_duplicate]).sum())


def _audit_triples(
    game: Floats, dividends: Floats, contents: list[set[int]], rng: np.random.Generator
) -> tuple[int, int, int, int]:
    """Count the certified triples, then those that are correct by each of three criteria."""
    certificates = certify_with_noise(game, rng, list(combinations(range(len(contents)), 3)))
    signs = {triple: c.sign for triple, c in certificates.items() if c.sign}
    consistent_count = sum(
        sign * dividends[to_mask(triple)] > 1e-9 for triple, sign in signs.items()
    )
    true_triples = [
        triple
        for triple, sign in signs.items()
        if any(
            sign * DIVIDENDS.get(tuple(sorted(units)), 0) > 0
            for units in product(*(contents[block] for block in triple))
        )
    ]
    unmixed_count = sum(
        all(len(contents[block]) == 1 for block in triple) for triple in true_triples
    )
    return len(signs), consistent_count, len(true_triples), unmixed_count
