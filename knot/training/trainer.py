"""The Lightning Trainer of `train_estimator`, with early stopping, checkpoints and resuming."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy

from knot.config import TrainConfig
from knot.errors import KnotError, summarize_error
from knot.models.serialization import read_model
from knot.runtime.hub import resolve_device
from knot.runtime.run_directory import RunDirectory
from knot.training.callbacks import AtomicCheckpointIO, ResumableEarlyStopping, StderrProgressBar
from knot.training.datamodule import KnotDataModule
from knot.training.module import KnotModule

log = logging.getLogger(__name__)


@contextmanager
def _suppress_lightning_advice() -> Iterator[None]:
    """Its tips and warnings are about a Trainer that the caller does not construct."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        logger.setLevel(level)


def get_trainer_options(config: TrainConfig) -> dict[str, Any]:
    """Return `config.trainer` with `max_epochs` resolved."""
    options = config.trainer.model_dump()
    if options["max_epochs"] is None:
        options["max_epochs"] = config.model.epochs
    return options


def _create_callbacks(
    config: TrainConfig, directory: Path, selects_on_loss: bool
) -> list[Callback]:
    metric = config.model.select
    monitor: dict[str, Any] = {
        "monitor": f"dev/{metric}",
        "mode": "max" if metric == "spearman" else "min",
    }
    if selects_on_loss:
        monitor = {"monitor": "dev/loss", "mode": "min"}
    files: dict[str, Any] = {"dirpath": directory / "checkpoints", "enable_version_counter": False}
    callbacks: list[Callback] = [
        ResumableEarlyStopping(patience=config.model.patience, **monitor),
        ModelCheckpoint(filename="best", **monitor, **files),
        ModelCheckpoint(filename="last", **files),
    ]
    if config.trainer.enable_progress_bar:
        callbacks.append(StderrProgressBar())
    return callbacks


def _check_trainer(trainer: Trainer, process_count: int) -> None:
    if trainer.num_devices * trainer.num_nodes > process_count:
        raise KnotError(
            "trainer: train_estimator runs on one device; for more, use `knot train`, or "
            "KnotModule with your own Trainer"
        )
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise KnotError("trainer: precision must be 32-true, bf16-mixed or 16-mixed")
    is_too_short = (trainer.max_epochs or 0) < (trainer.check_val_every_n_epoch or 1)
    is_disabled = trainer.max_steps == 0 or not trainer.limit_val_batches
    if is_too_short or is_disabled or getattr(trainer, "fast_dev_run", False):
        raise KnotError(
            "trainer: these options never reach the validation that selects a checkpoint"
        )


@_suppress_lightning_advice()
def create_trainer(
    config: TrainConfig,
    directory: RunDirectory,
    callbacks: Sequence[Callback],
    logger: Logger | None = None,
    *,
    selects_on_loss: bool = False,
) -> Trainer:
    """Return a Trainer for the processes that are running already. It launches none.

    With `selects_on_loss`, `dev/loss`, which includes the token head's, selects the checkpoint.
    """
    process_count = directory.distributed_context.size
    options: dict[str, Any] = get_trainer_options(config)
    options |= {
        "accelerator": resolve_device(config.device).type,
        "callbacks": [*_create_callbacks(config, directory.path, selects_on_loss), *callbacks],
        "plugins": [AtomicCheckpointIO()],
        "logger": logger or False,
        "default_root_dir": directory.path,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
    }
    if options.pop("strategy", "auto") not in ("auto", "ddp"):
        raise KnotError("trainer: strategy must be auto or ddp")
    if process_count > 1:  # Ablations leave some weights unused.
        options["strategy"] = DDPStrategy(find_unused_parameters=True)
    else:  # Lightning would reject an allocation such as `sbatch --ntasks=8`.
        options["plugins"].append(LightningEnvironment())
    try:
        trainer = Trainer(**options)
    except Exception as error:
        raise KnotError(f"trainer: {summarize_error(error)}") from None
    _check_trainer(trainer, process_count)
    return trainer


@_suppress_lightning_advice()
def fit_resumably(
    trainer: Trainer, module: KnotModule, datamodule: KnotDataModule, directory: RunDirectory
) -> Path:
    """Train from the run's last checkpoint, if it has one, and return the best checkpoint."""
    last_checkpoint = None
    if directory.has_file("checkpoints/last.ckpt"):
        read_model(last_checkpoint := directory.path / "checkpoints" / "last.ckpt")
        log.info("Resuming from %s.", last_checkpoint)
    try:
        trainer.fit(module, datamodule=datamodule, ckpt_path=last_checkpoint, weights_only=True)
    except SystemExit:  # Lightning exits on a signal, and after SIGTERM it would report success.
        raise KeyboardInterrupt from None
    except MisconfigurationException as error:
        raise KnotError(f"trainer: {summarize_error(error)}") from None
    return directory.path / "checkpoints" / "best.ckpt"
