"""The support head: a noisy-OR over the causes for which a claim can be unsupported."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
lazy from scipy.special import expit

from knot.records import Floats

# The order of the columns and of the causes is part of the model format.
FEATURE_NAMES = (
    *("bias", "is_phrase", "entailment", "non_entailment", "dependence", "top_score"),
    *("novel_words", "novel_stems", "unquoted_stems", "distant_stems", "distant_context"),
    *("novel_value", "unquoted_value", "other_value", "novel_name", "unquoted_name", "other_name"),
    *("negated_word", "other_polarity"),
)
# For each cause, the features that make it more likely and those that make it less likely.
_SENTENCE_CAUSES = (
    # The units lack its content.
    ("novel_words novel_stems distant_stems", "entailment dependence"),
    # They lack one of its numbers or names. Entailment does not excuse that: its model misses some.
    ("novel_value unquoted_value other_value novel_name unquoted_name non_entailment", ""),
    # A sentence with nearly the same words says something else.
    ("other_name other_value negated_word other_polarity", "entailment distant_stems"),
)
# A short answer or a list item is absent, or is not what its context asks for.
_PHRASE_CAUSES = (
    ("novel_stems unquoted_stems distant_context novel_value", "entailment top_score"),
)
_CAUSES = _SENTENCE_CAUSES + _PHRASE_CAUSES

# [features, causes]: the sign that each weight must have, so that every effect is monotonic.
WEIGHT_SIGNS = np.array(
    [
        [(name in positive.split()) - (name in negative.split()) for positive, negative in _CAUSES]
        for name in FEATURE_NAMES
    ]
)


def stack_features(claims: Sequence[Mapping[str, float]]) -> Floats:
    """Return [len(claims), features] for the features of `claims` by name."""
    rows = [[{"bias": 1.0, **claim}[name] for name in FEATURE_NAMES] for claim in claims]
    return np.array(rows, dtype=float).reshape(-1, len(FEATURE_NAMES))


def compute_log_support(features: Tensor, weights: Tensor) -> Tensor:
    """Return [claims]: the log-probability that no cause applies to a row of `features`."""
    is_phrase = features[:, FEATURE_NAMES.index("is_phrase"), None] > 0
    is_phrase_cause = torch.arange(len(_CAUSES)) >= len(_SENTENCE_CAUSES)
    return (logsigmoid(-features @ weights) * (is_phrase == is_phrase_cause)).sum(1)


class SupportHead(nn.Module):
    """Its weights are buffers, since `fit_support_head` sets them and no optimizer does.

    Attributes:
        claim_weights: [features, causes], the logit of each cause.
        response_weights: the bias and the slope of the logit that a response of several claims is
            unsupported as a whole, given the expected share of its claims that are unsupported.
    """

    claim_weights: Tensor
    response_weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("claim_weights", torch.zeros(WEIGHT_SIGNS.shape))
        self.register_buffer("response_weights", torch.zeros(2))

    def predict_claims(self, features: Floats) -> Floats:
        """Return the probability that each claim is supported, for `stack_features` of them."""
        weights = self.claim_weights.cpu().double()
        return compute_log_support(torch.from_numpy(features), weights).exp().numpy()

    def predict_risk(self, probabilities: Sequence[float]) -> float:
        """Return the probability that some claim is unsupported, given those of their support.

        The errors of one response's claims are correlated, so a product over all of them would
        grow with its length. Its weakest claim counts, and the others through their mean.
        """
        if len(probabilities) < 2:
            return 1 - min(probabilities, default=1.0)
        bias, slope = self.response_weights.tolist()
        logit = bias + slope * (1 - np.mean(probabilities))
        return float(1 - min(probabilities) * expit(-logit))
