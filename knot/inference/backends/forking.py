"""The backend that shares prefixes by copying the model's own cache where prompts diverge.

It supports layers for which tree attention is wrong. For example, the recurrent state of
Qwen3.5's linear attention includes every earlier token, regardless of the attention mask.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from knot.inference.backends.padded import PaddedEngine
from knot.inference.cache_ops import (
    concatenate_caches,
    copy_cache_row,
    create_cache,
    measure_cache_bytes,
)
from knot.inference.decoding import decode_greedily
from knot.inference.fork_scheduler import Segment, schedule_prefill
from knot.inference.kv_cache import get_kv_cache_budget
from knot.inference.protocol import EngineOutput, ScoringPair, StopCondition, TokenIds
from knot.inference.token_scores import gather_log_probs, split_log_probs
from knot.inference.transfer import upload_array

# These accept explicit `position_ids` and a 2D padding mask. The tests cover each one.
MODEL_TYPES = (
    "gemma2",
    "gemma3_text",
    "gpt2",
    "mixtral",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
)
_CPU_PASS_OVERHEAD_TOKENS = 32
_GPU_PASS_OVERHEAD_TOKENS = 1024
# Forking is used if its estimated cost is below this fraction of the cost of padded batches.
_MAX_COST_RATIO = 0.9

_Schedule = Sequence[Sequence[Segment]]


class _Partition(NamedTuple):
    """Requests whose caches fit in memory together. `schedule` is None if padding is faster."""

    request_indices: list[int]
    schedule: _Schedule | None
    reused_token_count: int

    def map_outputs[Result](
        self, outputs: Iterable[EngineOutput[Result]]
    ) -> Iterator[EngineOutput[Result]]:
        """Key the results by request index, and attach the reuse count to the first output."""
        reused_token_count = self.reused_token_count
        for output in outputs:
            results = {self.request_indices[i]: result for i, result in output.results.items()}
            yield EngineOutput(results, reused_token_count)
            reused_token_count = 0


class _PrefillOutput(NamedTuple):
    """The result of one prefill batch.

    Attributes:
        logits: [outputs, vocabulary].
        spans: for each sequence with outputs in this batch, its index, the position of its first
            output, and the rows of `logits` for that position and the following ones.
        caches: the cache of each of those sequences, at the end of its segment.
    """

    logits: Tensor
    spans: list[tuple[int, int, range]]
    caches: list[Cache]


def _locate_outputs(
    batch: Sequence[Segment], first_positions: Sequence[int]
) -> tuple[list[tuple[int, int]], list[tuple[int, int, range]], list[Segment]]:
    """Return the (row, column) of each output of `batch`, the `spans`, and their segments."""
    output_indices: list[tuple[int, int]] = []
    spans, segments = [], []
    for row, segment in enumerate(batch):
        starts = {i: max(segment.start, first_positions[i]) for i in segment.sequence_indices}
        first_column = min(starts.values()) - segment.start
        output_indices += [(row, column) for column in range(first_column, segment.length)]
        for i, start in starts.items():
            if (count := segment.stop - start) > 0:
                spans.append((i, start, range(len(output_indices) - count, len(output_indices))))
                segments.append(segment)
    return output_indices, spans, segments


class ForkingEngine:
    """An `Engine` that computes each shared prefix once, with the model's own forward pass.

    It does not use speculative decoding, because a recurrent state cannot be rolled back.

    Args:
        model: a causal language model of one of `MODEL_TYPES` or `model_runner.MODEL_TYPES`.
        batch_tokens: the token budget of one forward pass.
        max_cache_bytes: the memory for all caches. The default depends on free memory.
        pass_overhead_tokens: the fixed cost of a forward pass, as a number of tokens. The default
            depends on the device.
    """

    @torch.inference_mode()
    def __init__(
        self,
        model: Any,
        batch_tokens: int,
        max_cache_bytes: int | None = None,
        pass_overhead_tokens: int | None = None,
    ) -> None:
        self._fallback = PaddedEngine(model, batch_tokens)
        self._model = self._fallback.model
        if max_cache_bytes is None:
            max_cache_bytes = get_kv_cache_budget(model)
        if pass_overhead_tokens is None:
            is_cpu = model.device.type == "cpu"
            pass_overhead_tokens = (
                _CPU_PASS_OVERHEAD_TOKENS if is_cpu else _GPU_PASS_OVERHEAD_TOKENS
            )
        self._max_cache_bytes = max_cache_bytes // 2  # A batch copies its rows' caches.
        self._pass_overhead_tokens = pass_overhead_tokens
        # Run one token to measure the cache.
        cache, attention_mask = create_cache(model.config), self._build_attention_mask([1])
        self._run_forward(torch.zeros_like(attention_mask), attention_mask, cache, [(0, 0)])
        self._bytes_per_token, self._bytes_per_sequence = measure_cache_bytes(cache)

    @torch.inference_mode()
    def score_tokens(self, pairs: Sequence[ScoringPair]) -> Iterator[EngineOutput[Tensor]]:
        sequences = [prompt + continuation[:-1] for prompt, continuation in pairs]
        for partition in self._split_requests(sequences, 0):
            subset = [pairs[i] for i in partition.request_indices]
            if partition.schedule is None:
                yield from partition.map_outputs(self._fallback.score_tokens(subset))
            else:
                yield from partition.map_outputs([self._score_forked(subset, partition.schedule)])

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[TokenIds], stop_condition: StopCondition, group_ids: Sequence[str]
    ) -> Iterator[EngineOutput[TokenIds]]:
        for partition in self._split_requests(prompts, stop_condition.max_new_tokens):
            subset = [prompts[i] for i in partition.request_indices]
            if partition.schedule is None:
                outputs = self._fallback.generate(subset, stop_condition, [])
            else:
                outputs = self._generate_forked(subset, partition.schedule, stop_condition)
            yield from partition.map_outputs(outputs)

    def _build_attention_mask(self, lengths: Sequence[int]) -> Tensor:
        """Return the [rows, max length] mask of left-padded rows with the given `lengths`."""
        mask = np.arange(max(lengths), 0, -1) <= np.array(lengths)[:, None]
        return upload_array(mask, self._model.device).long()

    def _run_forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        cache: Cache,
        output_indices: Sequence[tuple[int, int]],
    ) -> Tensor:
        """Append `input_ids` to `cache`, and return the logits at each (row, column) index."""
        rows, columns = upload_array(
            np.array(output_indices, np.int64).reshape(-1, 2).T, input_ids.device
        )

        def select_states(_: Any, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0][None, rows, columns]

        # `logits_to_keep` cannot select different columns for each row.
        with self._model.lm_head.register_forward_pre_hook(select_states):
            logits: Tensor = self._model(
                input_ids,
                attention_mask=attention_mask,
                position_ids=attention_mask.cumsum(1)[:, -input_ids.shape[1] :] - 1,
                cache=cache,
                use_cache=True,
            ).logits
        return logits[0].float()

    def _split_requests(
        self, sequences: Sequence[TokenIds], max_new_tokens: int
    ) -> Iterator[_Partition]:
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        max_length = max(map(len, sequences), default=0) + max_new_tokens
        sequence_bytes = max(1, self._bytes_per_sequence + self._bytes_per_token * max_length)
        count = -(-len(order) // max(1, self._max_cache_bytes // sequence_bytes))
        for k in range(count):
            indices = order[len(order) * k // count : len(order) * (k + 1) // count]
            schedule = schedule_prefill(
                [sequences[i] for i in indices], self._fallback.batch_tokens
            )
            forked_tokens = sum(segment.length for batch in schedule for segment in batch)
            unshared_tokens = sum(map(len, {tuple(sequences[i]) for i in indices}))
            cost = forked_tokens + self._pass_overhead_tokens * len(schedule)
            if cost < _MAX_COST_RATIO * unshared_tokens:
                yield _Partition(indices, schedule, unshared_tokens - forked_tokens)
            else:
                yield _Partition(indices, None, 0)

    def _run_prefill(
        self, sequences: Sequence[TokenIds], first_positions: Sequence[int], schedule: _Schedule
    ) -> Iterator[_PrefillOutput]:
        """Run `schedule`, and yield the logits of each position from `first_positions` onward."""
        reference_counts = Counter(segment.parent for batch in schedule for segment in batch)
        caches: dict[Segment | None, Cache] = {}
        for batch in schedule:
            if cached_length := max(segment.start for segment in batch):
                cache = concatenate_caches(
                    [caches[segment.parent] for segment in batch], cached_length
                )
            else:
                cache = create_cache(self._model.config)
            reference_counts.subtract(segment.parent for segment in batch)
            caches = {segment: caches[segment] for segment in caches if reference_counts[segment]}
            output_indices, spans, output_segments = _locate_outputs(batch, first_positions)
            attention_mask = self._build_attention_mask([segment.stop for segment in batch])
            token_ids = [sequences[s.sequence_indices[0]][s.start : s.stop] for s in batch]
            input_ids = upload_array(np.array(token_ids), self._model.device)
            logits = self._run_forward(input_ids, attention_mask, cache, output_indices)
            for row, segment in enumerate(batch):
                caches[segment] = copy_cache_row(cache, row, segment.stop)
            yield _PrefillOutput(logits, spans, [caches[segment] for segment in output_segments])

    def _score_forked(
        self, pairs: Sequence[ScoringPair], schedule: _Schedule
    ) -> EngineOutput[Tensor]:
        sequences = [prompt + continuation[:-1] for prompt, continuation in pairs]
        # The last prompt token predicts the first continuation token, if there is one.
        starts = [
            len(prompt) - 1 if continuation else len(prompt) for prompt, continuation in pairs
        ]
        continuations = {i: continuation for i, (_, continuation) in enumerate(pairs)}
        offsets = np.cumsum([0, *map(len, continuations.values())])
        token_ids = np.array([*ids for ids in continuations.values()], np.int64)
        log_probs = torch.empty(len(token_ids), device=self._model.device)
        for logits, spans, _ in self._run_prefill(sequences, starts, schedule):
            if not spans:
                continue
            rows = np.concatenate([span_rows for *_, span_rows in spans])
            targets = np.concatenate(
                [offsets[i] + start - starts[i] + np.arange(len(r)) for i, start, r in spans]
            )
            batch_log_probs = gather_log_probs([logits], rows, token_ids[targets])
            log_probs.index_copy_(0, upload_array(targets, logits.device), batch_log_probs)
        return EngineOutput(split_log_probs(log_probs.cpu(), continuations))

    def _generate_forked(
        self, prompts: Sequence[TokenIds], schedule: _Schedule, stop_condition: StopCondition
    ) -> Iterator[EngineOutput[TokenIds]]:
        last_positions = [len(prompt) - 1 for prompt in prompts]
        indices, logits, row_caches = [], [], []
        for output in self._run_prefill(prompts, last_positions, schedule):
            indices += [i for i, *_ in output.spans]
            logits += [output.logits[rows.start] for *_, rows in output.spans]
            row_caches += output.caches
        attention_mask = self._build_attention_mask([len(prompts[i]) for i in indices])
        cache = concatenate_caches(row_caches, attention_mask.shape[1])
        del row_caches, output

        def run_step(token_ids: Tensor, kept_rows: Any) -> Tensor:
            nonlocal attention_mask
            if kept_rows is not None:
                cache.reorder_cache(kept_rows)
                attention_mask = attention_mask[kept_rows]
            attention_mask = torch.cat([attention_mask, torch.ones_like(token_ids)], 1)
            output_indices = [(row, 0) for row in range(len(token_ids))]
            return self._run_forward(token_ids, attention_mask, cache, output_indices)

        return decode_greedily(indices, torch.stack(logits), run_step, stop_condition)
