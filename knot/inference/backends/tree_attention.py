"""The backend that uses prefix trees, tree attention and speculative decoding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from knot.inference.kv_cache import KVCache, SlotLayout, build_slot_layout, compute_max_slots
from knot.inference.model_runner import ModelRunner
from knot.inference.pipeline import run_pipelined, split_evenly
from knot.inference.prefix_tree import BoolArray, IntArray, PrefixTree, pack_sequences
from knot.inference.protocol import EngineOutput, ScoringPair, StopCondition, TokenIds
from knot.inference.speculative import DraftProposer
from knot.inference.token_scores import gather_log_probs, split_log_probs
from knot.inference.transfer import iter_overlapped, start_download


class Runner(Protocol):
    """Forward passes with tree attention over a `KVCache`.

    Attributes:
        is_thread_safe: two passes may run concurrently.
        state_slot_count: the memory of one sequence's recurrent state, in KV cache slots. If it is
            positive, draft tokens are not used, because the state cannot be rolled back.
    """

    is_thread_safe: bool
    state_slot_count: int

    def create_cache(self, layout: SlotLayout) -> KVCache:
        """Allocate a cache with the slots of `layout`."""

    def compute_logits(self, states: Tensor) -> Tensor:
        """Map final hidden states [tokens, hidden size] to logits."""

    def run_forward(
        self,
        token_ids: IntArray,
        blocks: Sequence[IntArray],
        output_mask: BoolArray,
        kv_cache: KVCache,
        sync_layer: Callable[[], None] | None = None,
    ) -> Tensor:
        """Write the tokens' keys and values to `kv_cache`, and return final hidden states.

        Args:
            token_ids: [tokens], ordered by row and then by position.
            blocks: the slot of each token, split into groups that attend to similar keys.
            output_mask: [tokens], True for the tokens whose hidden states are returned.
            kv_cache: holds the earlier tokens of the sequences.
            sync_layer: called after each layer's cache write. It blocks until the concurrent
                passes that this one attends to have written the same layer.
        """


class SchedulerConfig(NamedTuple):
    """Batch sizes in tokens. They affect only speed and memory.

    Matrix multiplication is efficient in large passes, and masked attention in small blocks.

    Attributes:
        max_batched_tokens: the size of a forward pass.
        prefill_block_tokens: the queries in an attention block during prefill.
        decode_block_tokens: the same during decoding, where queries share fewer keys.
        speculation_budget: a decoding pass of up to this size takes about as long as one token,
            so n-gram drafts fill it.
        max_lookup_tokens: the maximum length of an n-gram draft.
        logits_chunk_tokens: the rows of logits that are computed at once.
    """

    max_batched_tokens: int
    prefill_block_tokens: int
    decode_block_tokens: int
    speculation_budget: int
    max_lookup_tokens: int
    logits_chunk_tokens: int

    def divide_sizes(self, divisor: int) -> SchedulerConfig:
        """Return a config that needs about 1 / `divisor` of the memory."""
        return SchedulerConfig(*(max(1, size // divisor) for size in self))


CPU_CONFIG = SchedulerConfig(512, 64, 8, 32, 3, 128)
GPU_CONFIG = SchedulerConfig(2048, 1024, 256, 512, 8, 1024)
FLEX_GPU_CONFIG = SchedulerConfig(16384, 16384, 16384, 512, 8, 1024)
_MIN_CPU_PASS_ACTIVATIONS = 2**17


def get_scheduler_config(model: Any) -> SchedulerConfig:
    """Return the batch sizes for a `ModelRunner` of `model`."""
    if model.device.type != "cpu":
        return GPU_CONFIG
    # A narrow model needs more tokens to amortize a pass, and its logits exceed the CPU's cache.
    width = model.config.hidden_size
    return CPU_CONFIG._replace(
        max_batched_tokens=max(CPU_CONFIG.max_batched_tokens, _MIN_CPU_PASS_ACTIVATIONS // width),
        logits_chunk_tokens=min(CPU_CONFIG.logits_chunk_tokens, width),
    )


@dataclass
class _Sequence:
    """A request being decoded. `slots` has the KV cache slot of each prompt and output token."""

    request_index: int
    slots: IntArray
    prompt_length: int
    output_ids: TokenIds
    proposer: DraftProposer
    is_finished: bool

    @property
    def cached_length(self) -> int:
        """The number of tokens in the KV cache, which is all but the last output token."""
        return self.prompt_length + len(self.output_ids) - 1


class _DecodeInput(NamedTuple):
    """A sequence's input to one decoding step: its last output token, then its draft tokens."""

    sequence: _Sequence
    token_ids: TokenIds

    @property
    def slots(self) -> IntArray:
        return self.sequence.slots[self.sequence.cached_length :][: len(self.token_ids)]

    def accept_tokens(self, predicted_ids: TokenIds, stop_condition: StopCondition) -> None:
        """Append the token that each input token predicts, up to the first wrong draft token."""
        sequence = self.sequence
        for token, next_token in zip(self.token_ids, predicted_ids, strict=True):
            if sequence.is_finished or token != sequence.output_ids[-1]:
                break
            sequence.output_ids.append(next_token)
            sequence.is_finished = stop_condition.should_stop(sequence.output_ids)


def _schedule_sequences(running: Sequence[_Sequence]) -> list[_Sequence]:
    """Return the sequences to decode next: all but those deferred until their reference grows."""
    unfinished_outputs = {id(sequence.output_ids) for sequence in running}
    return [
        sequence
        for sequence in running
        if id(sequence.proposer.reference_ids) not in unfinished_outputs
        or not sequence.proposer.should_defer(sequence.output_ids)
    ]


class TreeAttentionEngine:
    """An `Engine` that computes each shared prefix once. It only reads the model.

    Args:
        model: a causal language model that `runner` supports.
        config: the batch sizes. The default depends on the device.
        max_slots: the capacity of the KV cache in tokens. The default depends on free memory.
        runner: runs the forward passes of `model`; by default a `ModelRunner`.
    """

    def __init__(
        self,
        model: Any,
        config: SchedulerConfig | None = None,
        max_slots: int | None = None,
        runner: Runner | None = None,
    ) -> None:
        self._device: torch.device = model.device
        self._config = config or get_scheduler_config(model)
        self._max_slots = compute_max_slots(model) if max_slots is None else max_slots
        self._runner = runner or ModelRunner(model)
        self._uses_drafts = not self._runner.state_slot_count

    @torch.inference_mode()
    def score_tokens(self, pairs: Sequence[ScoringPair]) -> Iterator[EngineOutput[Tensor]]:
        sequences = [prompt + continuation[:-1] for prompt, continuation in pairs]
        trees = pack_sequences(sequences, self._max_slots)
        yield from iter_overlapped((self._start_scoring(t, pairs) for t in trees), self._device)

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[TokenIds], stop_condition: StopCondition, group_ids: Sequence[str]
    ) -> Iterator[EngineOutput[TokenIds]]:
        # The last output token is never run, so it needs no slot.
        reserved_slots = stop_condition.max_new_tokens - 1 + self._runner.state_slot_count
        for tree in pack_sequences(prompts, self._max_slots, reserved_slots):
            yield from self._generate_tree(tree, prompts, stop_condition, group_ids)

    def _compute_logits(self, states: Tensor) -> Iterator[Tensor]:
        for chunk in states.split(self._config.logits_chunk_tokens):
            yield self._runner.compute_logits(chunk)

    def _select_greedy_tokens(self, states: Tensor) -> Tensor:
        return torch.cat([logits.max(-1).indices for logits in self._compute_logits(states)])

    def _run_batches(
        self, run_batch: Callable[[range, Callable[[], None] | None], Tensor], batches: list[range]
    ) -> Tensor:
        if self._runner.is_thread_safe:
            return torch.cat(run_pipelined(run_batch, batches, self._device))
        return torch.cat([run_batch(batch, None) for batch in batches])

    def _prefill_tree(self, tree: PrefixTree, kv_cache: KVCache, output_nodes: IntArray) -> Tensor:
        """Run node i into slot i, and return the hidden states of the sorted `output_nodes`."""
        block_size = self._config.prefill_block_tokens
        is_output = np.zeros(tree.node_count, bool)
        is_output[output_nodes] = True

        def run_batch(nodes: range, sync_layer: Callable[[], None] | None) -> Tensor:
            blocks = [np.arange(*bounds) for bounds in pairwise([*nodes[::block_size], nodes.stop])]
            span = slice(nodes.start, nodes.stop)
            return self._runner.run_forward(
                tree.token_ids[span], blocks, is_output[span], kv_cache, sync_layer
            )

        max_size = self._config.max_batched_tokens
        batches = split_evenly(tree.node_count, max_size, block_size, self._device)
        return self._run_batches(run_batch, batches)

    def _start_scoring(
        self, tree: PrefixTree, pairs: Sequence[ScoringPair]
    ) -> Callable[[], EngineOutput[Tensor]]:
        """Queue the device's work for `tree`, and return a function that waits for the output."""
        continuations = {i: pairs[i][1] for i in tree.paths}
        # The node that predicts each continuation token.
        nodes = [path[len(path) - len(pairs[i][1]) :] for i, path in tree.paths.items()]
        output_nodes, output_rows = np.unique(np.concatenate(nodes), return_inverse=True)
        kv_cache = self._runner.create_cache(build_slot_layout(tree))
        states = self._prefill_tree(tree, kv_cache, output_nodes)
        del kv_cache  # Free it before the logits are allocated.
        token_ids = chain.from_iterable(continuations.values())
        log_probs = gather_log_probs(self._compute_logits(states), output_rows, token_ids)
        wait = start_download(log_probs)
        return lambda: EngineOutput(split_log_probs(wait(), continuations), tree.reused_token_count)

    def _generate_tree(
        self,
        tree: PrefixTree,
        prompts: Sequence[TokenIds],
        stop_condition: StopCondition,
        group_ids: Sequence[str],
    ) -> Iterator[EngineOutput[TokenIds]]:
        layout = build_slot_layout(tree, stop_condition.max_new_tokens - 1)
        kv_cache = self._runner.create_cache(layout)
        last_nodes, rows = np.unique([p[-1] for p in tree.paths.values()], return_inverse=True)
        states = self._prefill_tree(tree, kv_cache, last_nodes)
        first_tokens = self._select_greedy_tokens(states).tolist()
        outputs = {i: [first_tokens[row]] for i, row in zip(tree.paths, rows, strict=True)}
        shortest_first = sorted(tree.paths, key=lambda i: len(prompts[i]))
        references = {group_ids[i]: outputs[i] for i in shortest_first}
        running = []
        for i, slots in zip(tree.paths, layout.paths, strict=True):
            reference = references[group_ids[i]] if self._uses_drafts else outputs[i]
            proposer = DraftProposer(prompts[i], reference)
            is_finished = stop_condition.should_stop(outputs[i])
            running.append(_Sequence(i, slots, len(prompts[i]), outputs[i], proposer, is_finished))
        reused_token_count = tree.reused_token_count
        while running:
            finished = {s.request_index: s.output_ids for s in running if s.is_finished}
            running = [sequence for sequence in running if not sequence.is_finished]
            # A GPU runs the next step while the caller decodes and stores the finished outputs.
            scheduled = _schedule_sequences(running)
            finish_step = scheduled and self._start_decode_step(scheduled, kv_cache, stop_condition)
            if finished:
                yield EngineOutput(finished, reused_token_count)
                reused_token_count = 0
            if finish_step:
                finish_step()

    def _prepare_decode_inputs(
        self, sequences: Sequence[_Sequence], max_new_tokens: int
    ) -> list[list[_DecodeInput]]:
        """Propose a draft for each sequence, and group the inputs by attention block."""
        config = self._config
        lookup_budget = max(1, config.speculation_budget // len(sequences) - 1)
        max_lookup_tokens = min(lookup_budget, config.max_lookup_tokens) if self._uses_drafts else 0
        groups: list[list[_DecodeInput]] = []
        group_tokens = 0
        for sequence in sequences:
            output_ids = sequence.output_ids
            draft_ids = sequence.proposer.propose_tokens(output_ids, max_lookup_tokens)
            token_ids = [output_ids[-1], *draft_ids][: max_new_tokens - len(output_ids)]
            group_tokens += len(token_ids)
            if not groups or group_tokens > config.decode_block_tokens:
                groups.append([])
                group_tokens = len(token_ids)
            groups[-1].append(_DecodeInput(sequence, token_ids))
        return groups

    def _start_decode_step(
        self, sequences: Sequence[_Sequence], kv_cache: KVCache, stop_condition: StopCondition
    ) -> Callable[[], None]:
        """Queue one step, and return a function that waits for it and extends the outputs."""
        groups = self._prepare_decode_inputs(sequences, stop_condition.max_new_tokens)

        def run_batch(indices: range, _: object) -> Tensor:
            # Sequences do not attend to each other's new tokens, so passes need no `sync_layer`.
            blocks = [np.concatenate([each.slots for each in groups[i]]) for i in indices]
            token_ids = np.array([token for i in indices for _, ids in groups[i] for token in ids])
            output_mask = np.ones(len(token_ids), bool)
            states = self._runner.run_forward(token_ids, blocks, output_mask, kv_cache)
            return self._select_greedy_tokens(states)

        max_group_tokens = max(sum(len(ids) for _, ids in group) for group in groups)
        max_groups = max(1, self._config.max_batched_tokens // max_group_tokens)
        batches = split_evenly(len(groups), max_groups, 2, self._device)
        wait = start_download(self._run_batches(run_batch, batches))

        def finish_step() -> None:
            predictions = iter(wait().tolist())
            for each in chain.from_iterable(groups):
                each.accept_tokens(list(islice(predictions, len(each.token_ids))), stop_condition)

        return finish_step
