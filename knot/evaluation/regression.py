"""The baselines that regress a removal's sensitivity on pooled unit features."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xxhash import xxh3_128_digest

from knot.attribution.protocol import Attribution, Attributor, TabularGame
from knot.features.extractor import FeatureExtractor
from knot.features.lexical import compute_lexical_features
from knot.features.response import find_units_with_response
from knot.records import Floats, Mask, Record

# Maps a record and a removal mask [subsets, units] to features [subsets, features].
FeatureFunction = Callable[[Record, Mask], Floats]
Dataset = tuple[Floats, Floats]  # Features and labels.

_EMPTY_MAXIMUM = -30.0
# The latest (key, model) of each baseline: the jobs of a sweep fit on the same data.
_fit_cache: dict[str, tuple[object, Any]] = {}


def compute_size_features(_: Record, removed: Mask) -> Floats:
    """Return the number and the share of removed units."""
    count = removed.sum(1)
    return np.column_stack([count, count / removed.shape[1]])


def pool_lexical_features(record: Record, removed: Mask) -> Floats:
    """Pool Knot's lexical features over the removed units and over the kept units."""
    features = compute_lexical_features(record.formatted_question, record.texts)
    columns = [compute_size_features(record, removed)]
    for group in (removed, ~removed):
        total = group @ features
        maximum = np.array([features[row].max(0, initial=0) for row in group])
        columns += [total, total / np.maximum(1, group.sum(1, keepdims=True)), maximum]
    return np.hstack(columns)


def pool_all_features(extractor: FeatureExtractor, record: Record, removed: Mask) -> Floats:
    """Pool all of Knot's features by whether a unit is removed and contains the response."""
    inputs = extractor.build_inputs(record, extractor.encode_records([record])[0])
    features = inputs.features.double().numpy()
    contains, dropped = (
        find_units_with_response(record)[inputs.shortlist],
        removed[:, inputs.shortlist],
    )
    groups = [dropped & contains, ~dropped & contains, dropped & ~contains, ~dropped & ~contains]
    maxima = [np.where(group[..., None], features, _EMPTY_MAXIMUM).max(1) for group in groups]
    counts = [group.sum(1, keepdims=True) for group in groups]
    margins = [maxima[1] - maxima[0], maxima[1] - maxima[3], maxima[3] - maxima[2]]
    return np.hstack([compute_size_features(record, removed), *counts, *maxima, *margins])


class DatasetBuilder:
    """Applies `compute_features` to labeled records once, for all baselines that share it."""

    def __init__(self, compute_features: FeatureFunction) -> None:
        self.compute_features = compute_features
        # Each entry references its records, so that their `id` is not reused.
        self._datasets: dict[int, tuple[Sequence[Record], Dataset]] = {}

    def build_dataset(self, records: Sequence[Record]) -> Dataset:
        if id(records) not in self._datasets:
            features = np.vstack([self.compute_features(r, r.removed) for r in records])
            labels = np.concatenate([record.sensitivities for record in records])
            self._datasets[id(records)] = records, (features, labels)
        return self._datasets[id(records)][1]


@dataclass(frozen=True)
class RegressionAttributor:
    """A fitted regressor. A unit's score is the prediction for removing that unit alone."""

    model: Any
    compute_features: FeatureFunction

    def attribute_records(self, records: Sequence[Record]) -> Iterator[Attribution]:
        # One `predict` call covers all labeled and single-unit removals: its overhead is large.
        masks = [np.vstack([r.removed, np.eye(len(r.texts), dtype=bool)]) for r in records]
        predictions = self._predict_masks(records, masks)
        for record, mask, values in zip(records, masks, predictions, strict=True):
            game = TabularGame(mask, values, partial(self._predict_mask, record))
            yield Attribution(values[-len(record.texts) :], game)

    def _predict_masks(self, records: Sequence[Record], masks: Sequence[Mask]) -> list[Floats]:
        features = np.vstack(list(map(self.compute_features, records, masks, strict=True)))
        values = self.model.predict(features).clip(0, 1) * np.concatenate([m.any(1) for m in masks])
        return np.split(values, np.cumsum([len(mask) for mask in masks])[:-1])

    def _predict_mask(self, record: Record, removed: Mask) -> Floats:
        return self._predict_masks([record], [removed])[0]


def _select_best_model(grid: Sequence[Any], train: Dataset, dev: Dataset) -> Any:
    def compute_dev_mse(model: Any) -> float:
        return float(np.mean((model.fit(*train).predict(dev[0]).clip(0, 1) - dev[1]) ** 2))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return min(grid, key=compute_dev_mse)


@dataclass(frozen=True)
class RegressionBaseline:
    """Fits each scikit-learn model of `grid`, and selects the one with the lowest dev MSE."""

    name: str
    builder: DatasetBuilder
    grid: Sequence[Any]
    seed: int

    def fit(self, train_records: Sequence[Record], dev_records: Sequence[Record]) -> Attributor:
        train, dev = map(self.builder.build_dataset, (train_records, dev_records))
        key = self.seed, xxh3_128_digest(b"".join(array.tobytes() for array in (*train, *dev)))
        if self.name not in _fit_cache or _fit_cache[self.name][0] != key:
            _fit_cache[self.name] = key, _select_best_model(self.grid, train, dev)
        return RegressionAttributor(_fit_cache[self.name][1], self.builder.compute_features)


def create_regression_baselines(
    seed: int, extractor: FeatureExtractor | None
) -> list[RegressionBaseline]:
    """Return the regression baselines. All-HGB needs an `extractor` with non-lexical features."""

    def add_scaler(model: Any) -> Any:
        return make_pipeline(StandardScaler(), model)

    boosting = partial(HistGradientBoostingRegressor, learning_rate=0.05, random_state=seed)
    trees = partial(ExtraTreesRegressor, 200, max_features=0.3, random_state=seed)
    network = partial(MLPRegressor, hidden_layer_sizes=(64, 32), max_iter=60, random_state=seed)
    lexical_grids = {
        "Lex-Ridge": [add_scaler(Ridge(alpha)) for alpha in (1, 30, 1000)],
        "Lex-HGB": [boosting(max_leaf_nodes=n, max_iter=i) for n in (4, 12, 31) for i in (60, 200)],
        "Lex-ET": [trees(min_samples_leaf=leaf) for leaf in (3, 10, 30)],
        "Lex-MLP": [add_scaler(network(alpha=alpha)) for alpha in (0.1, 1, 3)],
    }
    baselines = [RegressionBaseline("Size", DatasetBuilder(compute_size_features), [Ridge()], seed)]
    builder = DatasetBuilder(pool_lexical_features)
    baselines += [RegressionBaseline(n, builder, grid, seed) for n, grid in lexical_grids.items()]
    if extractor and extractor.settings.signals:
        wide = partial(boosting, max_features=0.2, max_bins=32, min_samples_leaf=40)
        grid = [wide(max_leaf_nodes=n, max_iter=i) for n, i in ((4, 160), (12, 70), (12, 140))]
        builder = DatasetBuilder(partial(pool_all_features, extractor))
        baselines.append(RegressionBaseline("All-HGB", builder, grid, seed))
    return baselines
