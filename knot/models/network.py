"""Set transformer, lexical fusion, gate, subset head and rank head (Eqs. 14-24)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from knot.config import ModelConfig
from knot.errors import KnotError
from knot.features.extractor import count_features
from knot.features.reader import Reader
from knot.models.batches import Batch, Example
from knot.models.heads import AdditiveHead, CoverageHead, HeadFactory, TwoSidedHead
from knot.models.standardizer import Standardizer
from knot.models.support_head import SupportHead
from knot.models.token_batches import TokenBatch
from knot.models.token_head import TokenHead, sum_rows


class TokenPrediction(NamedTuple):
    """For the W words and M statements of a `TokenBatch`."""

    word_drops: Tensor  # [W, S], in nats
    loss_probabilities: Tensor  # [M, S], that the statement does not survive


class Prediction(NamedTuple):
    subsets: Tensor  # [B, S]
    units: Tensor  # [B, N]
    gates: Tensor  # [B, N]
    tokens: TokenPrediction | None = None


class Analysis(NamedTuple):
    """All that does not depend on what is removed."""

    states: Tensor  # [B, N, width]
    gates: Tensor  # [B, N], zero on padding
    ranks: Tensor  # [B, N], zero without a rank head


def _create_head(config: ModelConfig, width: int, head_class: HeadFactory | None) -> nn.Module:
    if isinstance(config.head, dict):
        # The config may come from a file, so its `_target_` is never imported here.
        arguments = dict(config.head)
        name = arguments.pop("_target_")
        if head_class is None:
            raise KnotError(
                f"the model has the custom head {name!s:.200}, and a model file never runs code; "
                "pass its class as head= in Python, head._target_= to evaluate, or --head"
            )
        return head_class(width, **arguments)
    if config.head == "two_sided":
        return TwoSidedHead(width, config.factors, config.rivals)
    if config.head == "coverage":
        return CoverageHead(width, config.factors)
    return AdditiveHead(width)


class Network(nn.Module):
    def __init__(
        self, settings: ModelConfig, encoder_width: int, head: HeadFactory | None = None
    ) -> None:
        super().__init__()
        width, features = settings.width or encoder_width, count_features(settings)
        self.settings = settings
        self.embedding_scale = Standardizer(encoder_width)
        self.lexical_scale = Standardizer(features)
        self.lexical_dropout = nn.Dropout(settings.feature_dropout)
        self.project = nn.Linear(encoder_width, width) if settings.width else nn.Identity()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width,
                nhead=math.gcd(width, 8),
                dim_feedforward=4 * width,
                dropout=settings.dropout,
                activation="gelu",
                batch_first=True,
            )
            for _ in range(settings.layers)
        )
        self.lexical = None
        if settings.lexical:
            self.lexical = nn.Sequential(
                nn.Linear(features, width), nn.GELU(), nn.Linear(width, width)
            )
            self.eta = nn.Parameter(torch.ones(()))
        self.gate = nn.Linear(width, 1) if settings.gate else None
        self.head = _create_head(settings, width, head)
        self.rank = nn.Linear(width, 1) if settings.rank_head else None
        # Frozen, and here only so that it is stored with the weights that rely on it.
        self.reader = Reader().requires_grad_(False) if "reader" in settings.signals else None
        self.tokens = TokenHead(settings.attention_heads or 0) if settings.tokens else None
        # It exists only once it is fitted, so that other models keep their stored form.
        self.support: SupportHead | None = None
        nn.Module.register_load_state_dict_pre_hook(self, Network._create_support_head)

    def _create_support_head(self, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
        if self.support is None and any(name.startswith(f"{prefix}support.") for name in weights):
            self.support = SupportHead().to(self.embedding_scale.mean.device)

    @property
    def has_statistics(self) -> bool:
        """Whether the standardizers have been fitted, or loaded from a trained model."""
        return bool(self.embedding_scale.mean.any())

    def fit_standardizers(self, examples: Sequence[Example]) -> None:
        """Fit those that have no statistics yet."""
        if not self.has_statistics and (labeled := [e for e in examples if len(e.labels)]):
            self.embedding_scale.fit_statistics(torch.cat([e.embeddings for e in labeled]))
            self.lexical_scale.fit_statistics(torch.cat([e.features for e in labeled]))
        if self.tokens is not None and (inputs := [e.tokens.inputs for e in examples if e.tokens]):
            self.tokens.fit_standardizers(inputs)

    def compute_states(self, batch: Batch) -> Tensor:
        """Eqs. 14-15: [B, N, width]."""
        states: Tensor = self.project(self.embedding_scale(batch.embeddings))
        fused = torch.zeros_like(states)
        if self.lexical is not None:
            fused = self.eta * self.lexical(
                self.lexical_dropout(self.lexical_scale(batch.features))
            )
        states = self.settings.embedding_weight * states
        if self.settings.signals:  # Units can then be compared by their signals.
            states = states + fused
        # With a mask, torch imports SymPy, which delays the scoring of a single record.
        padding = None if batch.unit_mask.all() else ~batch.unit_mask
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=padding)
        return states + fused

    def analyze_units(self, batch: Batch) -> Analysis:
        states, gates = self.compute_states(batch).float(), batch.unit_mask.float()
        with _disable_autocast(states):
            ranks = 0 * gates if self.rank is None else torch.sigmoid(self.rank(states))[..., 0]
            if self.gate is not None:
                gates = gates * torch.sigmoid(self.gate(states))[..., 0]
        return Analysis(states, gates, ranks)

    def combine_scores(self, effects: Tensor, ranks: Tensor) -> Tensor:
        """Eq. 24."""
        rho = 1 if self.rank is None else self.settings.rho
        return rho * effects + (1 - rho) * ranks

    def forward(self, batch: Batch) -> Prediction:
        analysis = self.analyze_units(batch)
        with _disable_autocast(analysis.states):
            subsets, effects = self.head(analysis.states, analysis.gates, batch.removed)
        # Shapley values cost too much to train through, so the rank head gets the ranking loss.
        is_two_sided = isinstance(self.head, TwoSidedHead)
        units = analysis.ranks if is_two_sided else self.combine_scores(effects, analysis.ranks)
        if self.tokens is None or batch.tokens is None:
            return Prediction(subsets, units, analysis.gates)
        with _disable_autocast(analysis.states):
            subsets, tokens = _apply_token_head(self.tokens, batch.tokens, subsets)
        return Prediction(subsets, units, analysis.gates, tokens)


def _apply_token_head(
    head: TokenHead, batch: TokenBatch, sensitivities: Tensor
) -> tuple[Tensor, TokenPrediction]:
    """Return `sensitivities` [B, S] mixed with those of the statements, and the prediction."""
    factors, statement_count = head(batch.inputs), len(batch.question_indices)
    all_removed = torch.ones_like(batch.inputs.candidates[:, None], dtype=torch.bool)
    word_drops = factors.compute_drops(torch.cat([batch.removed, all_removed], 1))
    statement_drops = sum_rows(word_drops, batch.statement_indices, statement_count)
    drops, totals = statement_drops[:, :-1], statement_drops[:, -1:]
    # Answer-change labels calibrate the link, and do not change the coverage.
    question_count, subset_count = sensitivities.shape
    padded_drops = nn.functional.pad(drops, (0, subset_count))[:, :subset_count]
    log_survival = torch.log1p(-head.link(padded_drops.detach(), totals.detach()))
    changes = -torch.expm1(sum_rows(log_survival, batch.question_indices, question_count))
    is_paragraph = batch.question_indices.bincount(minlength=question_count) > 1
    weights = batch.length_weights * head.link.compute_weights()[is_paragraph.long()]
    mixed = sensitivities + weights[:, None] * (changes - sensitivities)
    return mixed, TokenPrediction(word_drops[:, :-1], head.link(drops, totals))


def _disable_autocast(states: Tensor) -> torch.autocast:
    """Half precision cannot hold 1 - EPSILON."""
    return torch.autocast(states.device.type, enabled=False)
