"""Groupings of passages into units: families, weights and alignment (Eqs. 5-7)."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pqeid.tables import Coalition, Floats, as_table, count_units, to_mask

Partition = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, init=False)
class Family:
    """Admissible groupings of the same passages. The first is the reference.

    A grouping is a tuple of units, and a unit a tuple of passage indices. A target is a tuple
    of indices of units in the reference.

    Attributes:
        partitions: the groupings.
        costs: each grouping's inconsistency cost, C(P) in Eq. 5.
        truncated: the search found more groupings within its threshold than the beam width.
    """

    partitions: tuple[Partition, ...]
    costs: tuple[float, ...]
    truncated: bool

    def __init__(
        self,
        partitions: Iterable[Iterable[Iterable[int]]],
        costs: Iterable[float] | None = None,
        *,
        truncated: bool = False,
    ) -> None:
        validated = tuple(as_partition(partition) for partition in partitions)
        if not validated:
            raise ValueError("a family needs at least one grouping")
        counts = {count_passages(partition) for partition in validated}
        if len(counts) > 1:
            raise ValueError(f"the groupings cover different numbers of passages: {sorted(counts)}")
        cost_values = (0.0,) * len(validated) if costs is None else tuple(map(float, costs))
        if len(cost_values) != len(validated) or not all(map(math.isfinite, cost_values)):
            raise ValueError(f"expected {len(validated)} finite costs, got {cost_values}")
        object.__setattr__(self, "partitions", validated)
        object.__setattr__(self, "costs", cost_values)
        object.__setattr__(self, "truncated", truncated)

    @property
    def reference(self) -> Partition:
        """The grouping whose unit indices identify the targets."""
        return self.partitions[0]

    def weights(self, tau: float = 1.0) -> Floats:
        """Return the weights [groupings] of Eq. 5 at inverse temperature ``tau``.

        They are normalized scores, not probabilities.
        """
        if not 0 <= tau < math.inf:
            raise ValueError(f"tau must be finite and not negative, got {tau}")
        weights: Floats = np.exp(-tau * (np.array(self.costs) - min(self.costs)))
        weights /= weights.sum()
        return weights

    def align(self, target: Iterable[int]) -> list[Coalition | None]:
        """Return the units of ``target`` in each grouping, or None where it has none (Eq. 6).

        Each unit maps to the unit that contains all its passages. The result is None if a unit
        splits or two units merge.
        """
        target = as_target(target, len(self.reference))
        return [
            map_coalition(target, map_units(self.reference, other)) for other in self.partitions
        ]

    def preservation(self, target: Iterable[int], tau: float = 1.0) -> float:
        """Return the sum of ``weights(tau)`` over the groupings where ``target`` aligns (Eq. 7)."""
        return float(self.weights(tau)[[units is not None for units in self.align(target)]].sum())


def group_by(keys: Iterable[Hashable]) -> Partition:
    """Return the grouping that merges passages with equal ``keys``; None equals no key."""
    blocks: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        blocks.setdefault(object() if key is None else key, []).append(index)
    return tuple(map(tuple, blocks.values()))


def quotient(values: ArrayLike, partition: Iterable[Iterable[int]]) -> Floats:
    """Return the game over units [2**m], in which a coalition is the union of its passages.

    Args:
        values: the game over passages [2**n].
        partition: the passage indices of each unit.
    """
    table, blocks = as_table(values), as_partition(partition)
    if count_passages(blocks) != count_units(table):
        raise ValueError(
            f"the grouping has {count_passages(blocks)} passages, the table {count_units(table)}"
        )
    masks = np.zeros(1, dtype=np.int64)
    for block in blocks:
        masks = np.concatenate([masks, masks | to_mask(block)])
    return table[masks]


def as_partition(blocks: Iterable[Iterable[int]]) -> Partition:
    """Return a validated grouping, with its units in the order given."""
    partition = tuple(tuple(sorted(map(int, block))) for block in blocks)
    members = sorted(index for block in partition for index in block)
    if members != list(range(len(members))) or not all(partition):
        raise ValueError(
            f"a grouping must list each passage index once, in non-empty units, got {partition}"
        )
    return partition


def as_target(target: Iterable[int], unit_count: int) -> Coalition:
    """Return a validated, sorted target."""
    members = tuple(sorted(map(int, target)))
    if (
        not members
        or len(set(members)) < len(members)
        or members[0] < 0
        or members[-1] >= unit_count
    ):
        raise ValueError(
            f"a target must be one or more different units below {unit_count}, got {members}"
        )
    return members


def count_passages(partition: Partition) -> int:
    """Return how many passages a grouping covers."""
    return sum(map(len, partition))


def map_units(reference: Partition, other: Partition) -> list[int | None]:
    """Return, for each reference unit, the unit of ``other`` that contains it, or None."""
    unit_by_passage = {index: unit for unit, block in enumerate(other) for index in block}
    unit_sets = [{unit_by_passage[index] for index in block} for block in reference]
    return [units.pop() if len(units) == 1 else None for units in unit_sets]


def map_coalition(target: Coalition, mapping: Sequence[int | None]) -> Coalition | None:
    """Return the target under a :func:`map_units`, or None if its units split or merge."""
    units = {mapped for unit in target if (mapped := mapping[unit]) is not None}
    return tuple(sorted(units)) if len(units) == len(target) else None
