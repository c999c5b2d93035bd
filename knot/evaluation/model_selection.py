"""Select the estimators for a comparison, and the questions that none of them was trained on."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from knot.api import Knot
from knot.datasets.splits import hash_overlap_keys
from knot.features.reader import load_reader_training_hashes
from knot.models.serialization import Head
from knot.records import Record
from knot.results import BUNDLED_MODEL_NAME

log = logging.getLogger(__name__)


def select_models(models: Mapping[str, Knot], head: Head) -> dict[str, Knot]:
    """Return `models` by name, with the bundled estimator for those that never trained `head`."""
    selected: dict[str, Knot] = {}
    for name, model in models.items():
        if head in model.trained_heads:
            selected[name] = model
        elif BUNDLED_MODEL_NAME not in selected:
            selected[BUNDLED_MODEL_NAME] = model.bundled_estimator
    return selected


def exclude_training_questions(records: Sequence[Record], models: Iterable[Knot]) -> list[Record]:
    """Return the `records` that share no question or article with the training of `models`."""
    training_keys: set[str] = set()
    for model in models:
        training_keys.update(model.metadata.training["seen"])
        training_keys.update(load_reader_training_hashes(model.network.reader))
    unseen = [record for record in records if training_keys.isdisjoint(hash_overlap_keys(record))]
    if len(unseen) < len(records):
        log.warning(
            "Left out %d test questions that overlap the training of the estimator or its reader.",
            len(records) - len(unseen),
        )
    return unseen


def exclude_bundled_questions(
    records: Sequence[Record], models: Iterable[Knot], head: Head
) -> list[Record]:
    """Exclude the bundled estimator's training questions, if any of `models` takes `head` from it.

    A model does so if it never trained `head`, or trained it from the bundled weights.
    """
    for model in models:
        options = model.metadata.model
        is_fine_tuned = {"tokens": options.token_init, "support": options.support_init}.get(
            head
        ) == "bundled"
        if is_fine_tuned or head not in model.trained_heads:
            return exclude_training_questions(records, [model.bundled_estimator])
    return list(records)
