"""The five terms of the answer-change objective (Eqs. 25-29, 39-40).

Scores, hints, gates and `unit_mask` are [B, N]. Each term is a mean over the questions that it
applies to, and 0 if there are none; the first is a mean over rows.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from knot.config import LossConfig
from knot.models.batches import Batch
from knot.models.network import Prediction

# A custom loss returns a scalar, or named scalars that include `loss`. Each is logged.
LossFunction = Callable[[Prediction, Batch], Tensor | Mapping[str, Tensor]]


def _compute_masked_mean(
    values: Tensor, mask: Tensor, dim: int | tuple[int, ...] | None = None
) -> Tensor:
    return (values * mask).sum(dim) / mask.sum(dim).clamp(min=1)


def _compute_log_softmax(scores: Tensor, unit_mask: Tensor, temperature: float) -> Tensor:
    return (scores / temperature).masked_fill(~unit_mask, -1e9).log_softmax(-1)


def _find_ordered_pairs(hints: Tensor, unit_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 12: the gaps [B, N, N], and where they are positive."""
    gaps = hints[:, :, None] - hints[:, None]
    return gaps, (gaps > 0) & unit_mask[:, :, None] & unit_mask[:, None]


def compute_listwise_loss(
    scores: Tensor, hints: Tensor, unit_mask: Tensor, temperature: float
) -> Tensor:
    """Eqs. 26-27, over the questions whose hints differ."""
    log_target = _compute_log_softmax(hints, unit_mask, temperature)
    divergence = (
        log_target.exp() * (log_target - _compute_log_softmax(scores, unit_mask, temperature))
    ).sum(-1)
    return _compute_masked_mean(
        divergence, _find_ordered_pairs(hints, unit_mask)[1].any(dim=(1, 2))
    )


def compute_pair_loss(scores: Tensor, hints: Tensor, unit_mask: Tensor, margin: float) -> Tensor:
    """Eq. 28."""
    gaps, pairs = _find_ordered_pairs(hints, unit_mask)
    hinge = torch.relu(margin * gaps.clamp(1e-4, 1) - scores[:, :, None] + scores[:, None])
    return _compute_masked_mean(_compute_masked_mean(hinge, pairs, (1, 2)), pairs.any(dim=(1, 2)))


def compute_entropy_loss(scores: Tensor, unit_mask: Tensor, temperature: float) -> Tensor:
    """Eq. 39, over the questions with two units or more."""
    log_share = _compute_log_softmax(scores, unit_mask, temperature)
    sizes = unit_mask.sum(-1)
    return _compute_masked_mean(
        -(log_share.exp() * log_share).sum(-1) / sizes.clamp(min=2).log(), sizes > 1
    )


def compute_losses(prediction: Prediction, batch: Batch, weights: LossConfig) -> dict[str, Tensor]:
    """Return each term, and Eq. 29 as `loss`."""
    scores, hints, unit_mask = prediction.units, batch.hints, batch.unit_mask
    terms = {
        "unit": compute_listwise_loss(scores, hints, unit_mask, weights.temperature),
        "pair": compute_pair_loss(scores, hints, unit_mask, weights.margin),
        "entropy": compute_entropy_loss(scores, unit_mask, weights.entropy_temperature),
        "gate": _compute_masked_mean(
            _compute_masked_mean(prediction.gates, unit_mask, 1), batch.subset_mask.any(1)
        ),
    }
    error = _compute_masked_mean((prediction.subsets - batch.labels) ** 2, batch.subset_mask)
    total = error + sum(getattr(weights, name) * term for name, term in terms.items())
    return {"loss": total, "cf": error, **terms}
