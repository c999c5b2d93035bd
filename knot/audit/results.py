"""The typed result of an audit. Its fields are those of a line of `audit.jsonl`."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

import pqeid
from knot.records import Record
from pqeid.transform import compute_truncated_subset_sums

AUDIT_FORMAT = 1

Interval = tuple[float, float]


class Game(StrEnum):
    """What the values of an audit measure."""

    ANSWERS = pqeid.Audit.game
    STATEMENT = "log-likelihood of each statement over kept units"
    RESPONSE = "log-likelihood of the whole response over kept units"
    DENIAL = "log-odds of each statement against its denial over kept units"


LIKELIHOOD_GAMES = (Game.STATEMENT, Game.RESPONSE)


class Finding(StrEnum):
    """The role of a unit or of a set of units, derived from certified signs."""

    CARRIES = "carries"
    LEANS = "leans"
    TOGETHER = "together"
    REPEAT = "repeat"
    REINFORCE = "reinforce"
    OPPOSE = "oppose"
    INTERACT = "interact"


class TeacherAbstention(StrEnum):
    """A reason for no sign that concerns the teacher. `pqeid.Abstention` has the others."""

    LOW_LETTER_PROBABILITY = "the model gives almost no probability to either option letter"


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class AuditedPassage(_FrozenModel):
    """A passage of the record. `id` is the caller's id for it."""

    text: str
    source: str | None
    id: str | None = None


class EvidenceUnit(_FrozenModel):
    """The indices of the passages that count as one piece of evidence."""

    passages: tuple[int, ...]


class PassageLink(_FrozenModel):
    """Two passages that are one unit (`merged`) or may be, and the reason."""

    passages: tuple[int, int]
    merged: bool
    reason: str


class Dividend(_FrozenModel):
    """What a set of units adds to the value of the game beyond all its subsets.

    Attributes:
        units: Indices into `AuditResult.units`.
        value: The dividend, averaged over presentation orders.
        sign: 1 or -1 if certified, otherwise None.
        reason: Why there is no sign.
        finding: The role of the set, if certified signs establish one.
        across_groupings: The range over the tested groupings; None if one was not compared.
        across_orders: The range over presentation orders.
    """

    units: tuple[int, ...]
    value: float
    sign: int | None
    reason: pqeid.Abstention | TeacherAbstention | None
    finding: Finding | None
    across_groupings: Interval | None
    across_orders: Interval


class StatementAudit(_FrozenModel):
    """The audit of one statement. The other fields are as in `AuditResult`, with its `units`.

    Attributes:
        start: The character offset of the statement in `AuditResult.response`.
        end: The character offset of its end.
        text: `response[start:end]`.
        answers: The text that it asserts, followed by its denial if the game has one.
    """

    start: int
    end: int
    text: str
    answers: tuple[str, ...]
    game: str
    margin: float
    baseline: float
    dividends: list[Dividend]
    shapley: list[float] | None
    shapley_intervals: list[Interval] | None
    interaction_mass: float
    interaction_mass_given_order: float


class AuditResult(_FrozenModel):
    """The audit of one record. With `statements`, the measured fields are those of their sum.

    Attributes:
        id: The record's id.
        question: The record's question.
        skipped: Why the record was not audited. If set, the measured fields are empty or NaN.
        answers: The two candidate answers. Positive log-odds favor the first. For a response of a
            sentence or more: the text that it asserts, and its denial if the game has one.
        game: What the values measure: a value of `Game`.
        condition: The assumption behind every certified sign.
        passages: The record's passages, in their given order.
        units: The reference grouping of `passages`.
        links: The pairs of passages that are one unit or may be.
        groupings: The number of groupings tested.
        groupings_truncated: Whether the search found more groupings than were tested.
        exact: Whether every set of units was scored.
        max_order: The maximum number of units in a dividend.
        margin: The magnitude that a dividend must exceed to get a sign.
        baseline: The value of the game with no passage.
        dividends: One for each scored set, smallest sets first.
        shapley: One value per unit, sampled unless `exact`; None if the budget excluded them.
        shapley_intervals: Simultaneous 95% intervals of `shapley`.
        interaction_mass: The share of absolute dividends on two or more units.
        interaction_mass_given_order: The same share without averaging over orders.
        response: The audited response, if it has a sentence or more.
        statements: The audit of each claim of `response`, unless only the whole was scored.
        calls: The number of teacher calls, counted as if nothing were cached.
        teacher: The teacher's model, settings and prompt.
        format_version: The version of this format.
    """

    id: str | None
    question: str
    skipped: str | None = None
    answers: tuple[str, ...] = ()
    game: str = pqeid.Audit.game
    condition: str = pqeid.CONDITION
    passages: list[AuditedPassage] = []
    units: list[EvidenceUnit]
    links: list[PassageLink] = []
    groupings: int = 0
    groupings_truncated: bool = False
    exact: bool = False
    max_order: int = 0
    margin: float = math.nan
    baseline: float = math.nan
    dividends: list[Dividend]
    shapley: list[float] | None
    shapley_intervals: list[Interval] | None = None
    interaction_mass: float = math.nan
    interaction_mass_given_order: float = math.nan
    response: str | None = None
    statements: list[StatementAudit] = []
    calls: int
    teacher: dict[str, Any] = {}
    format_version: int

    @classmethod
    def from_skipped_record(cls, record: Record, reason: str) -> Self:
        """Return the result for a `record` that was not audited because of `reason`."""
        return cls(
            id=record.id,
            question=record.question,
            skipped=reason,
            units=[],
            dividends=[],
            shapley=[],
            calls=0,
            format_version=AUDIT_FORMAT,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a line of `audit.jsonl`. `model_validate` is the inverse."""
        return self.model_dump(mode="json", exclude_unset=True)

    @property
    def game_audits(self) -> Sequence[GameAudit]:
        """The audits that have findings to report: `statements`, or else this result."""
        return self.statements or [self]

    @property
    def has_letter_replies(self) -> bool:
        """Whether the teacher replies with an option letter for at least one set of units."""
        return any(
            dividend.reason is not TeacherAbstention.LOW_LETTER_PROBABILITY
            for audit in self.game_audits
            for dividend in audit.dividends
        )

    @property
    def has_preference_change(self) -> bool:
        """Whether any scored set of units makes the teacher's preference differ from `baseline`.

        A preference is the first answer, the second, or neither if within `margin`. In a
        log-likelihood game, it is a change if a set adds more than `margin` to some statement.
        """
        return any(map(_has_preference_change, self.game_audits))

    def describe_warning(self) -> str | None:
        """Return a sentence that says why the audit attributes the answer to no passage, if so."""
        if self.skipped is not None:
            return None
        if not self.has_letter_replies:
            return (
                "The model does not reply with an option letter, so no sign is certified; use a "
                "model or teacher.prompt that gives the letter first, without reasoning."
            )
        if not self.has_preference_change:
            scope = "" if self.exact else f" (sets up to size {self.max_order})"
            if self.game in LIKELIHOOD_GAMES:
                return f"No passage or set of passages made the response more probable{scope}."
            return f"No passage or set of passages changed the model's preferred answer{scope}."
        return None


GameAudit = AuditResult | StatementAudit


def _has_preference_change(audit: GameAudit) -> bool:
    def get_preference(log_odds: float) -> float:
        return math.copysign(1, log_odds) if abs(log_odds) > audit.margin else 0

    values = {dividend.units: dividend.value for dividend in audit.dividends}
    effects = compute_truncated_subset_sums({(): 0.0} | values, 1).values()
    if audit.game in LIKELIHOOD_GAMES:
        return max(effects) > audit.margin
    return any(
        abs(effect) > audit.margin
        and get_preference(audit.baseline + effect) != get_preference(audit.baseline)
        for effect in effects
    )
