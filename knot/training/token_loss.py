"""The objective of the token head: likelihood labels, and the survival of statements."""

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from knot.models.heads import EPSILON
from knot.models.network import TokenPrediction
from knot.models.token_batches import TokenBatch
from knot.models.token_head import sum_rows

# Makes this loss about as large as the squared error of answer change.
_SCALE = 0.03
_SPAN_WEIGHT = 10.0
_SURVIVAL_WEIGHT = 3.0
# The error of a span is relative to its largest drop plus this, so that each span counts alike.
_MIN_SPAN_NATS = 8.0


def _average_labeled(losses: Tensor, labels: Tensor) -> Tensor:
    is_labeled = ~labels.isnan()
    return (losses * is_labeled).sum() / is_labeled.sum().clamp(min=1)


def _compute_span_loss(predicted: Tensor, labels: Tensor) -> Tensor:
    known = labels.nan_to_num()
    errors = (predicted - known) / (known.abs().amax(1, keepdim=True) + _MIN_SPAN_NATS)
    losses = smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.25)
    return _SPAN_WEIGHT * _average_labeled(losses, labels)


def compute_token_loss(prediction: TokenPrediction, batch: TokenBatch) -> Tensor:
    """Return the sum of the losses of words, statements, whole responses and survival labels."""
    drops, labels = prediction.word_drops, batch.word_drops
    word_losses = smooth_l1_loss(drops, labels.nan_to_num(), reduction="none")
    statement_drops, statement_labels = (
        sum_rows(values, batch.statement_indices, len(batch.question_indices))
        for values in (drops, labels)
    )
    response_drops = sum_rows(statement_drops, batch.question_indices, len(batch.response_drops))
    lost = prediction.loss_probabilities.clamp(EPSILON, 1 - EPSILON)
    survival_losses = -torch.where(batch.survived == 1, 1 - lost, lost).log()
    return _SCALE * (
        _average_labeled(word_losses, labels)
        + _compute_span_loss(statement_drops, statement_labels)
        + _compute_span_loss(response_drops, batch.response_drops)
        + _SURVIVAL_WEIGHT * _average_labeled(survival_losses, batch.survived)
    )
