"""The baselines that make no teacher calls (4.1), built in or supplied by the user."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self, get_args

import numpy as np

from knot.attribution.protocol import Attribution, Attributor, Baseline, Game
from knot.config import BaselineName
from knot.errors import KnotError
from knot.evaluation.calibration import ScoreCalibrator
from knot.evaluation.regression import create_regression_baselines
from knot.features.extractor import FeatureExtractor
from knot.features.response import find_units_with_response
from knot.records import Floats, Mask, Record
from knot.results import BUNDLED_MODEL_NAME, HIDDEN_RESPONSE_NAME, INITIAL_MODEL_NAME, MODEL_NAME
from knot.runtime.progress import iter_with_progress
from knot.text.bm25 import compute_bm25

BUILTIN_NAMES: tuple[str, ...] = get_args(BaselineName)


class BM25Baseline:
    """Scores each unit by its BM25 relevance to the question."""

    name = "BM25"

    def fit(self, train_records: Sequence[Record], dev_records: Sequence[Record]) -> Self:
        return self

    def attribute_records(self, records: Sequence[Record]) -> Iterator[Attribution]:
        for record in records:
            yield Attribution(np.array(compute_bm25(record.formatted_question, record.texts)))


def _predict_all_removed(units: Mask, removed: Mask) -> Floats:
    return np.asarray(removed[:, units].all(1) & units.any(), dtype=np.float64)


class StringRule:
    """Predicts 1 if some units contain the response and all of them are removed, else 0."""

    name = "String rule"

    def attribute_records(self, records: Sequence[Record]) -> Iterator[Attribution]:
        for units in map(find_units_with_response, records):
            yield Attribution(units / (units.sum() or 1), partial(_predict_all_removed, units))


class FittedBaseline:
    """Fits `baseline`, validates its results, and calibrates those without a game on dev."""

    def __init__(
        self, baseline: Baseline, train_records: Sequence[Record], dev_records: Sequence[Record]
    ) -> None:
        self._name, self._dev_records = baseline.name, dev_records
        self._attributor = baseline.fit(train_records, dev_records)
        if not callable(getattr(self._attributor, "attribute_records", None)):
            raise KnotError(
                f"baseline {self._name}: fit must return an object with attribute_records(records)"
                f"; got {self._attributor!r:.60}"
            )

    def attribute_records(self, records: Sequence[Record]) -> Iterator[Attribution]:
        for result in self.run_attributor(records):
            if result.game is None:
                yield self._calibrator.add_game(result)
            else:
                yield replace(result, game=partial(self._evaluate_game, result.game))

    @cached_property
    def _calibrator(self) -> ScoreCalibrator:
        pairs = zip(self._dev_records, self.run_attributor(self._dev_records), strict=True)
        return ScoreCalibrator([(record, result.scores) for record, result in pairs])

    def run_attributor(self, records: Sequence[Record]) -> list[Attribution]:
        """Return the validated attributions of `records`, with no calibration."""
        results = list(self._attributor.attribute_records(records))
        if len(results) != len(records) or not all(isinstance(r, Attribution) for r in results):
            raise KnotError(
                f"baseline {self._name}: attribute_records must return one Attribution for each "
                f"of the {len(records)} records; got {results!r:.60}"
            )
        for record, result in zip(records, results, strict=True):
            self._check_values(result.scores, len(record.texts), f"scores of record {record.id}")
        return results

    def _evaluate_game(self, game: Game, removed: Mask) -> Floats:
        values = np.asarray(game(removed), dtype=np.float64)
        self._check_values(values, len(removed), "values of a game")
        return values

    def _check_values(self, values: Floats, count: int, description: str) -> None:
        if values.shape != (count,) or not np.isfinite(values).all():
            raise KnotError(
                f"baseline {self._name}: the {description} must be {count} finite numbers; "
                f"got {values.tolist()!r:.60}"
            )


def validate_baselines(baselines: Sequence[str | Baseline]) -> None:
    """Raise `KnotError` unless each entry is a built-in name or a uniquely named `Baseline`."""
    names = {MODEL_NAME, HIDDEN_RESPONSE_NAME, INITIAL_MODEL_NAME, BUNDLED_MODEL_NAME}
    names |= {StringRule.name, *BUILTIN_NAMES}
    for baseline in baselines:
        if isinstance(baseline, str) and baseline in BUILTIN_NAMES:
            continue
        name, fit = getattr(baseline, "name", None), getattr(baseline, "fit", None)
        if isinstance(baseline, type) or not (isinstance(name, str) and callable(fit)):
            raise KnotError(
                f"a baseline must be one of {', '.join(BUILTIN_NAMES)}, or an instance with `name` "
                f"and `fit(train_records, dev_records)`; got {baseline!r:.60}"
            )
        if name in names:
            raise KnotError(f"the baseline name {name!r} is already in use")
        names.add(name)


def fit_baselines(
    train_records: Sequence[Record],
    dev_records: Sequence[Record],
    seed: int,
    feature_extractor: FeatureExtractor | None = None,
    baselines: Sequence[str | Baseline] = BUILTIN_NAMES,
) -> dict[str, Attributor]:
    """Return the fitted `baselines` by name: the built-in ones in a fixed order, then the others.

    Args:
        train_records: labeled records to train on.
        dev_records: labeled records for model selection and calibration.
        seed: the random state of the regressors.
        feature_extractor: provides the features of All-HGB, which is omitted without them.
        baselines: built-in names and `Baseline` objects.
    """
    builtin: list[Baseline] = [
        *create_regression_baselines(seed, feature_extractor),
        BM25Baseline(),
    ]
    selected = [baseline for baseline in builtin if baseline.name in baselines]
    selected += [baseline for baseline in baselines if not isinstance(baseline, str)]
    return {
        baseline.name: FittedBaseline(baseline, train_records, dev_records)
        for baseline in iter_with_progress("baselines", selected, len(selected), "baseline")
    }
