"""Where a run's config, curves and final metrics are logged."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from shlex import quote
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
lazy import wandb

from knot.config import LoggerConfig, TrainConfig
from knot.datasets.files import read_records
from knot.errors import KnotError, summarize_error
from knot.reporting.sweep import extract_final_metrics
from knot.results import EvaluationMetrics
from knot.runtime.run_directory import RunContext
from knot.runtime.storage import flatten_mapping, read_json, write_json

log = logging.getLogger(__name__)

_NO_TEXT: dict[str, Any] = {"prompt": None, "options": {}}


def _flatten_options(config: TrainConfig) -> dict[str, Any]:
    """A prompt may hold example questions, so it counts as text."""
    excluded: Any = {"logger": True, "output_dir": True, "cache_dir": True}
    if not config.logger.text:
        excluded["teacher"] = {"prompt", "options"}
    return flatten_mapping(config.model_dump(exclude=excluded))


def _remove_text(metadata: dict[str, Any]) -> dict[str, Any]:
    training = metadata["training"]
    for teacher in filter(None, (training["teacher"], training["config"]["teacher"])):
        teacher |= {name: value for name, value in _NO_TEXT.items() if name in teacher}
    return metadata


def _start_wandb(config: LoggerConfig, context: RunContext, directory: Path, options: Any) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # W&B would also send the console, the command line and the code, any of which may hold text.
    settings = wandb.Settings(
        console="off",
        silent=True,
        save_code=False,
        disable_git=True,
        x_disable_meta=True,
        x_save_requirements=False,
    )
    mode: Any = "offline" if config.offline else os.environ.get("WANDB_MODE")
    try:
        if mode in (None, "online") and not wandb.login(prompt=False, verify=False):
            mode = "offline"
        return wandb.init(
            project=config.project or os.environ.get("WANDB_PROJECT", "knot"),
            entity=config.entity,
            group=config.group or os.environ.get("WANDB_RUN_GROUP") or context.sweep_name,
            name=directory.name,
            job_type="train",
            config=options,
            dir=directory / "logs",
            mode=mode,
            reinit="finish_previous",
            settings=settings,
        )
    except wandb.Error as error:
        raise KnotError(
            f"W&B: {summarize_error(error)}; logger.offline=true needs no login"
        ) from None


class Tracker:
    """`logger` is for Lightning's Trainer. It is None on every rank but 0."""

    def __init__(self, config: TrainConfig, context: RunContext, directory: Path) -> None:
        self._config, self._directory, self._options = (
            config.logger,
            directory,
            _flatten_options(config),
        )
        self._marker_path = directory / "logs" / f".{config.logger.name}-done"
        self.logger: Logger | None = None
        self.run: Any = None
        # An agent waits for its metric, even if an earlier trial had the same config.
        is_logged = self._marker_path.exists() and (directory / "metrics.json").exists()
        if not context.distributed_context.is_global_zero or (
            is_logged and "WANDB_SWEEP_ID" not in os.environ
        ):
            return
        if config.logger.name == "tensorboard":
            self.logger = TensorBoardLogger(directory, "logs", version="", default_hp_metric=False)
        elif config.logger.name == "csv":
            self.logger = CSVLogger(directory, "logs")
        elif config.logger.name == "wandb":
            self._marker_path.parent.mkdir(exist_ok=True)
            self.run = _start_wandb(config.logger, context, directory, self._options)
            self.logger = WandbLogger(experiment=self.run, save_dir=self._marker_path.parent)

    def log_results(self, metrics: EvaluationMetrics) -> None:
        if self.logger is None:
            return
        final = {f"final/{name}": value for name, value in extract_final_metrics(metrics).items()}
        if isinstance(self.logger, TensorBoardLogger):
            # Its view takes a column's type from one run, and would then hide a null in another.
            plain = {k: "null" if v is None else v for k, v in self._options.items()}
            self.logger.log_hyperparams(plain, final, step=0)
        elif self.run:
            self.run.log(final)
            self._upload_artifacts()
        else:
            self.logger.log_hyperparams(self._options)
            self.logger.log_metrics(final)
        self.logger.finalize("success")
        self._marker_path.touch()

    def _upload_artifacts(self) -> None:
        name = f"knot-{self.run.id}"
        model = wandb.Artifact(name, "model")
        directory, metadata_path = (
            self._directory / "model",
            self._directory / "logs" / "config.json",
        )
        metadata = read_json(directory / metadata_path.name)
        write_json(metadata_path, metadata if self._config.text else _remove_text(metadata))
        for file in (directory / "model.safetensors", metadata_path):
            model.add_file(str(file), policy="immutable", skip_cache=True)
        self.run.log_artifact(model)
        if self._config.text:
            columns: Sequence[Any] = ["id", "question", "response", "passage", "hint"]
            rows = [
                [record.id, record.formatted_question, record.response, text, hint]
                for _, record in read_records(self._directory / "labels.jsonl")
                if record.split == "test" and record.hints
                for text, hint in zip(record.texts, record.hints, strict=True)
            ]
            self.run.log({"test_questions": wandb.Table(list(columns), rows)})


@contextmanager
def track_run(config: TrainConfig, context: RunContext, directory: Path) -> Iterator[Tracker]:
    """A W&B run starts here, so that an invalid login fails before any labeling."""
    tracker, status = Tracker(config, context, directory), 1
    try:
        yield tracker
        status = 0
    finally:
        if run := tracker.run:
            run_path, offline, url = (
                quote(str(Path(run.dir).parent)),
                run.offline,
                run.offline or run.url,
            )
            run.finish(exit_code=status)
            if offline:
                log.info(
                    "W&B recorded offline. To upload, from here: wandb login && wandb sync %s",
                    run_path,
                )
            elif url:
                log.info("W&B: %s", url)
