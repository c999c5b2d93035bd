"""Features of each unit from the cross-encoder's outputs and from its overlap with other units."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from knot.config import Signal
from knot.features import response
from knot.features.cross_encoder import MIN_WORD_LOGIT
from knot.features.encoder import EncoderOutput
from knot.features.lexical import (
    build_feature_table,
    build_keyword_matrix,
    compute_reciprocal_ranks,
)
from knot.records import Floats, Record
from knot.text.tokenization import extract_keywords, split_words

_RELEVANCE_FLOOR = -12.0
_READER_FLOOR = -8.0
_MIN_COPY_OVERLAP = 0.7
_ATTENTION_FLOOR = 1e-6
_PEAK_HEADS = 8

# The order of the columns is part of the model format.
_RELEVANCE_NAMES = (
    *("relevance", "relevance_gap", "relevance_margin", "relevance_share", "relevance_rank"),
    *("response_similarity", "response_similarity_gap"),
)
_READER_NAMES = (
    *("answer_logit", "answer_margin", "answer_share"),
    *("answer_coverage", "answer_sole_coverage", "reader_confidence"),
    *("claim_logit", "claim_gap", "claim_margin", "claim_share"),
    *("alternative_logit", "alternative_margin", "claim_probability"),
)
_LINK_NAMES = (
    *("copy_overlap", "copy_count", "max_similarity", "source_similarity"),
    *("bridge", "bridge_coverage", "added_coverage"),
)

ATTENTION_NAMES = (
    *("prompt_attention", "prompt_attention_share", "prompt_attention_peak"),
    *("response_attention", "response_attention_share", "response_attention_peak"),
    *("response_log_prob", "response_log_prob_gain"),
)


class SignalInputs(NamedTuple):
    """The shortlisted units of a record, and the cross-encoder's outputs for them."""

    record: Record
    relevance: Floats  # [units]
    mean_states: Floats  # [units, width], normalized
    response_similarity: Floats  # [units], the cosine of the mean states; 0 without a response
    word_logits: Sequence[Floats]  # the reader's logit for each word of each unit


def _compute_softmax(logits: Floats) -> Floats:
    """Normalize over all axes. Importing SciPy's function would delay each command."""
    shares: Floats = np.exp(logits - np.logaddexp.reduce(logits, None))
    return shares


def _compute_margins(values: Floats, floor: float) -> Floats:
    """Return each of `values` minus the maximum of `floor` and all other values."""
    second, first = map(float, np.sort(np.append(values, floor))[-2:])
    return values - np.where(values == first, second, first)


def _compute_response_features(inputs: SignalInputs) -> Floats:
    return response.compute_response_features(inputs.record)


def _compute_relevance_features(inputs: SignalInputs) -> Floats:
    logits, similarity = inputs.relevance, inputs.response_similarity
    columns = {
        "relevance": logits,
        "relevance_gap": logits - logits.max(),
        "relevance_margin": _compute_margins(logits, _RELEVANCE_FLOOR),
        "relevance_share": _compute_softmax(logits / 2),
        "relevance_rank": compute_reciprocal_ranks(logits),
        "response_similarity": similarity,
        "response_similarity_gap": similarity - similarity.max(),
    }
    return build_feature_table(columns, _RELEVANCE_NAMES, len(logits))


def _build_keyword_logits(inputs: SignalInputs) -> tuple[Floats, list[str]]:
    """Return the maximum reader logits [units, keywords], -inf where absent, and the keywords."""
    units: list[dict[str, float]] = [{} for _ in inputs.word_logits]
    for unit, text, logits in zip(units, inputs.record.texts, inputs.word_logits, strict=True):
        for word, logit in zip(split_words(text), logits.tolist(), strict=True):
            for keyword in extract_keywords(word):
                unit[keyword] = max(logit, unit.get(keyword, MIN_WORD_LOGIT))
    keywords = sorted({""}.union(*units))  # The empty string guarantees one column.
    columns = {keyword: index for index, keyword in enumerate(keywords)}
    table = np.full((len(units), len(keywords)), -np.inf)
    for row, unit in zip(table, units, strict=True):
        row[[columns[keyword] for keyword in unit]] = list(unit.values())
    return table, keywords


def _pool_logits(table: Floats) -> Floats:
    return np.asarray(np.logaddexp.reduce(table, 1, initial=_READER_FLOOR))


def _compute_reader_features(inputs: SignalInputs) -> Floats:
    """The claim is the response's novel tokens or, without a response, the reader's prediction."""
    table, keywords = _build_keyword_logits(inputs)
    is_present = np.isfinite(table)
    shares = _compute_softmax(table.clip(min=MIN_WORD_LOGIT))
    probabilities = shares.sum(0)
    in_claim = probabilities > probabilities.max() / 2
    if novel_tokens := response.get_novel_tokens(inputs.record):
        in_claim = np.array([keyword in novel_tokens for keyword in keywords])
    total, claim, alternative = map(_pool_logits, (table, table[:, in_claim], table[:, ~in_claim]))
    columns = {
        "answer_logit": total,
        "answer_margin": _compute_margins(total, _READER_FLOOR),
        "answer_share": shares.sum(1),
        "answer_coverage": is_present @ probabilities,
        "answer_sole_coverage": is_present @ (probabilities * (is_present.sum(0) == 1)),
        "reader_confidence": probabilities.max(),
        "claim_logit": claim,
        "claim_gap": claim - claim.max(),
        "claim_margin": claim - alternative.max(),
        "claim_share": shares[:, in_claim].sum(1),
        "alternative_logit": alternative,
        "alternative_margin": alternative - claim.max(),
        "claim_probability": probabilities[in_claim].sum(),
    }
    return build_feature_table(columns, _READER_NAMES, len(table))


def _compute_link_features(inputs: SignalInputs) -> Floats:
    """Relate each unit to the probable sources of the answer, as a copy or as an earlier hop.

    A bridge is a keyword that two units share, and that the question and most other units lack.
    """
    keywords, in_question = build_keyword_matrix(inputs.record.texts, inputs.record.question)
    coverage = response.compute_novel_token_coverage(inputs.record)
    source_probabilities = _compute_softmax(inputs.relevance / 2 + 6 * coverage)
    off_diagonal = 1 - np.eye(len(keywords))
    matches, other_keywords = keywords[:, in_question], keywords[:, ~in_question]
    rarity = other_keywords / np.maximum(1, other_keywords.sum(0) - 1)
    bridges = rarity @ other_keywords.T * off_diagonal
    similarity = inputs.mean_states @ inputs.mean_states.T * off_diagonal
    keyword_counts = keywords.sum(1)
    min_counts: Floats = np.minimum(keyword_counts, keyword_counts[:, None])
    overlap = keywords @ keywords.T * off_diagonal / min_counts.clip(min=1)
    added_coverage = matches @ (1 - matches).T / (in_question.sum() or 1)
    columns = {
        "copy_overlap": overlap @ source_probabilities,
        "copy_count": np.log1p((overlap > _MIN_COPY_OVERLAP).sum(1)),
        "max_similarity": similarity.max(1),
        "source_similarity": similarity @ source_probabilities,
        "bridge": np.log1p(bridges) @ source_probabilities,
        "bridge_coverage": (np.tanh(bridges) * added_coverage) @ source_probabilities,
        "added_coverage": added_coverage @ source_probabilities,
    }
    return build_feature_table(columns, _LINK_NAMES, len(keywords))


def compute_attention_features(output: EncoderOutput, has_response: bool) -> Floats:
    """Return [units, len(ATTENTION_NAMES)] from the `output` of a causal encoder.

    The response's columns are 0 unless `has_response`.
    """
    columns: dict[str, Any] = dict.fromkeys(ATTENTION_NAMES, 0)
    sources = {"prompt": output["prompt_attention"]}
    if has_response and len(output["attention"]):
        sources["response"] = output["attention"].mean(0)
        with_units, without_units = output["log_probs"].mean(0).tolist()
        columns["response_log_prob"] = with_units
        columns["response_log_prob_gain"] = with_units - without_units
    for name, tensor in sources.items():
        attention = tensor.double().numpy() + _ATTENTION_FLOOR
        columns[f"{name}_attention"] = np.log(attention.mean(1))
        columns[f"{name}_attention_share"] = attention.sum(1) / attention.sum()
        columns[f"{name}_attention_peak"] = np.sort(attention)[:, -_PEAK_HEADS:].mean(1)
    return build_feature_table(columns, ATTENTION_NAMES, len(output["prompt_attention"]))


class SignalDefinition(NamedTuple):
    """The columns that a signal adds, and the function that computes them as [units, names]."""

    names: Sequence[str]
    compute_features: Callable[[SignalInputs], Floats]


SIGNALS: dict[Signal, SignalDefinition] = {
    "response": SignalDefinition(response.NAMES, _compute_response_features),
    "relevance": SignalDefinition(_RELEVANCE_NAMES, _compute_relevance_features),
    "reader": SignalDefinition(_READER_NAMES, _compute_reader_features),
    "links": SignalDefinition(_LINK_NAMES, _compute_link_features),
}
