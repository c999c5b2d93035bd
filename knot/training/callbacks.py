"""The callbacks and the checkpoint plugin of `train_estimator`."""

from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.io import TorchCheckpointIO

from knot.runtime.progress import create_progress_bar
from knot.runtime.storage import write_bytes


class StderrProgressBar(Callback):
    """Lightning's own progress bars write to standard output, which is reserved for results."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        remaining_steps = int(trainer.estimated_stepping_batches) - trainer.global_step
        batch_count = remaining_steps * trainer.accumulate_grad_batches
        self._progress_bar = create_progress_bar("training", batch_count, "batch")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._progress_bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and "dev/mse" in trainer.callback_metrics:
            error = float(trainer.callback_metrics["dev/mse"])
            self._progress_bar.set_postfix_str(f"dev MSE {error:.3f}", refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._progress_bar.close()


class ResumableEarlyStopping(EarlyStopping):
    """A run that had stopped early does not train for another epoch when it is resumed."""

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint of format version 1."""
        return f"_Stopping{ {'monitor': self.monitor, 'mode': self.mode}!r}"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = self.wait_count >= self.patience


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's temporary file may be on another file system, where a rename is not atomic."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        torch.save(checkpoint, content := BytesIO())
        write_bytes(Path(path), content.getvalue())
