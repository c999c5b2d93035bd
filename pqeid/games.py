"""Evaluate a game given as a batched callable, and count its calls (Eqs. 15-16)."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, combinations
from math import comb, factorial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pqeid.tables import (
    Coalition,
    Floats,
    as_table,
    count_units,
    require_count,
    require_finite,
    require_memory,
    to_mask,
)
from pqeid.transform import compute_truncated_subset_sums

Game = Callable[[NDArray[np.bool_]], ArrayLike]
Orders = Literal["all", "fixed"] | int

_BYTES_PER_DIVIDEND = 200


def count_coalitions(units: int, max_order: int | None = None) -> int:
    """Return the number of coalitions, including the empty one (Eq. 15).

    Args:
        units: the number of units.
        max_order: the maximum coalition size; by default ``units``.
    """
    return count_calls(units, max_order, orders="fixed")


def count_calls(
    units: int, max_order: int | None = None, *, orders: Orders = "all", repeats: int = 1
) -> int:
    """Return the number of scorer calls for one grouping (Eq. 16).

    Args:
        units: the number of units.
        max_order: the maximum coalition size; by default ``units``.
        orders: presentation orders per coalition: ``"all"``, ``"fixed"``, or a maximum number.
        repeats: calls per order, such as 2 for two answer positions.
    """
    require_count(repeats, "repeats", 1)
    sizes = range(resolve_max_order(units, max_order) + 1)
    return repeats * sum(comb(units, size) * count_orders(size, orders) for size in sizes)


def tabulate(game: Game, units: int, *, batch_size: int = 4096) -> Floats:
    """Evaluate every coalition once and return the table [2**units].

    Args:
        game: maps ``kept``, a bool array [coalitions, units], to scores [coalitions].
        units: the number of units.
        batch_size: the maximum number of coalitions per call of ``game``.
    """
    require_count(units, "units")
    require_count(batch_size, "batch_size", 1)
    # Memory for the table and for one transform of it.
    require_memory(16 << int(units), f"a game of {units} units")
    table = np.empty(1 << units)
    for start in range(0, len(table), batch_size):
        masks = np.arange(start, min(start + batch_size, len(table)))
        kept = (masks[:, None] >> np.arange(units) & 1).astype(np.bool_)
        table[start : start + batch_size] = as_scores(game(kept), len(kept))
    return table


def dividends(
    game: Game | ArrayLike, units: int, max_order: int, *, batch_size: int = 4096
) -> dict[Coalition, float]:
    """Return the exact dividends of 1 to ``max_order`` units, evaluating no larger coalition.

    Args:
        game: a table [2**units], or a callable as for :func:`tabulate`.
        units: the number of units.
        max_order: the maximum coalition size.
        batch_size: the maximum number of coalitions per call of ``game``.
    """
    require_count(batch_size, "batch_size", 1)
    count = count_coalitions(units, max_order)
    require_memory(
        count * _BYTES_PER_DIVIDEND * (1 + resolve_max_order(units, max_order)),
        f"a game of {units} units to order {max_order}",
    )
    coalitions = list(iter_coalitions(units, max_order))
    if callable(game):
        batches = (coalitions[start : start + batch_size] for start in range(0, count, batch_size))
        scores = np.concatenate(
            [as_scores(game(_build_kept_mask(b, units)), len(b)) for b in batches]
        )
    else:
        table = as_table(game)
        if count_units(table) != units:
            raise ValueError(f"units is {units}, but the table has {count_units(table)}")
        scores = table[[to_mask(coalition) for coalition in coalitions]]
    result = compute_truncated_subset_sums(dict(zip(coalitions, scores.tolist(), strict=True)), -1)
    del result[()]
    return result


def iter_coalitions(unit_count: int, max_order: int | None) -> Iterator[Coalition]:
    """Yield the coalitions of at most ``max_order`` units, smallest first."""
    sizes = range(resolve_max_order(unit_count, max_order) + 1)
    return chain.from_iterable(combinations(range(unit_count), size) for size in sizes)


def resolve_max_order(unit_count: int, max_order: int | None) -> int:
    """Return the size of the largest coalition that is evaluated."""
    require_count(unit_count, "units")
    if max_order is None:
        return unit_count
    require_count(max_order, "max_order", min(unit_count, 1))
    return min(unit_count, max_order)


def count_orders(size: int, orders: Orders) -> int:
    """Return how many presentation orders a coalition of this size gets."""
    if orders == "all":
        return factorial(size)
    if orders == "fixed":
        return 1
    if isinstance(orders, str):
        raise ValueError(f"orders must be 'all', 'fixed' or a number, got {orders!r}")
    require_count(orders, "orders", 1)
    return min(orders, factorial(size))


def as_scores(scores: ArrayLike, count: int) -> Floats:
    """Return ``scores`` as a validated float64 array [count]."""
    array = np.asarray(scores, dtype=np.float64)
    if array.shape != (count,):
        raise ValueError(f"expected {count} scores, one for each input, got shape {array.shape}")
    require_finite(array, "scores")
    return array


def _build_kept_mask(batch: Sequence[Coalition], unit_count: int) -> NDArray[np.bool_]:
    kept = np.zeros((len(batch), unit_count), dtype=np.bool_)
    rows = np.repeat(np.arange(len(batch)), [len(coalition) for coalition in batch])
    kept[rows, np.fromiter(chain.from_iterable(batch), dtype=np.intp)] = True
    return kept
