"""Table 6 and the replication test of 6.4, on QACC's conflicting questions."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import comb, expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, LeaveOneGroupOut

import pqeid
from pqeid.claims import normalize_text
from pqeid.reproduce.report import SEED, Report
from pqeid.tables import Floats, count_units

# Each model's columns of `_compute_features`.
MODELS = {
    "raw-context count": [4],
    "unique-root count": [0],
    "ADD": [0],
    "PAIR": [0, 1],
    "TRIPLE": [0, 1, 2, 3],
}
COPIES, INNER_FOLDS, RESAMPLES = (1, 2, 3, 5), 9, 10_000

PAPER_TABLE_6 = {
    "raw-context count": (0.786, 0.529, 0.172),
    "unique-root count": (0.75, 0.551, 0.183),
    "ADD": (0.75, 0.678, 0.243),
    "PAIR": (0.75, 0.625, 0.216),
    "TRIPLE": (0.75, 0.581, 0.196),
}
PAPER_REPLICATION = {"raw-context count": (0.7, 0.3, 0.2, 0.0)}
PAPER_GAMES = {"mean": (0.381, 0.0724, 0.0632)}


@dataclass(frozen=True)
class ConflictQuestion:
    """A question's passages, and the indices that support each answer, the correct one first."""

    passages: list[pqeid.Passage]
    support: list[list[int]]
    answers: tuple[str, ...] = ()

    def count_sites(self) -> list[int]:
        """Return how many sites support each answer."""
        sites = [pqeid.registered_domain(passage.source) for passage in self.passages]
        return [len({sites[index] for index in indices}) for indices in self.support]

    def count_supporting_units(self) -> list[int]:
        """Return how many units of the default grouping support each answer."""
        grouping = pqeid.link(self.passages).family().reference
        return [
            sum(not set(unit).isdisjoint(indices) for unit in grouping) for indices in self.support
        ]

    def count_passages(self) -> list[int]:
        """Return how many passages support each answer."""
        return [len(indices) for indices in self.support]

    def repeat_rival_passage(self, copy_count: int) -> ConflictQuestion:
        """Return the question with ``times`` copies of a passage for the strongest wrong answer."""
        rival = max(self.support[1:], key=len)
        added = list(range(len(self.passages), len(self.passages) + copy_count - 1))
        return ConflictQuestion(
            self.passages + [self.passages[rival[0]]] * len(added),
            [indices + added if indices is rival else indices for indices in self.support],
        )


def compute_table6(qacc: Path, *, questions: int = 10, seed: int = SEED) -> list[Report]:
    """Predict the correct answer of a pair from its support, and replicate wrong evidence."""
    eligible = list(filter(None, map(parse_conflict, json.loads(qacc.read_bytes()))))
    if not 3 <= questions <= len(eligible):
        raise ValueError(f"questions must be from 3 to {len(eligible)}, got {questions}")
    rng = np.random.default_rng(seed)
    selected = [eligible[index] for index in rng.permutation(len(eligible))[:questions]]
    pairs = [(n, q, rival) for n, q in enumerate(selected) for rival in range(1, len(q.support))]
    groups = np.array([number for number, _, _ in pairs])
    site_counts = np.array([(q.count_sites()[0], q.count_sites()[rival]) for _, q, rival in pairs])
    count_differences = [q.count_passages()[0] - q.count_passages()[rival] for _, q, rival in pairs]
    features = np.column_stack([_compute_features(*site_counts.T), count_differences])

    rows, losses, weights = {}, {}, {}
    for name, columns in MODELS.items():
        weights[name] = _fit_held_out_weights(features[:, columns], groups, nested=name.isupper())
        logits = (features[:, columns] * weights[name]).sum(axis=1)
        losses[name] = np.logaddexp(0, -logits)
        accuracy = (np.sign(logits).mean() + 1) / 2
        rows[name] = (accuracy, losses[name].mean(), (expit(-logits) ** 2).mean())

    draws = rng.integers(questions, size=(RESAMPLES, questions))
    changes = {}
    for larger, smaller in (("PAIR", "ADD"), ("TRIPLE", "PAIR")):
        change = losses[larger] - losses[smaller]
        means = np.bincount(groups, change)[draws].sum(1) / np.bincount(groups)[draws].sum(1)
        changes[f"{larger} - {smaller}"] = (change.mean(), *np.quantile(means, [0.025, 0.975]))

    copied = [
        [question.repeat_rival_passage(copy_count) for question in selected]
        for copy_count in COPIES
    ]
    strict_accuracy = {
        name: [float(np.mean([c[0] > max(c[1:]) for c in map(count, batch)])) for batch in copied]
        for name, count in (
            ("raw-context count", ConflictQuestion.count_passages),
            ("unique-root count", ConflictQuestion.count_sites),
            ("pqeid units", ConflictQuestion.count_supporting_units),
        )
    }
    games = [
        _describe_game(a, b, w) for (a, b), w in zip(site_counts, weights["TRIPLE"], strict=True)
    ]
    return [
        Report(
            f"Table 6: {len(pairs)} answer pairs of {questions} of {len(eligible)} questions",
            ("pairwise accuracy", "log loss", "Brier score"),
            rows,
            PAPER_TABLE_6,
        ),
        Report("Change in log loss", ("mean", "2.5%", "97.5%"), changes),
        Report(
            "Section 6.4: strict accuracy when a wrong passage is repeated",
            [f"{copy_count}x" for copy_count in COPIES],
            strict_accuracy,
            PAPER_REPLICATION,
            [".2f"] * len(COPIES),
        ),
        Report(
            "Held-out TRIPLE games",
            ("higher-order mass", "Shapley deviation", "Banzhaf deviation"),
            {"mean": np.mean(games, axis=0).tolist()},
            PAPER_GAMES,
        ),
    ]


def parse_conflict(record: dict[str, Any]) -> ConflictQuestion | None:
    """Parse a QACC row if two answers have support, and exactly one of them is correct."""
    pairs = zip(record["contexts"], record["sources"], strict=True)
    passages = [pqeid.Passage(text, source=source) for text, source in pairs]
    support: dict[str, tuple[list[int], str]] = {}
    for ordinal in ("first", "second", "third"):
        answer, letters = record.get(f"{ordinal}Answer"), record.get(f"{ordinal}Context")
        if isinstance(answer, str) and isinstance(letters, str):
            cited = {ord(letter) - ord("A") for letter in letters if letter.isupper()}
            if cited_indices := sorted(cited & set(range(len(passages)))):
                support.setdefault(normalize_text(answer), (cited_indices, answer.strip()))
    correct = support.pop(normalize_text(str(record["correctAnswer"])), None)
    if not (correct and support):
        return None
    support_indices, answers = zip(correct, *support.values(), strict=True)
    return ConflictQuestion(passages, list(support_indices), answers)


def _compute_features(pro: Any, con: Any) -> Floats:
    """Return [n, 4]: terms of orders 1, 2, 3 and 3 in the counts of units for each answer."""
    terms = [comb(pro, order) - comb(con, order) for order in (1, 2, 3)]
    return np.column_stack([*terms, comb(pro, 2) * con - comb(con, 2) * pro])


def _fit_weights(features: Floats) -> Floats:
    """Return logistic weights, from each pair taken in both directions."""
    scale = np.sqrt((features**2).mean(axis=0)).clip(min=1e-9)
    symmetric_features = np.concatenate([features, -features]) / scale
    model = LogisticRegression(fit_intercept=False, solver="newton-cholesky")
    weights: Floats = (
        model.fit(symmetric_features, np.repeat([1, 0], len(features))).coef_[0] / scale
    )
    return weights


def _fit_held_out_weights(features: Floats, groups: Any, *, nested: bool) -> Floats:
    """Return [pairs, features]: the weights fitted without each pair's question."""
    weights = np.empty_like(features)
    for train, test in LeaveOneGroupOut().split(features, groups=groups):
        train_features = features[train]
        weights[test] = _fit_weights(train_features)
        if nested:
            logits = np.empty(len(train_features))
            folds = GroupKFold(min(INNER_FOLDS, groups.max()))
            for inner, held_out in folds.split(train_features, groups=groups[train]):
                logits[held_out] = train_features[held_out] @ _fit_weights(train_features[inner])
            weights[test] *= _fit_weights(logits[:, None])
    return weights


def _describe_game(pro: int, con: int, weights: Floats) -> tuple[float, float, float]:
    game = pqeid.tabulate(
        lambda kept: _compute_features(kept[:, :pro].sum(1), kept[:, pro:].sum(1)) @ weights,
        pro + con,
    )
    dividends = pqeid.mobius(game)
    singleton_dividends = dividends[1 << np.arange(count_units(game))]
    shapley, banzhaf = (
        np.abs(f(game) - singleton_dividends).mean() for f in (pqeid.shapley, pqeid.banzhaf)
    )
    return pqeid.interaction_mass(dividends), shapley, banzhaf
