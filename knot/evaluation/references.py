"""The attributors of the live checks: a random order, and those that call the teacher (C.1)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from knot.api import Knot
from knot.attribution.protocol import Attribution
from knot.attribution.shapley import average_marginal_contributions
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.labeling.session import AblationSession
from knot.records import Record
from knot.runtime.storage import create_rng
from knot.teachers.base import Teacher


class SessionProvider:
    """Opens ablation sessions. Attributors that share a provider share a record's answers."""

    def __init__(self, teacher: Teacher, matcher: AnswerMatcher) -> None:
        self._teacher, self._matcher = teacher, matcher
        self._session: AblationSession | None = None

    def open_session(self, record: Record) -> AblationSession:
        """Return the latest session if `record` is its `record`, else a new one."""
        if self._session is None or self._session.record is not record:
            self._session = AblationSession(record, self._teacher, self._matcher)
        return self._session


@dataclass(frozen=True)
class SessionAttributor(ABC):
    """The base class of the attributors that call the teacher, one record at a time."""

    sessions: SessionProvider

    @abstractmethod
    def attribute_session(self, session: AblationSession) -> Attribution:
        """Attribute `session.record`. The result's `call_count` includes cached calls."""

    def attribute_records(self, records: Sequence[Record]) -> Iterator[Attribution]:
        return map(self.attribute_session, map(self.sessions.open_session, records))


@dataclass(frozen=True)
class BudgetedKnot(SessionAttributor):
    """The estimate of `model`, corrected with at most `calls` teacher calls."""

    model: Knot
    calls: int

    def attribute_session(self, session: AblationSession) -> Attribution:
        return self.model.attribute_session(session, self.calls)


class LeaveOneOut(SessionAttributor):
    """Scores a unit 1 if its removal alone changes the answer, else 0."""

    def attribute_session(self, session: AblationSession) -> Attribution:
        unit_count = len(session.record.texts)
        scores = session.detect_changes(np.eye(unit_count, dtype=bool))
        return Attribution(scores, call_count=1 + unit_count)


def _sample_permutations(record: Record, count: int, *seed: object) -> NDArray[np.int_]:
    """The permutations of a larger `count` start with those of a smaller one."""
    rng, unit_count = create_rng(*seed, record.formatted_question), len(record.texts)
    return np.array([rng.sample(range(unit_count), unit_count) for _ in range(count)])


@dataclass(frozen=True)
class MonteCarloShapley(SessionAttributor):
    """Scores a unit by its mean marginal effect over `permutation_count` removal orders."""

    permutation_count: int
    seed: int

    def attribute_session(self, session: AblationSession) -> Attribution:
        positions = _sample_permutations(
            session.record, self.permutation_count, self.seed, "shapley"
        )
        scores = average_marginal_contributions(session.detect_changes, positions)
        return Attribution(scores, call_count=1 + positions.size)


@dataclass(frozen=True)
class RandomRanking:
    """Ranks the units in a random order that depends on `seed` and the question."""

    seed: int

    def attribute_records(self, records: Sequence[Record]) -> Iterator[Attribution]:
        for record in records:
            yield Attribution(_sample_permutations(record, 1, self.seed, "random")[0].astype(float))
