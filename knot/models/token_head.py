"""Token coverage: the noisy-OR whose factors are the words of the response.

W is the number of words in a batch, K of candidate units for a word, and S of subsets.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, softplus

from knot.features.claim_words import ClaimWords
from knot.features.words import PAIR_NAMES, WORD_NAMES, WordInputs
from knot.models.heads import EPSILON
from knot.models.standardizer import Standardizer

_WIDTH = 32
_DROPOUT = 0.1
_MAX_LOGIT = 12.0
_COVERAGE_FLOOR, _CHANCE_DISCOUNT = 0.15, 0.8
# A statement that loses fewer nats than this without any unit hardly depends on the units.
_DEPENDENCE_NATS = 2.0
# A response of up to the first number of words is a short answer, and from the second a sentence.
_SHORT_WORDS, _SENTENCE_WORDS = 5, 12


def sum_rows(values: Tensor, indices: Tensor, row_count: int) -> Tensor:
    """Return [row_count, ...]: the rows of `values`, added to the rows that `indices` names."""
    return values.new_zeros(row_count, *values.shape[1:]).index_add(0, indices, values)


def compute_length_weight(claim: ClaimWords) -> float:
    """Return how much token coverage counts beside the latent factors, from 0 to 1."""
    if claim.is_too_long:
        return 0
    return min(1, max(0, claim.asserted_count - _SHORT_WORDS) / (_SENTENCE_WORDS - _SHORT_WORDS))


class WordFactors(NamedTuple):
    """The weight of each word, and each candidate's coverage of it."""

    weights: Tensor  # [W], in nats
    log_misses: Tensor  # [W, K], log(1 - coverage)

    def compute_drops(self, removed: Tensor) -> Tensor:
        """Return the loss of log-probability [W, S] for `removed` [W, S, K]."""
        log_miss = self.log_misses[..., None]
        removed = removed.to(log_miss.dtype)
        losses = -torch.exp((1 - removed) @ log_miss) * torch.expm1(removed @ log_miss)
        return self.weights[:, None] * losses[..., 0]


def _constrain_coverage(logits: Tensor, inputs: WordInputs) -> Tensor:
    """Return log(1 - coverage) [W, K] for the network's `logits`, within two lexical bounds.

    The network alone gives the scattered matches of a paraphrase nearly 0, and can give a function
    word that matches by chance nearly 1.
    """
    is_function_word, in_question = (
        inputs.words[:, WORD_NAMES.index(name), None] for name in ("is_stopword", "in_question")
    )
    matches, log_runs = (
        inputs.pairs[..., PAIR_NAMES.index(name)] for name in ("stem_match", "total_run")
    )
    is_chance_match = is_function_word * (log_runs.expm1() < 1.5)
    coverage = logits.clamp(max=_MAX_LOGIT).sigmoid() * (1 - _CHANCE_DISCOUNT * is_chance_match)
    floor = _COVERAGE_FLOOR * matches * (1 - is_function_word) * (1 - 0.7 * in_question)
    return (torch.log1p(-coverage) + torch.log1p(-floor)) * (inputs.candidates >= 0)


class TokenHead(nn.Module):
    """Predicts the `WordFactors` of `WordInputs`.

    Args:
        attention_heads: the heads of a causal encoder, or 0 without one.
    """

    def __init__(self, attention_heads: int = 0) -> None:
        super().__init__()
        word_width, pair_width = len(WORD_NAMES), len(PAIR_NAMES)
        self.word_scale, self.pair_scale = Standardizer(word_width), Standardizer(pair_width)
        self.dropout = nn.Dropout(_DROPOUT)
        self.word = nn.Linear(word_width, 2 * _WIDTH)
        self.pair = nn.Linear(2 * pair_width, _WIDTH)
        self.pooled = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.mix = nn.Linear(_WIDTH, _WIDTH)
        self.coverage = nn.Linear(_WIDTH, 1)
        self.weight = nn.Linear(_WIDTH, 1)
        nn.init.constant_(self.coverage.bias, -1.5)
        self.link = SensitivityLink()
        self.causal = _CausalProjection(attention_heads) if attention_heads else None

    def fit_standardizers(self, inputs: Sequence[WordInputs]) -> None:
        """Fit them to `inputs`, unless they have statistics already."""
        if not self.word_scale.mean.any():
            self.word_scale.fit_statistics(torch.cat([each.words for each in inputs]))
            self.pair_scale.fit_statistics(torch.cat([each.pairs.flatten(0, 1) for each in inputs]))

    def forward(self, inputs: WordInputs) -> WordFactors:
        is_padding = inputs.candidates[..., None] < 0

        def pool_candidates(values: Tensor) -> Tensor:
            return values.masked_fill(is_padding, -torch.inf).amax(1, keepdim=True)

        pairs = self.pair_scale(inputs.pairs)
        words = self.word(self.dropout(self.word_scale(inputs.words)))[:, None]
        pairs = self.pair(self.dropout(torch.cat([pairs, pairs - pool_candidates(pairs)], -1)))
        if self.causal is not None:
            attention = inputs.attention.sqrt()
            means = attention.sum(1, keepdim=True) / (~is_padding).sum(1, keepdim=True)
            pairs = pairs + self.causal.attention(self.dropout(attention - means))
            words = words + self.causal.log_probs(torch.log1p(-inputs.log_probs))[:, None]
        hidden = gelu(pairs + words[..., :_WIDTH])
        pooled = self.pooled(pool_candidates(hidden))
        hidden = hidden + gelu(self.mix(hidden) + pooled[..., :_WIDTH])
        weights = 2 * softplus(self.weight(gelu(words + pooled)[:, 0, _WIDTH:]))[:, 0]
        if self.causal is not None:
            # The encoder's loss without the units is the weight, if it is also the teacher.
            encoder_drops = (inputs.log_probs[:, 0] - inputs.log_probs[:, 1]).clamp(min=0)
            trust = torch.tanh(10 * self.causal.trust)
            weights = (weights + trust * (encoder_drops - weights)).clamp(min=0)
        return WordFactors(weights, _constrain_coverage(self.coverage(hidden)[..., 0], inputs))


class SensitivityLink(nn.Module):
    """Converts the drops of statements to answer change. Its weights are offsets from constants."""

    def __init__(self) -> None:
        super().__init__()
        self.shape = nn.Parameter(torch.zeros(3))
        self.mixture = nn.Parameter(torch.zeros(2))

    def forward(self, drops: Tensor, totals: Tensor) -> Tensor:
        """Return the probability that a statement does not survive a removal.

        Args:
            drops: [statements, S], each statement's loss of log-probability.
            totals: [statements, 1], its loss if all units are removed.
        """
        slope, threshold, ceiling = self.shape.to(drops.dtype)
        slope, threshold = 8 * slope.exp(), 0.45 + threshold
        floor = torch.sigmoid(-slope * threshold)
        rise = torch.sigmoid(slope * (drops / (totals + _DEPENDENCE_NATS) - threshold))
        losses = torch.sigmoid(3 + 5 * ceiling) * (rise - floor) / (1 - floor) * (drops > 0)
        return losses.clamp(0, 1 - EPSILON)

    def compute_weights(self) -> Tensor:
        """Return the statements' weight beside the latent factors: for one, and for several."""
        sentence, paragraph = torch.sigmoid(3 + 10 * self.mixture)
        # At exactly 1 a paragraph needs no encoder pass. The rounding keeps the gradient.
        rounded = torch.where(paragraph > 0.95, paragraph - paragraph.detach() + 1, paragraph)
        return torch.stack([sentence, rounded])


class _CausalProjection(nn.Module):
    """Starts at zero, so that it can be added to a head that was trained without it."""

    def __init__(self, attention_heads: int) -> None:
        super().__init__()
        self.attention = nn.Linear(attention_heads, _WIDTH, bias=False)
        self.log_probs = nn.Linear(2, 2 * _WIDTH, bias=False)
        self.trust = nn.Parameter(torch.zeros(()))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
