"""The interface and the result type that all attribution methods share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from knot.errors import KnotError
from knot.records import Floats, Mask, Record

# Maps a removal mask [subsets, units] to the sensitivity of each subset, [subsets] in [0, 1].
Game = Callable[[Mask], Floats]


class TabularGame:
    """A game with precomputed values. Without `fallback` it can be pickled.

    Args:
        removed: [subsets, units] mask of the precomputed removals.
        values: [subsets] sensitivity of each of them.
        fallback: game that evaluates masks with other removals.
    """

    def __init__(self, removed: Mask, values: Floats, fallback: Game | None = None) -> None:
        self._values = dict(zip(map(bytes, removed), values.tolist(), strict=True))
        self._fallback = fallback

    def __call__(self, removed: Mask) -> Floats:
        keys = list(map(bytes, removed))
        if self._fallback and not all(key in self._values for key in keys):
            return self._fallback(removed)
        return np.array([self._values[key] for key in keys], dtype=np.float64)


# Not frozen, because `Trainer.predict` assigns to the fields of the dataclasses that it returns.
@dataclass(eq=False)
class Attribution:
    """The result of one attribution method for one record.

    Attributes:
        scores: [units], higher where the answer depends more on the unit. A list is converted.
        game: predicts the sensitivity of removals; None if the method only scores units.
        call_count: teacher calls that the method made, cached ones included.
        teacher_response: the teacher's answer with all units, if the method requested it.
        has_answer_changed: whether any removal changed that answer; None if none was sent.
        has_failed: the method gave no result, and `scores` is all zero.
    """

    scores: Floats
    game: Game | None = None
    call_count: int = 0
    teacher_response: str | None = None
    has_answer_changed: bool | None = None
    has_failed: bool = False

    def __post_init__(self) -> None:
        self.scores = np.asarray(self.scores, dtype=np.float64)

    def predict_sensitivity(self, removed: Mask) -> Floats:
        """Return the predicted sensitivity of each row of the [subsets, units] mask `removed`."""
        if self.game is None:
            raise KnotError("this attribution has unit scores only; its game is None")
        return self.game(removed)

    def tabulate_game(self, removed: Mask) -> Attribution:
        """Return a picklable copy whose game is precomputed for the rows of `removed` only."""
        return replace(self, game=self.game and TabularGame(removed, self.game(removed)))


class Attributor(Protocol):
    """An attribution method: Knot, a fitted baseline, or a reference that calls the teacher."""

    def attribute_records(self, records: Sequence[Record], /) -> Iterable[Attribution]:
        """Return one attribution for each of `records`, in order."""


class Baseline(Protocol):
    """An attribution method that is fitted on labeled records before it is evaluated."""

    @property
    def name(self) -> str:
        """The method's key in `metrics.json` and its row in the tables."""

    def fit(self, train_records: Sequence[Record], dev_records: Sequence[Record], /) -> Attributor:
        """Return the attributor, trained on `train_records` and tuned on `dev_records`."""
