"""Questions as tensors. B is the number of questions, N of units and S of subsets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from knot.features.extractor import NetworkInputs
from knot.models.token_batches import TokenBatch, collate_token_batches
from knot.records import Record


class Batch(NamedTuple):
    embeddings: Tensor  # [B, N, encoder width]
    features: Tensor  # [B, N, features]: the lexical features, then those of each signal
    unit_mask: Tensor  # [B, N] bool, False on padding
    removed: Tensor  # [B, S, N] bool
    labels: Tensor  # [B, S]
    subset_mask: Tensor  # [B, S] bool, False on padding
    hints: Tensor  # [B, N]
    tokens: TokenBatch | None = None  # the words of long responses, for the token head


class Example(NamedTuple):
    """One question of a `Batch`, without padding. `record` is the source of its labels."""

    embeddings: Tensor
    features: Tensor
    removed: Tensor
    labels: Tensor
    hints: Tensor
    record: Record | None = None
    tokens: TokenBatch | None = None


def create_example(inputs: NetworkInputs, labeled_record: Record | None = None) -> Example:
    """Combine one question's inputs with the targets of `labeled_record`, if there is one."""
    removed, labels, hints = np.zeros((0, len(inputs.priority)), bool), np.zeros(0), inputs.priority
    if labeled_record is not None:
        removed, labels = labeled_record.removed, labeled_record.sensitivities
        hints = np.array(labeled_record.hints)
    return Example(
        inputs.embeddings,
        inputs.features,
        torch.from_numpy(removed[:, inputs.shortlist]),
        torch.tensor(labels).float(),
        torch.tensor(hints[inputs.shortlist]).float(),
        labeled_record,
    )


def _pad_rows(tensors: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(tensors), batch_first=True)


def _build_padding_mask(tensors: Sequence[Tensor]) -> Tensor:
    return _pad_rows([torch.ones(len(tensor), dtype=torch.bool) for tensor in tensors])


def collate_examples(examples: Sequence[Example]) -> Batch:
    """Pad `examples` to a common number of units and subsets: the `collate_fn` of a DataLoader."""
    embeddings, features, removed, labels, hints, _, tokens = zip(*examples, strict=True)
    unit_count = max(map(len, embeddings))
    return Batch(
        embeddings=_pad_rows(embeddings),
        features=_pad_rows(features),
        unit_mask=_build_padding_mask(embeddings),
        removed=_pad_rows(
            [torch.nn.functional.pad(mask, (0, unit_count - mask.shape[1])) for mask in removed]
        ),
        labels=_pad_rows(labels),
        subset_mask=_build_padding_mask(labels),
        hints=_pad_rows(hints),
        tokens=collate_token_batches(tokens),
    )
