"""`train_estimator`: label, encode, train, and compare with the baselines."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning import Callback
from lightning.pytorch.loggers import Logger

from knot.api import Knot
from knot.attribution.protocol import Baseline
from knot.config import TrainConfig, resolve_options
from knot.datasets.files import RecordSource
from knot.errors import KnotError
from knot.evaluation.baseline_targets import describe_baselines, resolve_baselines
from knot.evaluation.results import compare_after_training
from knot.labeling.run import create_labeler
from knot.models.heads import HeadFactory
from knot.models.serialization import read_model, save_model
from knot.records import Record
from knot.results import EvaluationMetrics
from knot.runtime.extensions import hash_extension, instantiate_target
from knot.runtime.run_directory import (
    RunContext,
    RunDirectory,
    lock_run_directory,
    read_run_config,
)
from knot.runtime.storage import PathLike, hash_values, write_bytes
from knot.teachers.base import Teacher
from knot.teachers.resuming import restore_stored_dtype
from knot.training.datamodule import KnotDataModule
from knot.training.examples import has_token_labels
from knot.training.initialization import inherit_options
from knot.training.losses import LossFunction
from knot.training.module import KnotModule
from knot.training.tracking import track_run
from knot.training.trainer import create_trainer, fit_resumably, get_trainer_options

log = logging.getLogger(__name__)

# These options do not affect the results, so a run may resume with other values.
_RUNTIME_TRAINER_OPTIONS = (
    *("accelerator", "devices", "num_nodes", "strategy"),
    *("enable_progress_bar", "log_every_n_steps"),
)
_V1_DEFAULTS = {"signals": ["response", "relevance", "reader", "links"], "rivals": True}


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of `train_estimator`.

    Attributes:
        model: the estimator of the best epoch on dev.
        metrics: the contents of `metrics.json`.
        output_dir: the run directory.
    """

    model: Knot
    metrics: EvaluationMetrics
    output_dir: Path


class _TrainingRun:
    """The constructor validates everything that it can before the first teacher call."""

    def __init__(
        self,
        config: TrainConfig,
        data: RecordSource | None,
        teacher: Teacher | None,
        module: KnotModule,
        baselines: Sequence[str | Baseline],
        callbacks: Sequence[Callback],
        context: RunContext,
    ) -> None:
        self._config, self._module, self._context = config, module, context
        self._baselines, self._callbacks = baselines, callbacks
        create_trainer(config, RunDirectory(Path(), context.distributed_context), callbacks)
        self._labeler = create_labeler(
            config, data, teacher, context.distributed_context, accepts_support=True
        )
        for split in ("train", "dev"):
            if all(record.split != split for record in self._labeler.records):
                raise KnotError(
                    f"the {split} split is empty; training needs more distinct questions"
                )

    @property
    def teachers(self) -> list[Teacher | None]:
        return self._labeler.teachers

    @property
    def identity(self) -> dict[str, Any]:
        config, module = self._config, self._module
        trainer_options = get_trainer_options(config)
        model = module.config.model_dump() | {
            "train_on": config.labels.train_on,
            "init": module.initial_weights.fingerprint,
            "reader": None,
        }
        extensions = [module.head_class, module.loss_function, *map(type, self._callbacks)]
        if code_hashes := [hash_extension(each) for each in extensions if each is not None]:
            model["extensions"] = code_hashes
        return {
            "seed": config.seed,
            "baselines": describe_baselines(self._baselines),
            "model": model,
            "encoder": module.metadata.encoder.model_dump(),
            "trainer": {
                name: value
                for name, value in trainer_options.items()
                if name not in _RUNTIME_TRAINER_OPTIONS
            },
        } | self._labeler.identity

    def _label_and_encode(self, directory: RunDirectory) -> list[Record]:
        """Write `labels.jsonl`, and put the encoder's outputs in the cache."""
        records = self._labeler.load_labels(directory.path / "labels.jsonl")
        extractor = self._module.get_feature_extractor(self._config.device)
        context = directory.distributed_context
        list(context.map(extractor.encode_records, [r for r in records if r.subsets], block=1024))
        log.info(
            "Encoder: %d questions encoded.", sum(context.gather(extractor.encoder.encoded_count))
        )
        return records

    def _prepare_records(self, directory: RunDirectory) -> list[Record]:
        """In a sweep, the first job labels and encodes while the others wait for its lock."""
        if not self._context.sweep_name:
            return self._label_and_encode(directory)
        shared = RunDirectory(directory.path.parent / ".labels", directory.distributed_context)
        name = f"{hash_values(self._labeler.identity, self._config.labels.kind)}.jsonl"
        with shared.lock_file(name):
            if not directory.has_file("labels.jsonl"):
                self._labeler.write_labels(source := shared.path / name)
                directory.write_on_rank_zero(
                    "labels.jsonl", lambda path: write_bytes(path, source.read_bytes())
                )
            return self._label_and_encode(directory)

    def load_model(self, path: PathLike) -> Knot:
        config = self._config
        return Knot.load(
            path,
            device=config.device,
            cache=config.cache,
            head=self._module.head_class,
        )

    def compute_metrics(self, directory: RunDirectory, logger: Logger | None) -> EvaluationMetrics:
        """Run each stage whose output is not in `directory` yet."""
        config, records = self._config, self._prepare_records(directory)
        if not directory.has_file("model"):
            if config.model.init:
                log.info("Starting from the estimator %s.", config.model.init)
            datamodule = KnotDataModule.from_run(records, directory.path / "labels.jsonl", config)
            dev = [record for record in records if record.split == "dev"]
            selects_on_loss = (self._module.config.tokens and any(map(has_token_labels, dev))) or (
                not any(record.has_labels for record in dev)
            )
            trainer = create_trainer(
                config, directory, self._callbacks, logger, selects_on_loss=selects_on_loss
            )
            best_checkpoint = fit_resumably(trainer, self._module, datamodule, directory)
            directory.write_on_rank_zero(
                "model", lambda path: save_model(path, *read_model(best_checkpoint))
            )

        def compare_models() -> EvaluationMetrics:
            model = self.load_model(directory.path / "model")
            initial_model = self.load_model(config.model.init) if config.model.init else None
            return compare_after_training(model, records, self._baselines, initial_model)

        return directory.distributed_context.run_on_rank_zero(compare_models)


def _inherit_run_options(config: TrainConfig, context: RunContext) -> TrainConfig:
    """A run that was started with the defaults of format version 1 resumes with them."""
    stored = read_run_config(context, config.output_dir).get("model", {})
    options = {name: value for name, value in _V1_DEFAULTS.items() if stored.get(name) == value}
    if not options or stored.get("tokens"):
        return config
    model = inherit_options(config.model, options | {"tokens": False})
    if model != config.model:
        log.info("The run keeps the model that it was started with, which has no token head.")
    return config.model_copy(update={"model": model})


def train_estimator(
    data: RecordSource | None = None,
    teacher: Teacher | None = None,
    *,
    output_dir: PathLike | None = None,
    config: TrainConfig | Mapping[str, Any] | None = None,
    head: HeadFactory | None = None,
    loss: LossFunction | None = None,
    baselines: Sequence[str | Baseline] | None = None,
    callbacks: Sequence[Callback] = (),
    context: RunContext | None = None,
) -> TrainingResult:
    """Train an estimator and compare it with baselines. The same call resumes an interrupted run.

    Args:
        data: a file, or an iterable of mappings or `Record`s. None uses `config.data`.
        teacher: labels the records. None uses their stored labels, or else `config.teacher`.
        output_dir: the run directory. The default is `runs/<name>-<fingerprint>`.
        config: the options of `knot train`, such as `{"model": {"factors": 10}}`.
        head: the class of a custom head.
        loss: a custom loss.
        baselines: names of built-in baselines and `Baseline` objects, in place of the config's.
        callbacks: Lightning callbacks, in addition to the config's.
        context: set by the `knot` command, for sweeps and multiple processes.
    """
    options, context = resolve_options(TrainConfig, config, output_dir), context or RunContext()
    options = _inherit_run_options(options, context)
    if not options.model.tokens:
        options = options.disable_likelihoods()
    module = KnotModule(
        options.model, options.encoder, head=head, loss=loss, seed=options.seed, cache=options.cache
    )
    run = _TrainingRun(
        options,
        data,
        teacher,
        module,
        resolve_baselines(options.baselines if baselines is None else baselines),
        [*map(instantiate_target, options.trainer.callbacks), *callbacks],
        context,
    )
    name = options.data.title if data is None else "estimator"
    identity = restore_stored_dtype(
        run.teachers, lambda: run.identity, context, options.output_dir, name
    )
    with (
        lock_run_directory(context, options.output_dir, "train", name, identity) as directory,
        track_run(options, context, directory.path) as tracker,
    ):
        metrics = directory.load_or_compute_metrics(
            partial(run.compute_metrics, directory, tracker.logger)
        )
        model = run.load_model(directory.path)
        tracker.log_results(metrics)
    return TrainingResult(model, metrics, directory.path)
