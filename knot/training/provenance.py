"""Record what a model is trained on, so that an evaluation can leave those questions out."""

from collections.abc import Sequence
from pathlib import Path

from knot.config import LabelingConfig
from knot.datasets.splits import hash_overlap_keys, hash_training_rows
from knot.models.serialization import TrainingMetadata
from knot.records import Record


def describe_training(
    config: LabelingConfig, records: Sequence[Record], labels_path: Path | None
) -> TrainingMetadata:
    """Return the metadata of a training on the records of `records` that are not test records."""
    training_records = [record for record in records if record.split != "test"]
    return {
        "config": config.model_dump(exclude={"output_dir", "cache_dir"}),
        "teacher": next((record.teacher for record in training_records if record.has_labels), None),
        "labels": {
            "path": str(labels_path.resolve()) if labels_path else None,
            "contents": hash_training_rows(records),
        },
        "seen": sorted({*hash_overlap_keys(record) for record in training_records}),
        "heads": [],
    }
