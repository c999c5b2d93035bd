"""The log-probabilities of given tokens, gathered on the device with no wait for the host."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from knot.inference.prefix_tree import IntArray
from knot.inference.protocol import TokenIds
from knot.inference.transfer import upload_array


def _select_log_probs(logits: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    # In place, because allocating a copy of the logits takes as long as the arithmetic.
    selected = logits.sub_(logits.amax(-1, keepdim=True))[rows, columns]
    return selected - logits.exp_().sum(-1).log_()[rows]


def gather_log_probs(
    logit_chunks: Iterable[Tensor], rows: IntArray, token_ids: Iterable[int]
) -> Tensor:
    """Return the float32 log-probability of each of `token_ids`, on the device of the logits.

    Args:
        logit_chunks: consecutive parts of a [rows, vocabulary] tensor; at least one. They are
            overwritten.
        rows: for each token, the row of logits that predicts it.
        token_ids: the tokens to score.
    """
    order = np.argsort(rows, kind="stable")
    targets = np.stack([rows, np.fromiter(token_ids, np.int64, len(rows))])[:, order]
    results, offset = [], 0
    for logits in logit_chunks:
        start, stop = np.searchsorted(targets[0], [offset, offset + len(logits)])
        chunk_rows, columns = upload_array(targets[:, start:stop] - [[offset], [0]], logits.device)
        results.append(_select_log_probs(logits.float(), chunk_rows, columns))
        offset += len(logits)
    return torch.cat(results)[upload_array(np.argsort(order), results[0].device)]


def split_log_probs(log_probs: Tensor, continuations: Mapping[int, TokenIds]) -> dict[int, Tensor]:
    """Split `log_probs`, which has the tokens of all `continuations` in order, by their keys."""
    lengths = [len(continuation) for continuation in continuations.values()]
    return dict(zip(continuations, log_probs.double().split(lengths), strict=True))
