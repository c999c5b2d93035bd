"""Sample the subsets to remove with the seven strategies of Table 7.

The strategies use the question and the units, and never an answer.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, cycle
from random import Random

from knot.records import Unit
from knot.text.bm25 import argsort_descending, compute_bm25
from knot.text.tokenization import extract_keywords

type Proposals = Iterator[Sequence[int]]

_MAX_ATTEMPTS = 20


def _compute_discriminative_scores(question: str, texts: Sequence[str]) -> list[float]:
    """Score each unit by the question words that few other units have."""
    question_words = set(extract_keywords(question))
    shared_words = [sorted(question_words.intersection(extract_keywords(text))) for text in texts]
    unit_counts = Counter(word for words in shared_words for word in words)
    return [sum(unit_counts[word] ** -2 for word in words) for words in shared_words]


def _generate_mixed_subsets(
    units: Sequence[Unit], by_relevance: Sequence[int], rng: Random
) -> Proposals:
    """Take one unit from each source, the best ones first. With one source, from each third."""
    indices_by_origin = defaultdict(list)
    for i in by_relevance:
        indices_by_origin[units[i].origin].append(i)
    groups = list(indices_by_origin.values())
    if len(groups) == 1:
        group_size = -(-len(units) // 3)
        groups = [list(by_relevance[i : i + group_size]) for i in range(0, len(units), group_size)]
    yield [group[0] for group in groups]
    while True:
        yield [rng.choice(group) for group in groups]


def _create_strategies(question: str, units: Sequence[Unit], rng: Random) -> dict[str, Proposals]:
    unit_count = len(units)
    texts = [unit.text for unit in units]
    by_relevance = argsort_descending(compute_bm25(question, texts))
    by_discrimination = argsort_descending(_compute_discriminative_scores(question, texts))
    controls = sorted(by_relevance, key=lambda i: units[i].origin == "reasoning")[::-1]
    large_sizes = range((unit_count + 1) // 2, max(unit_count, 2))
    return {
        "top_relevance": (by_relevance[:k] for k in range(1, unit_count + 1, 2)),
        "top_discriminative": iter(
            [
                *([i] for i in by_discrimination[:2]),
                *(by_discrimination[:k] for k in range(2, unit_count + 1)),
            ]
        ),
        "random_pair": (rng.sample(range(unit_count), min(2, unit_count)) for _ in count()),
        "large_random": (rng.sample(range(unit_count), rng.choice(large_sizes)) for _ in count()),
        "mixed_source": _generate_mixed_subsets(units, by_relevance, rng),
        "background_control": ([i] for i in controls),
        "complement": (by_relevance[k:] for k in (2, 1, *range(3, unit_count))),
    }


def sample_subsets(
    question: str, units: Sequence[Unit], subset_count: int, rng: Random
) -> dict[tuple[int, ...], str]:
    """Return distinct, non-empty removals, each with its strategy. Strategies run round-robin.

    Args:
        question: The question, for ranking the units by relevance.
        units: The units to remove from.
        subset_count: The number of removals; all that exist if those are fewer.
        rng: The source of randomness.
    """
    unit_count = len(units)
    subset_count = min(subset_count, 2**unit_count - 1)
    subsets: dict[tuple[int, ...], str] = {}
    if subset_count == 0:
        return subsets
    strategies = _create_strategies(question, units, rng)
    failure_count = 0
    for name, proposals in cycle(strategies.items()):
        if len(subsets) == subset_count:
            break
        if failure_count > len(strategies):  # With few units, every strategy can be exhausted.
            name, proposals = (
                "large_random",
                iter([rng.sample(range(unit_count), rng.randint(1, unit_count))]),
            )
        failure_count += 1
        for _, proposal in zip(range(_MAX_ATTEMPTS), proposals, strict=False):
            if (subset := tuple(sorted(proposal))) and subset not in subsets:
                subsets[subset], failure_count = name, 0
                break
    return subsets
