"""List and count the prompts of an audit before any scorer call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pqeid.games import Orders, count_calls, iter_coalitions, resolve_max_order
from pqeid.orders import list_presentation_orders
from pqeid.partitions import Family, count_passages, map_coalition, map_units
from pqeid.passages import Passage, PassageLike, as_passages, compute_copy_key
from pqeid.shapley_sampling import count_steps, draw_steps
from pqeid.tables import Coalition, format_count, require_count

MAX_CALLS = 200_000
MAX_COMPARISONS = 2_000_000

_PassageIndices = tuple[int, ...]


class TooManyCallsError(ValueError):
    """An audit needs more prompts than its limit."""


@dataclass(frozen=True)
class Plan:
    """The prompts of an audit. Created by :func:`plan_audit` and run by :func:`audit`.

    Attributes:
        family: the groupings under test.
        max_order: the maximum coalition size; the number of units if the plan is ``complete``.
        orders: the presentation orders of each coalition, as in :func:`plan_audit`.
        prompts: distinct ordered tuples of passages, sorted so that shared prefixes are adjacent.
    """

    family: Family
    max_order: int
    orders: Orders
    prompts: tuple[tuple[Passage, ...], ...]
    # For each grouping, the prompt indices of each coalition of reference units.
    _coalition_prompts: tuple[dict[Coalition, list[int]], ...]
    # For each sampled Shapley step: the unit, and the prompt indices without and with it.
    _shapley_steps: tuple[tuple[int, int, int], ...]

    @property
    def calls(self) -> int:
        """The number of prompts."""
        return len(self.prompts)

    @property
    def complete(self) -> bool:
        """Whether every coalition of the reference grouping is evaluated."""
        return self.max_order == len(self.family.reference)

    def __repr__(self) -> str:
        return (
            f"Plan(units={len(self.family.reference)}, groupings={len(self.family.partitions)}, "
            f"max_order={self.max_order}, orders={self.orders!r}, calls={self.calls})"
        )


def plan_audit(
    passages: Iterable[PassageLike],
    family: Family,
    *,
    max_order: int | None = None,
    orders: Orders = "all",
    budget: int | None = None,
    allow_untested: bool = False,
    shapley_rounds: int = 1,
    seed: int = 0,
) -> Plan:
    """List the prompts of the contrastive game (Eqs. 1-2) for a family of groupings.

    A unit is presented as its passages without copies, sorted by text.

    Args:
        passages: strings, :class:`Passage` objects, or mappings with the same fields.
        family: the groupings of ``passages`` to test.
        max_order: the maximum coalition size; by default the number of units.
        orders: ``"all"`` presentation orders, the ``"fixed"`` order of the reference, or the
            number to sample for each coalition that has more.
        budget: the maximum number of prompts; the order is lowered until the plan fits.
        allow_untested: if order 1 exceeds the budget because of the other groupings, test them
            for as many units as fit, in index order. The other units get a dividend but no sign.
        shapley_rounds: sampling rounds for the Shapley values when the order is below the
            number of units. A round costs about ``units * (units - max_order)`` prompts, and 0
            omits the values.
        seed: the seed of the sampled orders and Shapley steps.

    Raises:
        TooManyCallsError: no plan fits the budget, or without one, the limit of 200,000 prompts.
    """
    items = as_passages(passages)
    if (covered := count_passages(family.reference)) != len(items):
        raise ValueError(f"the family groups {covered} passages, but {len(items)} were given")
    require_count(shapley_rounds, "shapley_rounds")
    require_count(seed, "seed")
    order = resolve_max_order(len(family.reference), max_order)
    limit = MAX_CALLS
    if budget is not None:
        require_count(budget, "budget", 1)
        limit = min(budget, limit)
        # Above this order, the subsets of a single coalition exceed the budget.
        order = min(order, limit.bit_length())
    while True:
        planner = _Planner(items, family, order, orders, shapley_rounds, limit, seed)
        try:
            return planner.build_plan(allow_untested=allow_untested and order == 1)
        except TooManyCallsError:
            if budget is None or order <= 1:
                raise
            order -= 1


class _Planner:
    """Collects the distinct prompts for one ``order``, up to ``limit`` of them."""

    def __init__(
        self,
        passages: tuple[Passage, ...],
        family: Family,
        order: int,
        orders: Orders,
        rounds: int,
        limit: int,
        seed: int,
    ) -> None:
        self.passages, self.family, self.seed = passages, family, seed
        self.order, self.orders, self.rounds, self.limit = order, orders, rounds, limit
        self.call_count = count_calls(len(family.reference), order, orders=orders)
        self.step_count = count_steps(len(family.reference), order, rounds)
        self.copy_keys = [compute_copy_key(passage.text) for passage in passages]
        first_indices: dict[Passage, int] = {}
        self.canonical_indices = [first_indices.setdefault(p, i) for i, p in enumerate(passages)]
        self.prompts: set[_PassageIndices] = set()
        self.prompt_cache: dict[tuple[_PassageIndices, ...], list[_PassageIndices]] = {}

    def build_plan(self, *, allow_untested: bool) -> Plan:
        # Steps can share prompts, so only a large excess of steps is rejected before counting.
        if self.call_count > self.limit or self.step_count > 4 * self.limit:
            raise self._create_limit_error()
        units = [self._deduplicate_unit(block) for block in self.family.reference]
        reference_game = {
            coalition: self._list_prompts(tuple(units[unit] for unit in coalition))
            for coalition in iter_coalitions(len(units), self.order)
        }
        steps = self._plan_shapley_steps(units)
        self.prompts.update(*reference_game.values(), *(prompts for _, *prompts in steps))
        if len(self.prompts) > self.limit:
            raise self._create_limit_error()
        games = [reference_game, *self._plan_other_games(list(reference_game), allow_untested)]
        indices = {prompt: index for index, prompt in enumerate(sorted(self.prompts))}
        return Plan(
            self.family,
            self.order,
            self.orders,
            tuple(tuple(self.passages[index] for index in prompt) for prompt in indices),
            tuple(
                {coalition: [indices[p] for p in prompts] for coalition, prompts in game.items()}
                for game in games
            ),
            tuple((unit, indices[before], indices[after]) for unit, before, after in steps),
        )

    def _plan_shapley_steps(
        self, units: list[_PassageIndices]
    ) -> list[tuple[int, _PassageIndices, _PassageIndices]]:
        names = [self._get_unit_name(unit) for unit in units]
        shuffle = self.orders != "fixed"
        return [
            (step.unit, _build_prompt(units, step.before), _build_prompt(units, step.after))
            for step in draw_steps(names, self.order, self.rounds, shuffle=shuffle, seed=self.seed)
        ]

    def _plan_other_games(
        self, coalitions: list[Coalition], allow_untested: bool
    ) -> list[dict[Coalition, list[_PassageIndices]]]:
        """Add and return the prompts of ``coalitions`` in each grouping but the reference."""
        reference, *partitions = self.family.partitions
        if len(coalitions) * len(self.family.partitions) > MAX_COMPARISONS:
            raise TooManyCallsError(
                f"{len(coalitions):,} coalitions in each of {len(self.family.partitions):,} "
                f"groupings exceed the limit of {MAX_COMPARISONS:,} comparisons; "
                "lower max_order or threshold"
            )
        mappings = [map_units(reference, partition) for partition in partitions]
        units_by_grouping = [
            [() if unit is None else self._deduplicate_unit(partition[unit]) for unit in mapping]
            for partition, mapping in zip(partitions, mappings, strict=True)
        ]
        games: list[dict[Coalition, list[_PassageIndices]]] = [{} for _ in partitions]
        for coalition in coalitions:
            # A target that fails to align in any grouping abstains, so it needs no more prompts.
            if any(map_coalition(coalition, mapping) is None for mapping in mappings):
                continue
            prompt_lists = [
                self._list_prompts(tuple(units[unit] for unit in coalition))
                for units in units_by_grouping
            ]
            new_prompts = set().union(*prompt_lists) - self.prompts
            if len(self.prompts) + len(new_prompts) <= self.limit:
                self.prompts |= new_prompts
                for game, prompts in zip(games, prompt_lists, strict=True):
                    game[coalition] = prompts
            elif not allow_untested:
                raise self._create_limit_error()
        return games

    def _list_prompts(self, units: tuple[_PassageIndices, ...]) -> list[_PassageIndices]:
        """Return one prompt for each presentation order of ``units``."""
        if units not in self.prompt_cache:
            names = [self._get_unit_name(unit) for unit in units]
            orders = list_presentation_orders(names, self.orders, self.seed)
            self.prompt_cache[units] = [_build_prompt(units, order) for order in orders]
        return self.prompt_cache[units]

    def _deduplicate_unit(self, block: _PassageIndices) -> _PassageIndices:
        """Return the passages of ``block`` without copies, sorted by text."""
        first_indices = {self.copy_keys[index]: index for index in reversed(block)}
        return tuple(self.canonical_indices[first_indices[key]] for key in sorted(first_indices))

    def _get_unit_name(self, unit: _PassageIndices) -> str:
        return "\n".join(self.copy_keys[index] for index in unit)

    def _create_limit_error(self) -> TooManyCallsError:
        parts = [f"{format_count(self.call_count)} prompts for the dividends"]
        if self.step_count:
            parts.append(f"about {format_count(self.step_count)} for the Shapley values")
        if len(self.family.partitions) > 1:
            parts.append(f"more for {len(self.family.partitions) - 1:,} other groupings")
        return TooManyCallsError(
            f"auditing {len(self.family.reference)} units to order {self.order} takes "
            f"{' and '.join(parts)}, but the limit is {self.limit:,}; "
            "lower max_order or shapley_rounds, use fewer passages, or change the budget"
        )


def _build_prompt(units: Sequence[_PassageIndices], order: Iterable[int]) -> _PassageIndices:
    return tuple(index for unit in order for index in units[unit])
