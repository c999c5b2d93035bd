"""The inputs of token coverage: features of each response word, and of its candidate units."""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from knot.features.claim_words import ClaimWords
from knot.features.encoder import EncoderOutput
from knot.features.word_matching import (
    MATCH_NAMES,
    Floats32,
    Integers,
    WordIds,
    encode_words,
    match_words,
)
from knot.records import Record
from knot.text.tokenization import FUNCTION_WORDS, locate_words

# Each statement has this many candidates, so predictions do not drift as distractors are added.
CANDIDATE_COUNT = 12
_SEGMENT_WORDS = 80

# The order of the columns is part of the model format.
WORD_NAMES = (
    *("is_stopword", "is_number", "is_capitalized", "word_length", "in_question", "in_history"),
    *("is_repeated", "is_repeated_bigram", "after_question_word", "after_stopword"),
    *("statement_position", "response_position", "after_punctuation", "before_punctuation"),
)
UNIT_NAMES = (
    *("statement_overlap", "statement_rare_overlap", "response_overlap", "question_overlap"),
    *("unit_length", "unit_position"),
)
PAIR_NAMES = (*MATCH_NAMES, *UNIT_NAMES)


class WordInputs(NamedTuple):
    """The inputs of the token head for one record, which has W words and K candidates."""

    words: Tensor  # [W, features]
    pairs: Tensor  # [W, K, features]
    candidates: Tensor  # [W, K], unit indices; -1 on padding
    attention: Tensor  # [W, K, heads], with no heads unless the encoder is causal
    log_probs: Tensor  # [W, 2], the causal encoder's with all units and with none; else zero


def _find_repeats(keys: Sequence[object]) -> list[bool]:
    first_indices: dict[object, int] = {}
    return [first_indices.setdefault(key, index) < index for index, key in enumerate(keys)]


def _compute_word_columns(
    claim: ClaimWords, ids: WordIds, question: WordIds, history: WordIds
) -> dict[str, Floats32]:
    words, text = locate_words(claim.text), claim.text
    stems, statement_indices = ids.stems.tolist(), np.array(claim.statement_indices)
    positions = np.arange(len(words))
    is_stopword = np.array([word.key in FUNCTION_WORDS for word in words])
    in_question = np.isin(ids.stems, question.stems)
    has_punctuation = [
        bool(text[left.end : right.start].strip()) for left, right in pairwise(words)
    ]
    columns = {
        "is_stopword": is_stopword,
        "is_number": [word.key[-1:].isdigit() for word in words],
        "is_capitalized": [text[word.start].isupper() for word in words],
        "word_length": np.log([word.end - word.start for word in words]),
        "in_question": in_question,
        "in_history": np.isin(ids.stems, history.stems),
        "is_repeated": _find_repeats(stems),
        "is_repeated_bigram": _find_repeats(list(zip([-1, *stems], stems, strict=False))),
        "after_question_word": [False, *in_question[:-1]],
        "after_stopword": [False, *is_stopword[:-1]],
        "statement_position": 1
        / (1 + positions - statement_indices.searchsorted(statement_indices)),
        "response_position": np.log1p(positions.clip(max=60)),
        "after_punctuation": [True, *has_punctuation],
        "before_punctuation": [*has_punctuation, True],
    }
    return {name: np.array(values, dtype=np.float32) for name, values in columns.items()}


def _iter_segments(statement_indices: Sequence[int]) -> Iterator[slice]:
    """Yield the words of each statement, in several parts if it is very long."""
    for _, indices in groupby(range(len(statement_indices)), statement_indices.__getitem__):
        for part in batched(indices, _SEGMENT_WORDS, strict=False):
            yield slice(part[0], part[-1] + 1)


def _build_presence(stems: Integers, units: Sequence[WordIds]) -> Floats32:
    """Return [len(stems), units]: 1 where a unit has the stem."""
    return np.array([np.isin(stems, unit.stems) for unit in units], dtype=np.float32).T


def _compute_shares(weights: Floats32, presence: Floats32) -> Floats32:
    shares: Floats32 = weights @ presence / (weights.sum() + 0.5)
    return shares


def build_word_inputs(
    record: Record, claim: ClaimWords, output: EncoderOutput | None
) -> WordInputs:
    """Return the inputs for the words of `claim`, from `record` and any causal `output`."""
    attention = torch.zeros(len(claim.spans), len(record.texts), 0)
    log_probs = torch.zeros(len(claim.spans), 2)
    if output and "attention" in output:
        attention, log_probs = output["attention"], output["log_probs"]
    history = " ".join(text for _, text in record.turns)
    ids, question, history_ids, *units = encode_words(
        [claim.text, record.question, history, *record.texts]
    )
    columns = _compute_word_columns(claim, ids, question, history_ids)
    weights = (1 - 0.85 * columns["is_stopword"]) * (1 - 0.7 * columns["in_question"])
    weights *= 1 - 0.5 * columns["is_repeated"]
    presence = _build_presence(ids.stems, units)
    rare_weights = weights / presence.sum(1).clip(min=1)
    is_keyword = [word.key not in FUNCTION_WORDS for word in locate_words(record.question)]
    keywords = np.unique(question.stems[np.array(is_keyword, dtype=bool)])
    unit_columns = {
        "response_overlap": _compute_shares(weights, presence),
        "question_overlap": _build_presence(keywords, units).sum(0) / (len(keywords) + 0.5),
        "unit_length": np.log1p([min(len(unit.words), 100) for unit in units]),
        "unit_position": (np.arange(len(units)) + 0.5) / len(units),
    }
    pairs, candidates = [], []
    for part in _iter_segments(claim.statement_indices):
        overlap = _compute_shares(weights[part], presence[part])
        rare_overlap = _compute_shares(rare_weights[part], presence[part])
        unit_columns |= {"statement_overlap": overlap, "statement_rare_overlap": rare_overlap}
        priority = overlap + rare_overlap + 0.1 * unit_columns["question_overlap"]
        unit_attention = attention[part].sum((0, 2)).numpy()
        priority += unit_attention / (unit_attention.max() or 1)
        selected = np.sort(np.argsort(-priority, kind="stable")[:CANDIDATE_COUNT])
        segment = WordIds(ids.words[part], ids.stems[part])
        matches = match_words(segment, weights[part], keywords, [units[i] for i in selected])
        table = np.stack([unit_columns[name][selected] for name in UNIT_NAMES], -1)
        pairs.append(np.dstack([matches, np.broadcast_to(table, (len(matches), *table.shape))]))
        candidates.append(np.tile(selected, (len(matches), 1)))
    indices = torch.from_numpy(np.concatenate(candidates))
    return WordInputs(
        torch.from_numpy(np.stack([columns[name] for name in WORD_NAMES], -1)),
        torch.from_numpy(np.concatenate(pairs)).float(),
        indices,
        attention[torch.arange(len(indices))[:, None], indices],
        log_probs,
    )
