"""The LightningModule that trains the estimator."""

import inspect
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader
from transformers import get_cosine_schedule_with_warmup

from knot.api import Knot
from knot.attribution.protocol import Attribution
from knot.config import EncoderConfig, LabelingConfig, ModelConfig, to_overrides, validate_config
from knot.errors import KnotError
from knot.evaluation.metrics import compute_row_metrics
from knot.features.extractor import FeatureExtractor
from knot.models.batches import Batch, Example
from knot.models.heads import HeadFactory
from knot.models.network import Network, Prediction
from knot.models.serialization import (
    Head,
    ModelMetadata,
    TrainingMetadata,
    parse_metadata,
    read_model,
)
from knot.models.support_fitting import fit_support_head
from knot.records import Record
from knot.runtime.extensions import resolve_target, to_target
from knot.runtime.storage import PathLike, create_rng
from knot.training.examples import build_examples, find_labeled_heads
from knot.training.initialization import InitialWeights, inherit_init_options, load_initial_weights
from knot.training.losses import LossFunction, compute_losses
from knot.training.provenance import describe_training
from knot.training.support import build_support_examples, compute_support_loss, load_support_prior
from knot.training.token_loss import compute_token_loss

_TRAINING_KEY = "training_metadata"


def _resolve_loss(target: Mapping[str, Any]) -> LossFunction:
    loss = resolve_target(target)
    return loss() if inspect.isclass(loss.func) else loss


def _iter_examples(dataloaders: Any) -> Iterator[Example]:
    for dataloader in dataloaders if isinstance(dataloaders, list) else [dataloaders]:
        if isinstance(dataloader, DataLoader):
            dataset: Any = dataloader.dataset
            yield from dataset


class KnotModule(LightningModule):
    """The estimator's network, for any `lightning.Trainer`. The frozen encoder is not a submodule.

    Args:
        config: a `ModelConfig`, or a mapping of its options such as `{"factors": 10}`.
        encoder: an `EncoderConfig`, or a mapping of its options.
        head: the class of a custom head, which is called with the width of the unit states.
        loss: a custom loss, called with a `Prediction` and a `Batch`.
        seed: seeds the initial weights and dropout. None uses torch's global seed.
        cache: a directory that keeps the encoder's outputs between runs.
        metadata: rebuilds a stored model, in place of `config` and `encoder`.

    Attributes:
        network: the trainable `torch.nn.Module`.
        metadata: the pinned configs and the description of the training data.
    """

    def __init__(
        self,
        config: ModelConfig | Mapping[str, Any] | None = None,
        encoder: EncoderConfig | Mapping[str, Any] | None = None,
        *,
        head: HeadFactory | None = None,
        loss: LossFunction | None = None,
        seed: int | None = None,
        cache: PathLike | None = None,
        metadata: ModelMetadata | None = None,
    ) -> None:
        super().__init__()
        self.seed = torch.initial_seed() % 2**32 if seed is None else seed
        self.head_class, self.loss_function = head, loss
        self._labeled_heads: set[Head] = set()
        self.metadata = metadata or self._create_metadata(config, encoder)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            self.network = Network(self.config, self.metadata.encoder_width, self.head_class)
            self.initial_weights = InitialWeights()
            if metadata is None:
                self.initial_weights = load_initial_weights(
                    self.network, self.metadata.encoder, self.head_class
                )
        self._record_training_data(self.metadata.training)
        self._cache = None if cache is None else Path(cache).expanduser()
        self._feature_extractor: FeatureExtractor | None = None
        self._evaluation_rows: list[Tensor] = []
        self._token_losses: list[float] = []
        self._support_losses: dict[str, float | None] = {}
        torch.nn.Module.register_state_dict_post_hook(self, KnotModule._export_training_data)
        torch.nn.Module.register_load_state_dict_pre_hook(self, KnotModule._import_training_data)

    def _create_metadata(self, config: Any, encoder: Any) -> ModelMetadata:
        """Resolve the config's `_target_`s, and pin the encoders to their current revisions."""
        options = to_overrides(config)
        for name, extension in (("head", self.head_class), ("loss_function", self.loss_function)):
            if extension is not None:
                options[name] = to_target(extension)
        model = inherit_init_options(validate_config(ModelConfig, options))
        if isinstance(model.head, dict) and self.head_class is None:
            self.head_class = resolve_target(model.head).func
        if model.loss_function and self.loss_function is None:
            self.loss_function = _resolve_loss(model.loss_function)
        encoder = validate_config(EncoderConfig, to_overrides(encoder))
        extractor = FeatureExtractor(encoder, model, None, "cpu")  # Loads no weights.
        return ModelMetadata(
            encoder=extractor.encoder.settings,
            encoder_width=extractor.encoder.width,
            model=extractor.settings,
            training=describe_training(LabelingConfig(), [], None),
        )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: PathLike,
        map_location: torch.device | str | None = None,
        *,
        strict: bool = True,
        weights_only: bool = True,
        **options: Any,
    ) -> Self:
        """Load a `.ckpt`, a run directory or a model directory. No code named in it is run.

        Args:
            map_location: the device of the result. The default is the CPU.
            strict: require the stored weights to match the network's.
            weights_only: Lightning's argument. Checkpoints are always read as weights only.
            options: `head`, `loss`, `seed` and `cache`, as for the constructor.
        """
        metadata, weights = read_model(checkpoint_path)
        module = cls(metadata=metadata, **options)
        module.network.load_state_dict(weights, strict=strict)
        return module.to(map_location or "cpu")

    @property
    def config(self) -> ModelConfig:
        return self.metadata.model

    def get_feature_extractor(self, device: str | None = None) -> FeatureExtractor:
        """Return the frozen encoders, which stay on their first `device` until a stage ends.

        Args:
            device: by default the Trainer's device, or else the module's.
        """
        if self._feature_extractor is None:
            default = self._trainer.strategy.root_device if self._trainer else self.device
            reader = deepcopy(self.network.reader)  # The Trainer moves and casts the original.
            self._feature_extractor = FeatureExtractor(
                self.metadata.encoder, self.config, reader, device or str(default), self._cache
            )
        return self._feature_extractor

    def create_examples(self, records: Sequence[Record], *, augment: bool = True) -> list[Example]:
        """Run the frozen encoders on labeled records. Every rank must call this.

        Args:
            augment: add a copy of each record without its response, so that one model learns both.
        """
        return build_examples(self.get_feature_extractor(), records, augment=augment)

    def to_estimator(self) -> Knot:
        """Return a `Knot` with a copy of the current weights."""
        return Knot(
            self.metadata, deepcopy(self.network), self.get_feature_extractor(), self._cache
        )

    def _record_training_data(self, training: TrainingMetadata) -> None:
        seen = self.initial_weights.seen.union(training["seen"], self.metadata.training["seen"])
        heads = self.initial_weights.heads.union(
            self._labeled_heads, self.metadata.trained_heads, training.get("heads", [])
        )
        self.metadata = self.metadata.model_copy(
            update={"training": training | {"seen": sorted(seen), "heads": sorted(heads)}}
        )

    def forward(self, batch: Batch) -> Prediction:
        prediction: Prediction = self.network(batch)
        return prediction

    def on_train_start(self) -> None:
        if self.config.loss_function and self.loss_function is None:
            name = self.config.loss_function["_target_"]
            raise KnotError(f"the model was trained with the loss {name}; pass it as loss=")
        examples = list(_iter_examples(self.trainer.train_dataloader))
        self._labeled_heads = find_labeled_heads(examples)
        if "support" in self._labeled_heads:
            self._fit_support_head(examples)
        self.network.fit_standardizers(examples)
        has_token_weights = self.config.token_init or "tokens" in self.metadata.trained_heads
        needs_token_labels = not has_token_weights and any(e.tokens for e in examples)
        if needs_token_labels and "tokens" not in self._labeled_heads:
            raise KnotError("model.token_init=null needs likelihood labels, or model.tokens=false")
        datamodule: Any = getattr(self.trainer, "datamodule", None)
        if hasattr(datamodule, "describe_training"):
            self._record_training_data(datamodule.describe_training())
            return
        examples += _iter_examples(self.trainer.val_dataloaders)
        records = [example.record.replace(split="train") for example in examples if example.record]
        self._record_training_data(describe_training(LabelingConfig(), records, None))

    def _fit_support_head(self, examples: Sequence[Example]) -> None:
        """Fit it to convergence before the first epoch. A resumed run has it already."""
        if not (self.trainer.ckpt_path and self.network.support):
            prior = load_support_prior(self.network)
            support_examples = build_support_examples(self.to_estimator(), examples)
            self.network.support = fit_support_head(support_examples, prior).to(self.device)

    def _compute_support_loss(self, split: str) -> float | None:
        """Return the loss on the support labels of `split`. It is the same in every epoch."""
        trainer = self.trainer
        if split not in self._support_losses and not trainer.sanity_checking:
            loaders = trainer.val_dataloaders if split == "dev" else trainer.test_dataloaders
            self._support_losses[split] = compute_support_loss(
                self.to_estimator, _iter_examples(loaders)
            )
        return self._support_losses.get(split)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Dropout then draws the same numbers whether or not the run was interrupted.
        batch_seed = create_rng(self.seed, self.current_epoch, batch_idx).getrandbits(32)
        torch.manual_seed(batch_seed + self.global_rank)

    def _compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        prediction = self(batch)
        if self.loss_function is None or not batch.subset_mask.any():
            losses = compute_losses(prediction, batch, self.config.loss)
        else:
            result = self.loss_function(prediction, batch)
            losses = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if self.network.tokens is not None:
            # DistributedDataParallel needs a gradient for each weight, also without any words.
            token_loss = 0 * parameters_to_vector(self.network.tokens.parameters()).sum()
            if batch.tokens is not None:
                token_loss = token_loss + compute_token_loss(prediction.tokens, batch.tokens)
            losses["loss"] = losses["loss"] + token_loss
            if "tokens" in self._labeled_heads:
                losses["tokens"] = token_loss
        return losses

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        losses = self._compute_losses(batch)
        self.log_dict(
            {f"train/{name}": value for name, value in losses.items()},
            on_step=False,
            on_epoch=True,
            sync_dist=True,
            batch_size=len(batch.labels),
        )
        return losses["loss"]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep weight decay from changing a head that has no labels."""
        for name, weight in self.network.named_parameters():
            is_coverage = name.startswith("tokens.") and not name.startswith("tokens.link.")
            head = "tokens" if is_coverage else "answer_change"
            if self._labeled_heads and head not in self._labeled_heads:
                weight.grad = None

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        prediction = self(batch)
        rows = torch.stack([prediction.subsets, batch.labels])
        self._evaluation_rows.append(rows[:, batch.subset_mask].cpu().double())
        if batch.tokens is not None:
            self._token_losses.append(float(compute_token_loss(prediction.tokens, batch.tokens)))

    def test_step(self, batch: Batch, batch_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx)

    def _log_metrics(self, split: str) -> None:
        predicted, labels = torch.cat(self._evaluation_rows, 1).numpy()
        token_losses = [loss for loss in self._token_losses if loss]
        self._evaluation_rows.clear()
        self._token_losses.clear()
        if np.isnan([*predicted, *token_losses]).any():
            raise KnotError("training diverged; lower model.lr")
        row_metrics = compute_row_metrics(predicted, labels) if len(labels) else {}
        metrics = {name: value or 0.0 for name, value in row_metrics.items()}
        if token_losses:
            metrics["tokens"] = float(np.mean(token_losses))
        if (support_loss := self._compute_support_loss(split)) is not None:
            metrics["support"] = support_loss
        if self.config.tokens or not len(labels):
            sign = -1 if self.config.select == "spearman" else 1
            metrics["loss"] = sign * metrics.get(self.config.select, 0) + metrics.get("tokens", 0)
        self.log_dict({f"{split}/{name}": value for name, value in metrics.items()})

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("dev")
        if self._labeled_heads == {"support"} and self.trainer.state.fn == "fit":
            self.trainer.should_stop = True  # Further epochs would change no weight.

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def predict_step(self, batch: Sequence[Record], batch_idx: int = 0) -> list[Attribution]:
        """Return the attribution of each record, with the scores that `Knot.rank` gives."""
        return list(self.to_estimator().attribute_records(batch))

    def configure_optimizers(self) -> Any:
        config = self.config
        groups: dict[bool, list[Tensor]] = defaultdict(list)
        for name, weight in self.named_parameters():
            if weight.requires_grad:
                groups[name.startswith("network.tokens.")].append(weight)
        optimizer = torch.optim.AdamW(
            [
                {"params": weights, "lr": config.token_lr if is_token_head else config.lr}
                for is_token_head, weights in groups.items()
            ],
            weight_decay=config.weight_decay,
        )
        if not config.anneal or math.isinf(step_count := self.trainer.estimated_stepping_batches):
            return optimizer
        schedule = get_cosine_schedule_with_warmup(
            optimizer, int(step_count // 10), int(step_count)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def teardown(self, stage: str) -> None:
        self._support_losses.clear()
        self._feature_extractor = None

    def _export_training_data(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """A state dict is all that a spawned or forked worker returns to the main process."""
        content = bytearray(json.dumps(self.metadata.training).encode())
        state_dict[prefix + _TRAINING_KEY] = torch.frombuffer(content, dtype=torch.uint8)

    def _import_training_data(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        if (content := state_dict.pop(prefix + _TRAINING_KEY, None)) is not None:
            self._record_training_data(json.loads(bytes(content.tolist())))
        self._feature_extractor = None  # The loaded weights may include another reader.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"].pop(_TRAINING_KEY, None)
        checkpoint["knot"] = self.metadata.model_dump()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._record_training_data(parse_metadata(checkpoint["knot"]).training)
