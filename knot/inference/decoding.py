"""Batched greedy decoding that removes each sequence from the batch when it finishes."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from knot.inference.protocol import EngineOutput, StopCondition, TokenIds


def decode_greedily(
    request_indices: Sequence[int],
    logits: Tensor,
    run_step: Callable[[Tensor, Tensor | None], Tensor],
    stop_condition: StopCondition,
) -> Iterator[EngineOutput[TokenIds]]:
    """Decode a prefilled batch, and yield the outputs as they finish.

    Args:
        request_indices: the result key of each row.
        logits: [rows, vocabulary], for the first output token.
        run_step: `run_step(token_ids, kept_rows)` reduces the batch to `kept_rows` unless that is
            None, runs `token_ids` [rows, 1], and returns the next logits.
        stop_condition: when an output ends.
    """
    running: dict[int, TokenIds] = {index: [] for index in request_indices}
    while running:
        token_ids = logits.argmax(-1)
        finished, unfinished_rows = {}, []
        for row, (index, token) in enumerate(zip(list(running), token_ids.tolist(), strict=True)):
            running[index].append(token)
            if stop_condition.should_stop(running[index]):
                finished[index] = running.pop(index)
            else:
                unfinished_rows.append(row)
        if not finished:
            logits = run_step(token_ids[:, None], None)
            continue
        yield EngineOutput(finished)
        if running:
            kept_rows = torch.tensor(unfinished_rows, device=token_ids.device)
            logits = run_step(token_ids[kept_rows, None], kept_rows)
