"""Split-conformal choice of the family's threshold, from questions with known provenance (4.6)."""

import math
from collections.abc import Iterable

from pqeid.bounds import require_alpha
from pqeid.partitions import as_partition
from pqeid.search import DEFAULT_BEAM, Linkage


def calibrate_threshold(
    examples: Iterable[tuple[Linkage, Iterable[Iterable[int]]]],
    alpha: float = 0.1,
    *,
    beam: int = DEFAULT_BEAM,
) -> float:
    """Return the threshold whose family has the true grouping with probability 1 - alpha.

    The guarantee is marginal, for a new question that is exchangeable with the examples and
    searched with the same beam. It covers all of that question's targets at once, so ``alpha``
    is the structural term of Eq. 14.

    Args:
        examples: each question's linkage and verified grouping. They must not have been used
            to design the costs.
        alpha: the maximum probability that a family omits the true grouping.
        beam: the beam width of the search.
    """
    require_alpha(alpha)
    scores = sorted(
        _compute_nonconformity(linkage, true_partition, beam)
        for linkage, true_partition in examples
    )
    rank = math.ceil(round((len(scores) + 1) * (1 - alpha), 9))
    if rank > len(scores):
        min_example_count = math.ceil(round(1 / alpha, 9)) - 1
        raise ValueError(
            f"alpha={alpha} needs at least {min_example_count} examples, got {len(scores)}"
        )
    if math.isinf(scores[rank - 1]):
        raise ValueError(
            f"no threshold reaches alpha={alpha}: the search misses the true grouping of "
            f"{scores.count(math.inf)} of {len(scores)} examples; increase beam or fix the costs"
        )
    return scores[rank - 1]


def _compute_nonconformity(
    linkage: Linkage, true_partition: Iterable[Iterable[int]], beam: int
) -> float:
    """Return the lowest threshold whose family contains ``true_partition``, or infinity."""
    blocks = tuple(sorted(as_partition(true_partition)))
    if math.isinf(cost := linkage.compute_cost(blocks)):
        return math.inf
    # Families grow with the threshold, and no grouping's excess cost exceeds its total cost.
    family = linkage.family(cost + 1e-6, beam)
    return dict(zip(family.partitions, family.costs, strict=True)).get(blocks, math.inf)
