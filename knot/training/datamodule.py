"""The LightningDataModule: from records to batches."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from knot.config import LabelingConfig, resolve_options
from knot.datasets.files import RecordSource, iter_records, write_records
from knot.datasets.loading import load_records
from knot.datasets.splits import hash_training_rows, select_records_with_labels
from knot.errors import KnotError, check_minimum
from knot.evaluation.results import select_unseen_test_records
from knot.labeling.labeler import Labeler, has_stored_labels
from knot.labeling.support_labels import select_support_records
from knot.models.batches import Example, collate_examples
from knot.models.serialization import TrainingMetadata
from knot.records import Record, Split
from knot.runtime.distributed import get_distributed_context
from knot.runtime.storage import hash_values
from knot.teachers.base import Teacher
from knot.training.module import KnotModule
from knot.training.provenance import describe_training

log = logging.getLogger(__name__)


class KnotDataModule(LightningDataModule):
    """Splits records, labels them if needed, and encodes them for the attached `KnotModule`.

    Args:
        data: a file, or an iterable of mappings or `Record`s. None uses `config.data`.
        teacher: labels the records. It is needed unless they have labels, or `config` names one.
        config: the options of `knot label`, such as `{"data": {"size": {"train": 100}}}`.
        batch_size: questions in a batch, over all processes. The default is the module's.

    Attributes:
        records: all records with their splits, after `setup`.
        labels_path: the file of the labeled records, after training has started.
    """

    def __init__(
        self,
        data: RecordSource | None = None,
        teacher: Teacher | None = None,
        *,
        config: LabelingConfig | Mapping[str, Any] | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.config = resolve_options(LabelingConfig, config)
        self.batch_size = None if batch_size is None else check_minimum("batch_size", batch_size, 1)
        self.teacher = teacher
        self.records: list[Record] = []
        self.labels_path: Path | None = None
        self._data = list(data) if isinstance(data, Iterator) else data
        self._is_labeled = False
        self._examples: dict[Split, list[Example]] = {}

    @classmethod
    def from_run(cls, records: list[Record], labels_path: Path, config: LabelingConfig) -> Any:
        """Use `records`, which are split, labeled and stored in `labels_path`, as they are."""
        datamodule = cls(config=config)
        datamodule.records, datamodule.labels_path = records, labels_path
        datamodule._is_labeled = True
        return datamodule

    def setup(self, stage: str = "fit") -> None:
        """Load and label the records. Unlike `prepare_data`, this runs on all ranks."""
        module, config = self.trainer.lightning_module if self.trainer else None, self.config
        if isinstance(module, KnotModule) and not module.config.tokens:
            config = config.disable_likelihoods()
        self.records = self.records or list(
            load_records(config.data, self._data, label_kind=config.labels.kind)
        )
        if stage == "predict" or self._is_labeled:
            return
        relabel = self.teacher is not None or self.config.labels.relabel
        has_teacher = self.teacher is not None or "teacher" in self.config.model_fields_set
        if not has_teacher and (
            relabel or not has_stored_labels(self.records, accepts_support=True)
        ):
            raise KnotError("the records have no labels; pass teacher=, or use label_records first")
        labeler = Labeler(
            config,
            self.records,
            get_distributed_context(),
            relabel=relabel,
            teacher=self.teacher,
            accepts_support=not has_teacher,
        )
        self.records, self._is_labeled = labeler.load_labels(None), True

    def teardown(self, stage: str) -> None:
        self._examples.clear()  # The next stage may have another module.

    def _find_source_labels(self) -> Path | None:
        """Return the source file, if it has exactly the training rows with their splits."""
        source = self._data or self.config.data.path
        # The fingerprint of the training rows does not cover support labels.
        has_stored_rows = self.teacher is None and any(r.has_labels for r in self.records)
        if has_stored_rows and isinstance(source, str | os.PathLike) and source != "-":
            with suppress(KnotError):
                stored = [record for _, record in iter_records(source)]
                if hash_training_rows(stored) == hash_training_rows(self.records):
                    return Path(source).expanduser()
        return None

    def describe_training(self) -> TrainingMetadata:
        """Return the description that a checkpoint stores, from which it is evaluated later.

        Labels that no file has yet are written to the Trainer's `log_dir`. All ranks call this.
        """
        assert self.trainer is not None
        self.labels_path = self.labels_path or self._find_source_labels()
        if self.labels_path is None:
            contents = hash_values([hash_values(record.to_json()) for record in self.records])
            directory = self.trainer.log_dir or self.trainer.default_root_dir
            self.labels_path = path = Path(directory, f"labels-{contents[:8]}.jsonl")
            get_distributed_context().run_on_rank_zero(lambda: write_records(path, self.records))
            log.info("Labels: %s", path)
        return describe_training(self.config, self.records, self.labels_path)

    def _get_module(self) -> KnotModule:
        module = self.trainer.lightning_module if self.trainer else None
        if not isinstance(module, KnotModule):
            raise KnotError(
                "features depend on the KnotModule, so pass both to a Trainer, or call "
                "module.create_examples(records) for a DataLoader of your own"
            )
        return module

    def get_examples(self, split: Split) -> list[Example]:
        """Return the encoded questions of `split`, without test questions that were trained on."""
        if split not in self._examples:
            module, records = self._get_module(), self.records
            rows = "all" if split == "test" else self.config.labels.train_on
            if split == "test":
                records = select_unseen_test_records(records, module.to_estimator())
            selected = select_records_with_labels(records, split, rows)
            selected += [r for r in select_support_records(records, split) if not r.has_labels]
            if not (examples := module.create_examples(selected, augment=split != "test")):
                raise KnotError(
                    f"the {split} split has no labelled rows that this model can learn from "
                    f"(labels.train_on={rows}, model.tokens={str(module.config.tokens).lower()})"
                )
            self._examples[split] = examples
        return self._examples[split]

    def _get_local_batch_size(self) -> int:
        """The processes share a batch, so that one learning rate suits any number of them."""
        batch_size = self.batch_size or self._get_module().config.batch_size
        return -(-batch_size // get_distributed_context().size)

    def _create_full_dataloader(self, items: Any, collate_fn: Any) -> DataLoader[Any]:
        """Give every rank all items, since Lightning's own sampler would repeat some."""
        sampler: Any = DistributedSampler(items, num_replicas=1, rank=0, shuffle=False)
        batch_size = self._get_local_batch_size()
        return DataLoader(items, batch_size=batch_size, sampler=sampler, collate_fn=collate_fn)

    def train_dataloader(self) -> DataLoader[Example]:
        examples: Any = self.get_examples("train")
        context = get_distributed_context()
        # Lightning passes the epoch to this sampler, so a resumed run has the same order.
        sampler: Any = DistributedSampler(
            examples, context.size, context.rank, seed=self.config.seed
        )
        batch_size = self._get_local_batch_size()
        return DataLoader(
            examples, batch_size=batch_size, sampler=sampler, collate_fn=collate_examples
        )

    def val_dataloader(self) -> DataLoader[Example]:
        return self._create_full_dataloader(self.get_examples("dev"), collate_examples)

    def test_dataloader(self) -> DataLoader[Example]:
        return self._create_full_dataloader(self.get_examples("test"), collate_examples)

    def predict_dataloader(self) -> DataLoader[Record]:
        """Return all records in their order, whatever their split. They need no labels."""
        return self._create_full_dataloader(self.records, list)
