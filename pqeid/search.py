"""The search over groupings: constraints, costs, the beam and edit neighbourhoods (4.4, 4.6)."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from pqeid.partitions import (
    Family,
    Partition,
    as_partition,
    as_target,
    count_passages,
    group_by,
    map_coalition,
    map_units,
)
from pqeid.tables import Floats, require_count

Pair = tuple[int, int]

MAX_PASSAGES = 500
MAX_GROUPINGS = 20_000
DEFAULT_THRESHOLD = 3.0
DEFAULT_BEAM = 32

# Costs are sums taken in different orders, so equal ones may differ in their last bits.
_COST_DIGITS = 9


class Linkage:
    """Pairwise costs and constraints for grouping passages into units.

    A grouping's cost is the sum of the positive pair costs inside units and of the magnitudes
    of the negative pair costs across units.

    Args:
        costs: [n, n] symmetric. Negative favors merging two passages, positive separating them,
            and infinity forbids merging them except through must-links.
        must_link: pairs of indices that share a unit in every grouping.
        cannot_link: pairs of indices that share a unit in none.
        reasons: a short description of each linked or uncertain pair, for reports.
    """

    def __init__(
        self,
        costs: ArrayLike,
        *,
        must_link: Iterable[Pair] = (),
        cannot_link: Iterable[Pair] = (),
        reasons: Mapping[Pair, str] | None = None,
    ) -> None:
        matrix = np.array(costs, dtype=np.float64)
        if matrix.ndim != 2 or not np.array_equal(matrix, matrix.T) or np.isneginf(matrix).any():
            raise ValueError(
                f"costs must be a symmetric matrix without NaN or -inf, got shape {matrix.shape}"
            )
        require_passage_limit(len(matrix))
        cannot_link = list(cannot_link)
        labels = compute_must_link_labels(len(matrix), must_link, cannot_link)
        for first, second in cannot_link:
            matrix[first, second] = matrix[second, first] = math.inf
        matrix[np.equal.outer(labels, labels)] = 0.0
        self.costs: Floats = matrix
        self.reasons = dict(reasons or {})
        self._atoms = group_by(labels)

    def compute_cost(self, partition: Iterable[Iterable[int]]) -> float:
        """Return C(P) of Eq. 5, which is infinite for a grouping that violates a constraint."""
        blocks = as_partition(partition)
        if count_passages(blocks) != len(self.costs):
            raise ValueError(f"expected a grouping of {len(self.costs)} passages, got {blocks}")
        if None in map_units(self._atoms, blocks):
            return math.inf
        inside = sum(self.costs[np.ix_(b, b)].sum() for b in blocks if len(b) > 1)
        return round(float(inside - self.costs.sum(where=self.costs < 0)) / 2, _COST_DIGITS)

    def family(self, threshold: float = DEFAULT_THRESHOLD, beam: int = DEFAULT_BEAM) -> Family:
        """Return the groupings that cost at most ``threshold`` more than the cheapest.

        Keeps the ``beam`` cheapest, and besides them every single merge of the reference that
        is within the threshold, so every uncertain pair is tested. Ties go to the grouping with
        more units. The family's costs are relative to the reference.

        Args:
            threshold: the maximum cost above that of the reference.
            beam: the beam width of the search.
        """
        if not threshold >= 0:
            raise ValueError(f"threshold must not be negative, got {threshold}")
        require_count(beam, "beam", 1)
        costs_by_partition, cheapest_dropped = self._run_beam_search(threshold, beam)
        ranked = sorted(
            costs_by_partition, key=lambda blocks: (costs_by_partition[blocks], -len(blocks))
        )
        reference, best_cost = ranked[0], costs_by_partition[ranked[0]]
        excess = {
            blocks: round(costs_by_partition[blocks] - best_cost, _COST_DIGITS) for blocks in ranked
        }
        admissible = [blocks for blocks in ranked if excess[blocks] <= threshold]
        kept = {blocks: excess[blocks] for blocks in admissible[:beam]}
        merge_costs = self._compute_merge_costs(reference).round(_COST_DIGITS)
        uncertain_pairs = np.argwhere(
            np.triu(np.isfinite(merge_costs) & (merge_costs <= threshold), 1)
        )
        _require_grouping_limit(len(uncertain_pairs), "lower the threshold or add constraints")
        for first, second in uncertain_pairs.tolist():
            kept.setdefault(
                _merge_units(reference, first, second), float(merge_costs[first, second])
            )
        truncated = any(blocks not in kept for blocks in admissible) or (
            math.isfinite(cheapest_dropped) and cheapest_dropped - best_cost <= threshold
        )
        return Family(kept, kept.values(), truncated=truncated)

    def neighbourhood(
        self, reference: Iterable[Iterable[int]], target: Iterable[int], radius: int
    ) -> Family:
        """Return the groupings within ``radius`` merges or splits of ``reference``.

        Every edit respects the constraints and keeps ``target`` aligned. The family's costs
        are the numbers of edits, which is what :func:`pqeid.edit_radius` reads.

        Args:
            reference: the grouping to edit.
            target: unit indices in ``reference``.
            radius: the maximum number of edits.
        """
        require_count(radius, "radius")
        start = as_partition(reference)
        target = as_target(target, len(start))
        if math.isinf(self.compute_cost(start)):
            raise ValueError(f"the reference {start} violates a constraint")
        edits, frontier = {tuple(sorted(start)): 0}, [start]
        for distance in range(1, radius + 1):
            next_frontier = []
            for edited in (edited for blocks in frontier for edited in self._iter_edits(blocks)):
                if edited not in edits and map_coalition(target, map_units(start, edited)):
                    edits[edited] = distance
                    next_frontier.append(edited)
                    _require_grouping_limit(len(edits), "lower the radius")
            frontier = next_frontier
        return Family([start, *list(edits)[1:]], edits.values())

    def _run_beam_search(self, threshold: float, beam: int) -> tuple[dict[Partition, float], float]:
        """Return the groupings kept at any level, with costs, and the least cost dropped."""
        level = {self._atoms: (0.0, self._compute_merge_costs(self._atoms))}
        costs_by_partition, dropped = {self._atoms: 0.0}, math.inf
        # A level can return within the threshold only through a merge of negative cost.
        while any(
            cost <= min(costs_by_partition.values()) + threshold or merge_costs.min(initial=0) < 0
            for cost, merge_costs in level.values()
        ):
            children: dict[Partition, tuple[float, Floats, int, int]] = {}
            for blocks, (cost, merge_costs) in level.items():
                for first, second in _find_cheapest_pairs(merge_costs, beam + 1):
                    total = round(cost + float(merge_costs[first, second]), _COST_DIGITS)
                    child = _merge_units(blocks, first, second)
                    children.setdefault(child, (total, merge_costs, first, second))
            level = {}
            for child in sorted(children, key=lambda blocks: children[blocks][0])[: beam + 1]:
                total, merge_costs, first, second = children[child]
                if len(level) == beam:
                    dropped = min(dropped, total)
                else:
                    level[child] = (total, _update_merge_costs(merge_costs, first, second))
                    costs_by_partition[child] = total
        return costs_by_partition, dropped

    def _compute_merge_costs(self, blocks: Partition) -> Floats:
        """Return [m, m]: the cost of merging each two units, infinite on the diagonal."""
        if not blocks:
            return np.zeros((0, 0))
        order = [index for block in blocks for index in block]
        starts = np.cumsum([0, *map(len, blocks[:-1])])
        rows = np.add.reduceat(self.costs[np.ix_(order, order)], starts, axis=0)
        merge_costs: Floats = np.add.reduceat(rows, starts, axis=1)
        np.fill_diagonal(merge_costs, math.inf)
        return merge_costs

    def _iter_edits(self, blocks: Partition) -> Iterator[Partition]:
        for first, second in np.argwhere(
            np.triu(np.isfinite(self._compute_merge_costs(blocks)), 1)
        ).tolist():
            yield tuple(sorted(_merge_units(blocks, first, second)))
        for unit, block in enumerate(blocks):
            atoms = [atom for atom in self._atoms if atom[0] in block]
            _require_grouping_limit(2 ** (len(atoms) - 1), "add must-links inside large units")
            for size in range(1, len(atoms)):
                for split_atoms in combinations(atoms[1:], size):
                    part = tuple(sorted(index for atom in split_atoms for index in atom))
                    rest = tuple(index for index in block if index not in part)
                    yield tuple(sorted((*blocks[:unit], *blocks[unit + 1 :], part, rest)))


def compute_must_link_labels(
    count: int, must_link: Iterable[Pair], cannot_link: list[Pair]
) -> list[int]:
    """Label each passage with the lowest index in its must-link component.

    Raises:
        ValueError: an index is out of range, or the constraints contradict each other.
    """
    must_link = list(must_link)
    for pair in must_link + cannot_link:
        if len(pair) != 2 or not all(0 <= index < count for index in pair):
            raise ValueError(f"a constraint is a pair of positions below {count}, got {pair}")
    labels = list(range(count))
    for first, second in must_link:
        low, high = sorted((labels[first], labels[second]))
        labels = [low if label == high else label for label in labels]
    for first, second in cannot_link:
        if labels[first] == labels[second]:
            chain = [pair for pair in must_link if labels[pair[0]] == labels[first]]
            raise ValueError(
                f"contradictory constraints: passages {first} and {second} cannot link, "
                f"but the must-links {chain} join them"
            )
    return labels


def require_passage_limit(count: int) -> None:
    """Raise ``ValueError`` if ``count`` exceeds ``MAX_PASSAGES``."""
    if count > MAX_PASSAGES:
        raise ValueError(f"cannot group {count:,} passages; the limit is {MAX_PASSAGES}")


def _require_grouping_limit(count: int, advice: str) -> None:
    if count > MAX_GROUPINGS:
        raise ValueError(f"the family would have over {MAX_GROUPINGS:,} groupings; {advice}")


def _find_cheapest_pairs(merge_costs: Floats, count: int) -> list[Pair]:
    """Return up to ``count`` feasible merges, cheapest first and then in index order."""
    # Each pair appears twice in the symmetric matrix.
    rank = min(2 * count, merge_costs.size) - 1
    if rank < 0:
        return []
    limit = np.partition(merge_costs, rank, axis=None)[rank]
    cheaper = np.flatnonzero(merge_costs < limit)
    cheaper = cheaper[np.argsort(merge_costs.flat[cheaper], kind="stable")]
    tied = np.flatnonzero(merge_costs == limit)[: 2 * count if math.isfinite(limit) else 0]
    pairs = (divmod(cell, len(merge_costs)) for cell in [*cheaper.tolist(), *tied.tolist()])
    return [(first, second) for first, second in pairs if first < second][:count]


def _merge_units(blocks: Partition, first: int, second: int) -> Partition:
    joined = tuple(sorted(blocks[first] + blocks[second]))
    return (*blocks[:first], joined, *blocks[first + 1 : second], *blocks[second + 1 :])


def _update_merge_costs(merge_costs: Floats, first: int, second: int) -> Floats:
    merged = np.delete(np.delete(merge_costs, second, axis=0), second, axis=1)
    merged[first] = merged[:, first] = np.delete(merge_costs[first] + merge_costs[second], second)
    return merged
