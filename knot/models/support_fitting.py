"""Fit the support head to labeled spans, by penalized maximum likelihood."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid
lazy from scipy.optimize import Bounds, minimize

from knot.errors import KnotError
from knot.models.support_head import WEIGHT_SIGNS, SupportHead, compute_log_support
from knot.models.token_head import sum_rows
from knot.records import Floats

# Annotators disagree, so a label is taken to be wrong with this probability.
_LABEL_NOISE = 0.02
# The precision of the Gaussian prior of each weight: around a fitted head's, or around 0.
_PRIOR_PRECISION, _ZERO_PRECISION = 4.0, 0.5
# The expected share of unsupported claims spans a small range, so its slope is large.
_RESPONSE_PRECISION_FACTOR = 0.02
_INITIAL_BIAS = -3.0


class SupportExample(NamedTuple):
    """The labeled spans of one response.

    Attributes:
        features: for each span, [claims, features].
        labels: for each span, whether all its claims are supported.
        weight: how much each label counts.
    """

    features: Sequence[Floats]
    labels: Sequence[bool]
    weight: float = 1


def _compute_cross_entropy(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    probabilities = _LABEL_NOISE + (1 - 2 * _LABEL_NOISE) * log_probabilities.exp()
    return -torch.where(labels, probabilities, 1 - probabilities).log()


def _create_claim_loss(examples: Sequence[SupportExample]) -> Callable[[Tensor], Tensor] | None:
    """Return the function from claim weights to each span's loss; None if no span has a claim."""
    spans = [
        (features, label, example.weight)
        for example in examples
        for features, label in zip(example.features, example.labels, strict=True)
        if len(features)
    ]
    if not spans:
        return None
    tables, labels, label_weights = zip(*spans, strict=True)
    features, counts = torch.from_numpy(np.vstack(tables)), torch.tensor(list(map(len, tables)))
    span_indices = torch.repeat_interleave(counts)

    def compute_losses(weights: Tensor) -> Tensor:
        sums = sum_rows(compute_log_support(features, weights), span_indices, len(spans))
        return _compute_cross_entropy(sums, torch.tensor(labels)) * torch.tensor(label_weights)

    return compute_losses


def _minimize_loss(
    compute_losses: Callable[[Tensor], Tensor],
    signs: NDArray[np.int_],
    center: Floats,
    precision: Floats | float,
) -> Tensor:
    """Return the weights with `signs` that minimize the losses and the distance from `center`.

    The first row holds biases, which are unbounded. Any other weight of sign 0 stays 0.
    """

    def evaluate(values: Floats) -> tuple[float, Floats]:
        weights = torch.tensor(values.reshape(signs.shape), requires_grad=True)
        loss, offsets = compute_losses(weights).sum(), weights.detach().numpy() - center
        gradient = torch.autograd.grad(loss, weights)[0].numpy() + precision * offsets
        return loss.item() + float(np.sum(precision * offsets**2)) / 2, gradient.ravel()

    lower, upper = np.where(signs < 0, -np.inf, 0), np.where(signs > 0, np.inf, 0)
    lower[0], upper[0] = -np.inf, np.inf
    bounds = Bounds(lower.ravel(), upper.ravel())
    with torch.enable_grad():
        result = minimize(evaluate, center.ravel(), jac=True, method="L-BFGS-B", bounds=bounds)
    return torch.from_numpy(result.x.reshape(signs.shape)).float()


def _fit_response_weights(
    head: SupportHead, examples: Sequence[SupportExample], center: Floats, precision: float
) -> Tensor:
    rows = [
        (1 - head.predict_claims(features).mean(), all(example.labels))
        for example in examples
        if len(features := np.vstack(example.features)) > 1
    ]
    shares, labels = torch.tensor(rows, dtype=torch.float64).reshape(-1, 2).T

    def compute_losses(weights: Tensor) -> Tensor:
        return _compute_cross_entropy(logsigmoid(-weights[0] - weights[1] * shares), labels > 0)

    return _minimize_loss(compute_losses, np.array([0, 1]), center, precision)


def fit_support_head(examples: Sequence[SupportExample], prior: SupportHead | None) -> SupportHead:
    """Return the head that fits `examples`, with weights near those of `prior` or else small."""
    if (compute_losses := _create_claim_loss(examples)) is None:
        raise KnotError("no span with a support label has a claim and a record with units")
    head, precision = SupportHead(), _PRIOR_PRECISION if prior else _ZERO_PRECISION
    center, response_center = np.zeros(WEIGHT_SIGNS.shape), np.array([_INITIAL_BIAS, 0])
    center[0] = _INITIAL_BIAS
    if prior:
        center, response_center = (b.cpu().double().numpy() for b in prior.buffers())
    head.claim_weights = _minimize_loss(compute_losses, WEIGHT_SIGNS, center, precision)
    response_precision = precision * _RESPONSE_PRECISION_FACTOR
    head.response_weights = _fit_response_weights(
        head, examples, response_center, response_precision
    )
    return head


def compute_mean_loss(head: SupportHead, examples: Sequence[SupportExample]) -> float | None:
    """Return the mean loss of `head` on the spans of `examples`; None if none has a claim."""
    compute_losses = _create_claim_loss(examples)
    return compute_losses and compute_losses(head.claim_weights.cpu().double()).mean().item()
