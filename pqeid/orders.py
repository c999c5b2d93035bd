"""Presentation orders of a coalition (Eq. 1), and how a dividend varies across them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations, permutations
from math import factorial

import numpy as np
from numpy.typing import NDArray

from pqeid.games import Orders, count_orders
from pqeid.tables import Coalition, Floats


def is_enumerated(size: int, orders: Orders) -> bool:
    """Return whether every order of a coalition of this size is scored."""
    return count_orders(size, orders) == factorial(size)


def list_presentation_orders(names: Sequence[str], orders: Orders, seed: int) -> list[list[int]]:
    """Return the orders in which to show the named units, as lists of their indices.

    Enumerated orders are lexicographic. Sampled orders are drawn with replacement, as
    Hoeffding's bound requires, and independently for each coalition.
    """
    if orders == "fixed":
        return [list(range(len(names)))]
    if is_enumerated(len(names), orders):
        return [list(order) for order in permutations(range(len(names)))]
    sorted_indices, rng = create_content_rng(names, seed)
    return [
        rng.permutation(sorted_indices).tolist() for _ in range(count_orders(len(names), orders))
    ]


def create_content_rng(names: Sequence[str], seed: int) -> tuple[list[int], np.random.Generator]:
    """Return the indices sorted by name, and a generator seeded by ``seed`` and the sorted names.

    A coalition then gets the same draws in every grouping, and wherever a copy is inserted.
    """
    digest = hashlib.sha256(json.dumps(sorted(names)).encode()).digest()
    sorted_indices = sorted(range(len(names)), key=names.__getitem__)
    return sorted_indices, np.random.default_rng([seed, int.from_bytes(digest)])


def compute_dividend_by_order(target: Coalition, scores: Mapping[Coalition, Floats]) -> Floats:
    """Return [|T|!]: the dividend when all subsets follow one order of the target's units.

    Its mean is the order-averaged dividend, and its first entry the one for the given order.

    Args:
        target: the coalition T.
        scores: each subset's score in every order, lexicographically.
    """
    total = np.zeros(factorial(len(target)))
    for indices, ranks in _compute_induced_ranks(len(target)).items():
        sign = (-1) ** (len(target) - len(indices))
        total += sign * scores[tuple(target[index] for index in indices)][ranks]
    return total


@cache
def _compute_induced_ranks(size: int) -> dict[Coalition, NDArray[np.uint16]]:
    """Return for each subset the rank [size!] of the order that each full order induces on it."""
    positions = np.argsort(np.array(list(permutations(range(size)))), axis=1)
    precedes = positions[:, :, None] < positions[:, None, :]
    ranks = {}
    for count in range(size + 1):
        factorials = np.array([factorial(n) for n in range(count)], dtype=np.int64)
        for indices in combinations(range(size), count):
            subset_precedes = precedes[:, indices][:, :, indices]
            # The Lehmer code: each unit counts the smaller ones that come after it.
            digits = np.tril(subset_precedes).sum(axis=2) * factorials[subset_precedes.sum(axis=2)]
            ranks[indices] = digits.sum(axis=1).astype(np.uint16)
    return ranks
