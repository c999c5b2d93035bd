"""Load the records that a `DataConfig` describes, and assign each to a split."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from knot.config import DataConfig, LabelKind
from knot.datasets.benchmarks import read_benchmark
from knot.datasets.files import RecordSource, iter_records, read_records
from knot.datasets.record_store import DiskRecordStore
from knot.datasets.splits import assign_splits, extract_split_fields, limit_sizes
from knot.errors import KnotError
from knot.records import SPLITS, Record, Split
from knot.runtime.extensions import instantiate_target
from knot.runtime.storage import PathLike, get_package_directory
from knot.text.options import parse_option
from knot.text.tokenization import normalize_text

log = logging.getLogger(__name__)


def load_records(
    config: DataConfig,
    source: RecordSource | None = None,
    *,
    default_split: Split | None = None,
    label_kind: LabelKind = "auto",
) -> Sequence[Record]:
    """Read and validate every record, so that bad input cannot fail after the first model call.

    Args:
        source: a path or records, in place of the source that `config` names.
        default_split: the split of a user's records that name none. None assigns splits by seed.
        label_kind: `answer_change` omits the paragraph records of the starter set.
    """
    if config.size.train == config.size.dev == config.size.test == 0:
        raise KnotError("data.size is 0 for every split")
    if config.loader and (config.path or config.benchmarks):
        raise KnotError("give data.loader, or data.path and data.benchmarks, not both")
    if config.benchmarks and isinstance(source, str | os.PathLike | None):
        records: Sequence[Record] = _load_benchmarks(config, source or config.path)
    else:
        source = _get_source(config, label_kind) if source is None else source
        records = _load_user_records(config, source, default_split)
    if not records:
        name = source if isinstance(source, str | os.PathLike) else config.path or "the data"
        raise KnotError(f"{name} holds no questions")
    counts = Counter(record.split for record in records)
    log.info("Questions: %s.", ", ".join(f"{counts[split]} {split}" for split in SPLITS))
    return records


def _get_source(config: DataConfig, label_kind: LabelKind) -> RecordSource:
    if config.loader:
        records: RecordSource = instantiate_target(config.loader)
        return records
    if config.path is None and config.name != "starter":
        raise KnotError("name your records with data.path=FILE")
    starter_path = get_package_directory("data") / "starter.jsonl"
    if config.path is None and label_kind == "answer_change":
        return [record for _, record in read_records(starter_path) if record.response is None]
    return config.path or starter_path


def _iter_consistent_records(
    source: RecordSource, columns: Mapping[str, str | None]
) -> Iterator[Record]:
    """Require references that match a choice, and that all records or none are labeled."""
    first_labeled: Record | None = None
    unlabeled_location = None
    for location, record in iter_records(source, columns):
        options = [parse_option(a, record.choices or [], reference=True) for a in record.references]
        if record.choices and options and set(options) == {None} and not record.has_labels:
            raise KnotError(
                f"{location}: answer {record.references[0]!r:.60} is none of the choices; "
                "give an option's text or letter"
            )
        if record.has_labels:
            first_labeled = first_labeled or record
            if record.teacher != first_labeled.teacher:
                raise KnotError(
                    f"{location}: labelled by another teacher than the records before it"
                )
        elif record.subsets is None and not record.skipped:
            unlabeled_location = unlabeled_location or location
        if first_labeled and unlabeled_location:
            raise KnotError(
                f"{unlabeled_location}: no subsets, though other records of the file are labelled"
            )
        yield record


def _split_and_limit(records: Sequence[Record], config: DataConfig) -> list[Record]:
    return limit_sizes(assign_splits(records, config.size, config.seed), config.size, config.seed)


def _load_user_records(
    config: DataConfig, source: RecordSource, default_split: Split | None
) -> Sequence[Record]:
    records = DiskRecordStore(_iter_consistent_records(source, config.columns))
    split_keys = [
        extract_split_fields(record).replace(id=str(index), split=record.split or default_split)
        for index, record in enumerate(records)
    ]
    return DiskRecordStore(
        records[int(str(key.id))].replace(split=key.split)
        for key in _split_and_limit(split_keys, config)
    )


def _load_benchmarks(config: DataConfig, local_copy: PathLike | None) -> list[Record]:
    path = Path(local_copy).expanduser() if local_copy else None
    if path and len(config.benchmarks) > 1:
        for name in config.benchmarks:
            if not (path / name).is_dir():
                raise KnotError(f"no directory {path / name}; a mix needs one for each benchmark")
    records: list[Record] = []
    loaded_questions: set[str] = set()
    for name in config.benchmarks:
        by_question: dict[str, Record] = {}
        for record in read_benchmark(name, path, config.seed):
            by_question.setdefault(normalize_text(record.question), record)
        new_records = [record for key, record in by_question.items() if key not in loaded_questions]
        loaded_questions.update(by_question)
        selected = _split_and_limit(new_records, config)
        if len(selected) < sum(size or 0 for size in config.size.model_dump().values()):
            log.info("%s gives %d questions, fewer than data.size asks for.", name, len(selected))
        records += selected
    return records
