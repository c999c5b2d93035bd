"""The words of a batch's responses, and their labels, as tensors.

W is the number of words, K of candidate units for a word, M of statements and S of subsets.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from knot.features.claim_words import ClaimWords
from knot.features.words import WordInputs
from knot.likelihoods import Likelihoods, build_span_matrix
from knot.models.token_head import compute_length_weight
from knot.records import Floats, Mask, Record, build_removal_mask


class TokenBatch(NamedTuple):
    """The words of all questions, concatenated. A label that is absent or padding is NaN."""

    inputs: WordInputs
    removed: Tensor  # [W, S, K] bool
    statement_indices: Tensor  # [W]
    question_indices: Tensor  # [M], the row in the `Batch` of each statement
    length_weights: Tensor  # [B], 0 for a question without words
    word_drops: Tensor  # [W, S]
    response_drops: Tensor  # [B, S], only if the teacher scores nothing but the whole response
    survived: Tensor  # [M, S], 1 or 0


def _sum_word_drops(likelihoods: Likelihoods, record: Record, claim: ClaimWords) -> Floats:
    """Return [W, S]. A word has the tokens up to the next word, or to the end of its statement."""
    statements = record.statements
    starts = [start for start, _ in claim.spans]
    ends = [
        min(next_start, statements[index].end)
        for next_start, index in zip(
            [*starts[1:], len(likelihoods.response)], claim.statement_indices, strict=True
        )
    ]
    matrix = build_span_matrix(likelihoods.spans, list(zip(starts, ends, strict=True)))
    drops: Floats = matrix.T @ likelihoods.drops.T
    return drops


def _create_unlabeled_batch(claim: ClaimWords, inputs: WordInputs, removed: Mask) -> TokenBatch:
    statement_indices = torch.tensor(claim.statement_indices).unique(return_inverse=True)[1]
    word_count, statement_count = len(statement_indices), int(statement_indices.max()) + 1
    return TokenBatch(
        inputs,
        torch.from_numpy(removed)[:, inputs.candidates].transpose(0, 1),
        statement_indices,
        torch.zeros(statement_count, dtype=torch.long),
        torch.tensor([float(compute_length_weight(claim))]),
        *(torch.full((rows, len(removed)), torch.nan) for rows in (word_count, 1, statement_count)),
    )


def create_likelihood_batch(claim: ClaimWords, inputs: WordInputs, record: Record) -> TokenBatch:
    """Return the batch of one `record`, whose `response` is the text of its `likelihoods`."""
    likelihoods = record.likelihoods
    assert likelihoods is not None
    batch = _create_unlabeled_batch(
        claim, inputs, build_removal_mask(likelihoods.removed, len(record.texts))
    )
    if len(likelihoods.spans) == 1:
        return batch._replace(response_drops=torch.tensor(likelihoods.drops.sum(1)[None]).float())
    drops = _sum_word_drops(likelihoods, record, claim)
    return batch._replace(word_drops=torch.tensor(drops).float())


def create_answer_change_batch(claim: ClaimWords, inputs: WordInputs, record: Record) -> TokenBatch:
    """Return the batch of one `record`, for its `subsets` and their `survived` labels."""
    batch = _create_unlabeled_batch(claim, inputs, record.removed)
    indices, statement_count = sorted(set(claim.statement_indices)), len(record.statements)
    for column, subset in enumerate(record.subsets or []):
        if subset.survived and len(subset.survived) == statement_count:
            batch.survived[:, column] = torch.tensor(subset.survived)[indices]
    return batch


def _concatenate_padded(tensors: Sequence[Tensor], value: float = 0) -> Tensor:
    """Concatenate along the first dimension, after padding the others to a common size."""
    shape = np.max([tensor.shape[1:] for tensor in tensors], 0).tolist()

    def pad_tensor(tensor: Tensor) -> Tensor:
        gaps = [size - length for size, length in zip(shape, tensor.shape[1:], strict=True)]
        return pad(tensor, [n for gap in reversed(gaps) for n in (0, gap)], value=value)

    return torch.cat([pad_tensor(tensor) for tensor in tensors])


def collate_token_batches(batches: Sequence[TokenBatch | None]) -> TokenBatch | None:
    """Combine the batches of single questions. A question with None has no words."""
    rows = [row for row, batch in enumerate(batches) if batch is not None]
    if not (parts := [batch for batch in batches if batch is not None]):
        return None
    words, pairs, candidates, attention, log_probs = zip(*(p.inputs for p in parts), strict=True)
    statement_counts = torch.tensor([len(part.survived) for part in parts])
    offsets = statement_counts.cumsum(0) - statement_counts
    drops = _concatenate_padded([part.response_drops for part in parts], torch.nan)
    response_drops = torch.full((len(batches), drops.shape[1]), torch.nan)
    length_weights = torch.zeros(len(batches))
    response_drops[rows], length_weights[rows] = drops, torch.cat([p.length_weights for p in parts])
    return TokenBatch(
        WordInputs(
            torch.cat(words),
            _concatenate_padded(pairs),
            _concatenate_padded(candidates, -1),
            _concatenate_padded(attention),
            torch.cat(log_probs),
        ),
        _concatenate_padded([part.removed for part in parts]),
        torch.cat([part.statement_indices + n for part, n in zip(parts, offsets, strict=True)]),
        torch.tensor(rows).repeat_interleave(statement_counts),
        length_weights,
        _concatenate_padded([part.word_drops for part in parts], torch.nan),
        response_drops,
        _concatenate_padded([part.survived for part in parts], torch.nan),
    )
