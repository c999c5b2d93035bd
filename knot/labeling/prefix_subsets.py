"""Sample the removals of likelihood labels, so that their prompts share long prefixes."""

from collections.abc import Sequence
from random import Random

from knot.text.bm25 import argsort_descending, compute_bm25

_PROPOSAL_COUNT = 3

type Indices = tuple[int, ...]


def sample_likelihood_removals(
    response: str, texts: Sequence[str], subset_count: int, rng: Random
) -> list[Indices]:
    """Return distinct removals. The first removes no unit, and the second removes all.

    The next ones isolate the two units that are most similar to `response`. Each other one is the
    cheapest of a few random proposals, counted in the units that follow a shared prefix.

    Args:
        response: The text that is scored.
        texts: The units.
        subset_count: The number of removals, at least 2; all that exist if those are fewer.
        rng: The source of randomness.
    """
    all_units = tuple(range(len(texts)))
    best_units = argsort_descending(compute_bm25(response, texts))[:2]
    kept_sets = dict.fromkeys([all_units, ()])
    for index in best_units:
        kept_sets |= dict.fromkeys([(index,)])
    kept_sets |= dict.fromkeys([tuple(i for i in all_units if i not in best_units[:1])])
    subset_count = min(subset_count, 2 ** len(texts))

    def count_new_units(kept: Indices) -> int:
        sizes = range(len(kept) + 1)
        return len(kept) - max(n for n in sizes for other in kept_sets if other[:n] == kept[:n])

    while len(kept_sets) < subset_count:
        proposals = [
            tuple(i for i in all_units if rng.random() < 0.5) for _ in range(_PROPOSAL_COUNT)
        ]
        if unused := [kept for kept in proposals if kept not in kept_sets]:
            kept_sets[min(unused, key=count_new_units)] = None
    return [
        tuple(sorted(set(all_units).difference(kept))) for kept in list(kept_sets)[:subset_count]
    ]
