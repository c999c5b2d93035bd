"""Build the support head's inputs for each claim of a response."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knot.attribution.evidence import ResponseEvidence
from knot.attribution.support_claims import ClaimPart, find_claim_parts
from knot.attribution.support_premises import select_premise
from knot.features.support import (
    Hypothesis,
    UnitVocabulary,
    compute_word_features,
    extract_content_stems,
    find_conflicts,
)
from knot.features.word_matching import get_stem
from knot.labeling.answer_matching.entailment import TextPair
from knot.labeling.answer_matching.language import detect_language
from knot.models.support_head import stack_features
from knot.records import Floats
from knot.text.tokenization import locate_words

# The stems of a claim's context together have this multiple of the weight of its own.
_PHRASE_CONTEXT_WEIGHT, _SENTENCE_CONTEXT_WEIGHT = 0.8, 0.1
# A claim depends on its best unit by 1 - 1/e if that unit supplies this many nats.
_BASE_NATS, _NATS_PER_WORD = 1.0, 0.3
_MIN_TRANSLATION_SHARE = 0.5
_MIN_LANGUAGE_WORDS = 20


class ClaimInputs(NamedTuple):
    """All that the support of one claim depends on, except the entailment model's prediction.

    Attributes:
        pair: the premise and the hypothesis that the entailment model reads.
        languages: those of the premise's unit and of the response.
        features: the lexical features by name.
        conflicts: for each feature of a changed detail, the parts of the claim that have it.
    """

    pair: TextPair
    languages: tuple[str, str]
    features: dict[str, float]
    conflicts: dict[str, list[str]]


def build_feature_rows(claims: Sequence[ClaimInputs]) -> Floats:
    """Return [claims, features] for those of `claims` that have a premise."""
    return stack_features([claim.features for claim in claims if claim.pair[0]])


def _compute_stem_weights(evidence: ResponseEvidence, part: ClaimPart) -> dict[str, float]:
    hypothesis, words = part.hypothesis, locate_words(evidence.claim.text)
    nats = {get_stem(words[i].key): evidence.game.weights[i] for i in reversed(part.word_indices)}
    stems = extract_content_stems(hypothesis.text)
    weights = {stem: 1 + float(nats.get(stem, 0)) for stem in stems}
    is_short = hypothesis.is_phrase or hypothesis.is_excerpt
    total = sum(weights.values()) or 1
    total *= _PHRASE_CONTEXT_WEIGHT if is_short else _SENTENCE_CONTEXT_WEIGHT
    context_stems = dict.fromkeys(extract_content_stems(hypothesis.context))
    return {stem: total / len(context_stems) for stem in context_stems} | weights


def _format_hypothesis(hypothesis: Hypothesis) -> str:
    text, context = hypothesis.text, hypothesis.context
    if not hypothesis.is_phrase:
        return text[:1].upper() + text[1:]
    return f"{context.rstrip('?.: ')}: {text.rstrip('.')}."


def _build_inputs(
    evidence: ResponseEvidence,
    part: ClaimPart,
    scores: Floats,
    units: UnitVocabulary,
    language: str,
) -> ClaimInputs:
    hypothesis, game, indices = part.hypothesis, evidence.game, list(part.word_indices)
    texts = [units.texts[index] for index in np.argsort(-scores, kind="stable")]
    premise = select_premise(texts, _compute_stem_weights(evidence, part))
    question = evidence.record.question
    features = compute_word_features(hypothesis, premise, units)
    nats = (game.weights[indices] @ game.coverage[indices]).max(initial=0)
    features["dependence"] = -math.expm1(-nats / (_BASE_NATS + _NATS_PER_WORD * len(indices)))
    # The scores of a short answer come from the answer-change head, which reads the question.
    is_full_response = len(indices) == len(evidence.claim.spans)
    features["top_score"] = scores.max(initial=0) if is_full_response else features["dependence"]
    features["is_phrase"] = hypothesis.is_phrase
    conflicts = find_conflicts(hypothesis, premise, units, question, language)
    languages = detect_language(texts[0] if texts else ""), language
    if len(set(languages)) > 1 and features["unquoted_stems"] > _MIN_TRANSLATION_SHARE:
        # A translation shares only its numbers with its source.
        features = dict.fromkeys(features, 0.0)
        conflicts = {name: parts if "value" in name else [] for name, parts in conflicts.items()}
    features |= {name: float(bool(parts)) for name, parts in conflicts.items()}
    return ClaimInputs(
        (premise.text, _format_hypothesis(hypothesis)), languages, features, conflicts
    )


def build_claim_inputs(evidence: ResponseEvidence) -> list[list[ClaimInputs]]:
    """Return the inputs for the claims in each span of `evidence`."""
    record, word_spans = evidence.record, evidence.claim.spans
    # A short response has too few words to show its language, which is usually the question's.
    is_short = len(word_spans) < _MIN_LANGUAGE_WORDS
    text = evidence.claim.text
    language = detect_language(f"{text} {record.question}" if is_short else text)
    units = UnitVocabulary(record.texts)

    def compute_scores(parts: Sequence[ClaimPart], span_scores: Floats) -> Floats:
        if len(parts) < 2:
            return span_scores[None][: len(parts)]
        spans = [
            (word_spans[p.word_indices[0]][0], word_spans[p.word_indices[-1]][1]) for p in parts
        ]
        return evidence.game.compute_shapley(spans)

    return [
        [
            _build_inputs(evidence, part, scores, units, language)
            for part, scores in zip(parts, compute_scores(parts, span_scores), strict=True)
        ]
        for parts, span_scores in zip(find_claim_parts(evidence), evidence.scores, strict=True)
    ]
