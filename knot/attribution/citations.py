"""Cite the units that a statement depends on, grouped into alternatives and joint sources."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from knot.attribution.quotes import Quote, StemWeights, sum_weights
from knot.records import Floats, Unit

# A statement has no citation unless its best unit's quote has this fraction of the weight of its
# words, and that unit with its alternatives has this score.
_MIN_QUOTE_OVERLAP, _MIN_GROUP_SCORE = 0.25, 0.12
# A unit with this score is cited even if it adds no word, as the first of two hops does.
_DECISIVE_SCORE = 0.25
# A unit is an alternative if its quote has this fraction of the weight that another supplies, and
# all of its numbers. The second fraction applies to a unit with a score of `_MIN_GROUP_SCORE`.
_MIN_ALTERNATIVE_OVERLAP, _MIN_SCORED_OVERLAP = 0.7, 0.5
# A joint source needs this score, and adds this fraction of the weight of the statement's words.
_MIN_JOINT_SCORE, _MIN_JOINT_GAIN = 0.1, 0.15

Relation = Literal["sole", "alternative", "joint"]


@dataclass(frozen=True)
class Citation:
    """A unit that a statement depends on.

    Attributes:
        unit_index: its index in the record's units.
        unit_id: the caller's id for it, or None.
        source: its `source`, or None.
        start: the character offset of the quote in the unit's text.
        end: the character offset of the quote's end.
        quote: `text[start:end]`.
        score: the unit's score for the statement.
        group: citations of one group are alternatives, and all groups are needed jointly.
        relation: `alternative` if its group has another citation; otherwise `joint` if there is
            another group, and else `sole`.
    """

    unit_index: int
    unit_id: str | None
    source: str | None
    start: int
    end: int
    quote: str
    score: float
    group: int
    relation: Relation

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return asdict(self)


def _can_replace(quote: Quote, score: float, stems: frozenset[str], weights: StemWeights) -> bool:
    """Return whether a unit with `quote` and `score` is an alternative source of `stems`."""
    if any(stem[-1:].isdigit() for stem in stems - quote.stems):
        return False
    min_overlap = _MIN_SCORED_OVERLAP if score >= _MIN_GROUP_SCORE else _MIN_ALTERNATIVE_OVERLAP
    return sum_weights(weights, stems & quote.stems) > min_overlap * sum_weights(weights, stems)


def group_units(
    scores: Floats, quotes: Mapping[int, Quote], weights: StemWeights
) -> list[list[int]]:
    """Return the groups of alternative units that a statement needs jointly, the best first.

    Args:
        scores: [units], the statement's scores.
        quotes: the quote of each candidate unit, by descending score.
        weights: the weight of each stem of the statement.
    """
    total_weight = sum(weights.values())
    min_gain = _MIN_JOINT_GAIN * total_weight
    groups: list[tuple[frozenset[str], list[int]]] = []  # The stems that a group supplies.
    for index, quote in quotes.items():
        new_stems = quote.stems.difference(*(stems for stems, _ in groups))
        adds_words = (
            scores[index] >= _MIN_JOINT_SCORE and sum_weights(weights, new_stems) > min_gain
        )
        replaced = [m for stems, m in groups if _can_replace(quote, scores[index], stems, weights)]
        if replaced and not adds_words:
            replaced[0].append(index)
        elif adds_words or scores[index] >= _DECISIVE_SCORE or not groups:
            groups.append((new_stems, [index]))
    for stems, members in groups[:1]:
        has_words = sum_weights(weights, stems) >= _MIN_QUOTE_OVERLAP * total_weight
        if scores[members].sum() < (_MIN_GROUP_SCORE if has_words else _DECISIVE_SCORE):
            return []
    return [members for _, members in groups]


def create_citations(
    groups: Sequence[Sequence[int]],
    scores: Floats,
    quotes: Mapping[int, Quote],
    units: Sequence[Unit],
    unit_ids: Sequence[str | None] | None,
) -> list[Citation]:
    """Return a citation for each unit of `groups`, which `group_units` returned."""
    single_relation: Relation = "joint" if len(groups) > 1 else "sole"
    return [
        Citation(
            unit_index=index,
            unit_id=unit_ids[index] if unit_ids else None,
            source=units[index].source,
            start=quotes[index].start,
            end=quotes[index].end,
            quote=units[index].text[quotes[index].start : quotes[index].end],
            score=float(scores[index]),
            group=group,
            relation="alternative" if len(members) > 1 else single_relation,
        )
        for group, members in enumerate(groups)
        for index in members
    ]
